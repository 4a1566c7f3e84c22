"""Named prompts: each text is stored once, under its digest."""

from collections.abc import Iterable
from functools import lru_cache

from blockq import codec, limits
from blockq.errors import Code, InvalidRequest
from blockq.request import check_name, check_text, shown
from blockq.store.keys import EntryId, entry_id
from blockq.store.link import Link
from blockq.store.script import Script

_SET = Script("set_prompt")
_GET = Script("get_prompts")


def unknown_prefix(name: str | None) -> InvalidRequest:
    message = f"field 'prefix' is {shown(name)}: no such named prompt; see `blockq prompt list`"
    return InvalidRequest(message, Code.UNKNOWN_PREFIX)


class Versions:
    """What some names stood for at each place in the inboxes."""

    def __init__(self, link: Link, names: Iterable[str]) -> None:
        names = list(names)
        digests, changes = link.run(_GET, names)
        self._current: dict[str, str] = {
            name: found.decode() for name, found in zip(names, digests, strict=True)
        }
        self._changes: dict[str, list[tuple[list[EntryId], str]]] = {}
        for change in changes:
            *ends, digest, name = change.decode().split(" ", 4)
            self._changes.setdefault(name, []).append(([entry_id(end) for end in ends], digest))

    def digest(self, name: str, inbox: int, entry: EntryId) -> str:
        """Empty if there was no such name."""
        for ends, digest in self._changes.get(name, ()):
            if entry <= ends[inbox - 1]:
                return digest
        return self._current[name]


class Prompts:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.text = lru_cache(maxsize=64)(self._text)

    def add(self, name: str, text: str) -> None:
        check_name("name", name)
        check_text("text", text)
        content = text.encode()
        if not content:
            raise InvalidRequest(f"the text of prompt {name!r} is empty", Code.EMPTY_PROMPT)
        if len(content) > limits.REQUEST_BYTES:
            raise codec.too_large(len(content), "text")
        self._link.run(_SET, [name, codec.digest(content), content])

    def remove(self, name: str) -> bool:
        check_name("name", name)
        return bool(self._link.run(_SET, [name, "", ""]))

    def all(self) -> dict[str, str]:
        flat = self._link.call("HGETALL", self._link.keys["prompts"])
        texts = {}
        for name, digest in sorted(zip(flat[::2], flat[1::2], strict=True)):
            if text := self._link.call("HGET", self._link.keys["prompt_texts"], digest):
                texts[name.decode()] = text.decode()
        return texts

    def _text(self, digest: str) -> str:
        text: bytes | None = self._link.call("HGET", self._link.keys["prompt_texts"], digest)
        if text is None:
            message = "field 'prefix': the text of this named prompt is gone from Redis"
            raise InvalidRequest(message, Code.UNKNOWN_PREFIX)
        return text.decode()
