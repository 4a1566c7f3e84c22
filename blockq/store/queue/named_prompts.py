"""Named prompts: each text is stored once, under its digest."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from blockq.protocol import codec, limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import check_name, check_text
from blockq.store.keys import entry_id
from blockq.store.link import Link
from blockq.store.queue.script import script


class _PromptChange(NamedTuple):
    name: str
    digest: str
    ends: list[str]  # the last entry of each inbox for which the name stood for this


class _Names(NamedTuple):
    digests: list[str]
    changes: list[_PromptChange]


@script
def _set_prompt(link: Link, name: str, digest: str, text: bytes) -> bool:
    """Give a name a text, or with no digest remove it. Returns whether the name existed."""


@script
def _get_prompts(link: Link, names: list[str]) -> _Names:
    """What some names stand for now, and the changes that inbox entries may predate."""


def unknown_prefix(name: str | None) -> InvalidRequest:
    message = f"is {shown(name)}: no such named prompt; see `blockq prompt list`"
    return bad_field("prefix", message, Code.UNKNOWN_PREFIX)


class Versions:
    """What some names stood for at each place in the inboxes."""

    def __init__(self, link: Link, names: Iterable[str]) -> None:
        names = list(names)
        digests, self._changes = _get_prompts(link, names)
        self._current = dict(zip(names, digests, strict=True))

    def digest(self, name: str, inbox: Priority, entry: str) -> str:
        """Empty if there was no such name."""
        at, place = PRIORITIES.index(inbox), entry_id(entry)
        for change in self._changes:
            if change.name == name and place <= entry_id(change.ends[at]):
                return change.digest
        return self._current[name]


class NamedPrompts:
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
        _set_prompt(self._link, name, codec.digest(content), content)

    def remove(self, name: str) -> bool:
        check_name("name", name)
        return _set_prompt(self._link, name, "", b"")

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
            message = ": the text of this named prompt is gone from Redis"
            raise bad_field("prefix", message, Code.UNKNOWN_PREFIX)
        return text.decode()
