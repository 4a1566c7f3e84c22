"""What each way in which a call fails says about the server, and about the request."""

import re

import msgspec

from blockq.protocol.errors import Code, InvalidRequest

# With these a server speaks of itself, or a proxy of the server, at least some of the time.
_NOT_THE_REQUEST = (401, 402, 403, 404, 405, 407, 408, 409, 429)
_EXCEEDS_CONTEXT = re.compile(
    r"context[ _](length|size|window)|maximum model length|max_model_len|too large to process"
    r"|max_completion_tokens is too large",
    re.IGNORECASE,
)
# llama.cpp answers 500 to a text too long to embed, and to a chat that its template refuses.
_REFUSAL_AS_FAULT = re.compile(r"too large to process|Jinja Exception")
_ENGINE_DIED = re.compile(r"EngineCore encountered an issue|EngineDead")  # vLLM, before it exits
_LACKS_TEMPLATE = re.compile(r"must provide a chat template|chat_template is not set")
_LACKS_MODEL = re.compile(
    r"\bmodel\b.{0,200}\b(not found|does not exist|not loaded)|no models? (is |are )?loaded"
    r"|(invalid|unknown|no such|not a valid) model",
    re.IGNORECASE,
)


class UpstreamError(Exception):
    """A call failed. Its text is fit for logs; `detail`, the server's own words, is not."""

    def __init__(
        self, what: str, status: int = 0, detail: str = "", retry_after: float = 0.0
    ) -> None:
        """The `status` is 0 if no whole answer came."""
        super().__init__(what)
        self.status, self.detail, self.retry_after = status, detail, retry_after

    @classmethod
    def of(cls, status: int, body: str, retry_after: float = 0.0) -> "UpstreamError":
        detail = _message(body)
        status = 400 if status == 500 and _REFUSAL_AS_FAULT.search(detail) else status
        hint = ", payment required" if status == 402 else ""
        hint = ", unknown model" if _LACKS_MODEL.search(detail) else hint
        return cls(f"HTTP {status}{hint}", status, detail, retry_after)

    @property
    def is_timeout(self) -> bool:
        return str(self) == TimeoutError.__name__

    @property
    def is_cut_off(self) -> bool:
        """Whether this is how a call ends when the server dies under it."""
        return not self.status or bool(_ENGINE_DIED.search(self.detail))

    @property
    def is_over_quota(self) -> bool:
        return self.status in (402, 429)

    @property
    def is_busy(self) -> bool:
        """Whether the server says "not now"."""
        return self.is_over_quota or self.status == 503

    @property
    def lacks_route(self) -> bool:
        return self.status in (404, 405, 501)

    @property
    def exceeds_context(self) -> bool:
        return bool(_EXCEEDS_CONTEXT.search(self.detail))

    @property
    def lacks_chat_template(self) -> bool:
        return bool(_LACKS_TEMPLATE.search(self.detail))

    @property
    def lacks_model(self) -> bool:
        return 400 <= self.status < 500 and bool(_LACKS_MODEL.search(self.detail))

    @property
    def is_refusal(self) -> bool:
        """Whether the server claims that the request is wrong."""
        return 400 <= self.status < 500 and not (
            self.status in _NOT_THE_REQUEST or self.lacks_model
        )

    def is_like(self, other: "UpstreamError") -> bool:
        """The same words, apart from numbers, times and ids."""
        words = [re.sub(r"\S*\d\S*", "", each.detail) for each in (self, other)]
        return self.status == other.status and words[0] == words[1]

    def for_request(self, crashes: bool = False) -> InvalidRequest:
        if crashes:
            message = "the server died or hung again and again while it ran this request"
            return InvalidRequest(message, Code.UPSTREAM_ERROR)
        if not self.is_refusal:
            message = f"the upstream server works, but fails on this request: {self} {self.detail}"
            return InvalidRequest(message.strip(), Code.UPSTREAM_ERROR)
        code = Code.NO_CHAT_TEMPLATE if self.lacks_chat_template else Code.UPSTREAM_ERROR
        return InvalidRequest(
            f"the upstream server refused it ({self}): {self.detail}",
            Code.CONTEXT_LENGTH if self.exceeds_context else code,
        )


def _message(body: str) -> str:
    found: object = body
    for _ in range(2):  # a proxy, or Ollama, may quote the whole answer of the server behind it
        try:
            found = msgspec.json.decode(str(found))
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            break
        for key in ("error", "detail", "message"):
            if isinstance(found, dict):
                found = found.get(key, found)
    return " ".join(str(found).split())[:500]
