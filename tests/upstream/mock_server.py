"""An OpenAI-compatible server on loopback that fails as a test tells it to."""

import itertools
import json
import select
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import free_port

PROMPT_TOKENS = 10


def words(count, start=0):
    return "".join(f" w{number}" for number in range(start, start + count))


class MockServer:
    """Answers " w0 w1 ...". `script(exchange)` may answer instead, and then returns true."""

    def __init__(self, owner="someone"):
        self.owner, self.port = owner, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.script = lambda exchange: False
        self.models_status = 200
        # As vLLM and SGLang list it. Both refuse a `max_tokens` that it has no room for.
        self.context = None
        self.default_limit = None  # as vLLM takes one from a model's generation_config.json
        self.template = lambda body: "".join(str(each["content"]) for each in body["messages"])
        self.pages = {}  # by path, for GET
        self.exchanges = []
        self._http = None

    @property
    def bodies(self):
        """Less the one-token calls with which the engine checks the server."""
        return [exchange.body for exchange in self.exchanges if not exchange.is_check]

    def start(self):
        self._http = _Http(("127.0.0.1", self.port), Exchange)
        self._http.mock = self
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        if self._http:
            self._http.shutdown()
            self._http.server_close()
            self._http = None


class _Http(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Exchange(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        mock = self.server.mock
        listing = {"data": [{"id": "m", "owned_by": mock.owner, "max_model_len": mock.context}]}
        if self.path in mock.pages:
            self.reply(200, mock.pages[self.path])
        else:
            self.reply(mock.models_status if self.path == "/v1/models" else 404, listing)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path in ("/tokenize", "/detokenize"):
            self._tokenize(self.server.mock)
            return
        self.is_check = self.body.get("max_tokens") == 1 and "echo" not in self.body
        self.is_check |= self.body.get("input", self.body.get("documents")) == ["Hi"]
        self.server.mock.exchanges.append(self)
        if self.server.mock.script(self):
            return
        if self.path.endswith("completions"):
            self.generate(words(1, at) for at in range(self.body.get("max_tokens", 3) + 1))
        else:
            self.reply(404, {})

    def generate(self, tokens):
        """Say these, as far as the limits allow."""
        mock, limit = self.server.mock, self.body.get("max_tokens")
        room = mock.context and mock.context - PROMPT_TOKENS
        if room and limit and limit > room:
            said = f"This model's maximum context length is {mock.context} tokens."
            return self.reply(400, {"error": {"message": said}})
        limit = limit or mock.default_limit or room
        pieces = list(itertools.islice(tokens, limit))
        return self.answer(pieces, "length" if len(pieces) == limit else "stop")

    def _tokenize(self, mock):
        """A plain text has a token for each word, and a chat one for each character."""
        if "tokens" in self.body:
            name = "text" if mock.owner == "sglang" else "prompt"
            return self.reply(200, {name: "".join(map(chr, self.body["tokens"]))})
        if "prompt" in self.body:
            return self.reply(200, {"tokens": [7] * len(self.body["prompt"].split())})
        try:
            return self.reply(200, {"tokens": list(map(ord, mock.template(self.body)))})
        except ValueError as error:
            return self.reply(400, {"error": {"message": str(error)}})

    def reply(self, status, content, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())
        return True

    def answer(self, pieces, reason="length", **extra):
        """With no reason, a stream breaks off after its pieces."""
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(pieces)}
        if not self.body.get("stream"):
            choice = self._choice("message", "".join(pieces), reason) | extra
            return self.reply(200, {"choices": [choice], "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for piece in pieces:
            self.event({"choices": [self._choice("delta", piece, None) | extra]})
        if reason:
            self.event({"choices": [self._choice("delta", "", reason)]})
            self.event({"choices": [], "usage": usage})
            self.wfile.write(b"data: [DONE]\r\n\r\n")
        return True

    def event(self, content):
        self.wfile.write(f"data: {json.dumps(content, ensure_ascii=False)}\r\n\r\n".encode())
        return True

    def hang(self):
        """Until the client hangs up."""
        select.select([self.connection], [], [], 60)
        self.abandoned = True
        return True

    def _choice(self, holder, text, reason):
        content = {holder: {"content": text}} if "messages" in self.body else {"text": text}
        return {**content, "finish_reason": reason}
