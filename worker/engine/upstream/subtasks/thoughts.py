"""Finds thoughts that the prompt opened, of which the answer has only the closing mark.

A server that was started with no parser for thoughts leaves these in the text.
"""

import asyncio
import re
from contextlib import suppress

from blockq.worker.engine.text.parsing.thoughts import SWITCHES, THINK
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.server import GREETING, UpstreamServer

_PATIENCE = 0.5  # seconds that a stream is held back before a second call is spent on the question
_GREETING_TOKENS = 1024
_QUOTED = re.compile(rf"[ `'\"]{THINK.close}[^\n]")  # as in an answer that speaks of the mark
_SETTINGS = ("reasoning_effort", "think", "chat_template_kwargs")


def ends_in_thoughts(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK.open)


class OpenedThoughts:
    """Holds the start of one answer back while it may be such thoughts, and gives them their mark.

    Most servers show the prompt that they make. Of the others, earlier answers tell.
    """

    def __init__(self, server: UpstreamServer, body: Body) -> None:
        self._server, self._body = server, body
        variables = body.get("chat_template_kwargs", {})
        switches = [bool(variables[name]) for name in SWITCHES if name in variables]
        self._known = server.opens_thoughts
        self._key = repr((body.get("reasoning_effort"), body.get("think"), switches))
        self._urgent = False
        self._opened: bool | None = None  # as the server showed it for this very prompt
        self._text = ""
        self.holding = True

    async def hurry(self) -> None:
        """The text is needed as it comes, and not only at its end."""
        self._urgent, self.holding = True, await self._expected() is not False

    async def ask_with_greeting(self) -> None:
        """Where nothing tells, the answer to a greeting does, so that this one need not wait."""
        await asyncio.sleep(_PATIENCE)
        if self.holding and self._opened is None and self._key not in self._known:
            settings = {name: self._body[name] for name in _SETTINGS if name in self._body}
            greeting = {"messages": GREETING, "max_tokens": _GREETING_TOKENS}
            with suppress(UpstreamError):
                for choice in (await self._server.whole(greeting | settings)).choices or ():
                    if _only_closes(choice.content) or choice.finish_reason == "stop":
                        self._known.setdefault(self._key, _only_closes(choice.content))

    def feed(self, piece: str, parted: bool) -> str:
        """The text that may pass. It is `parted` if the server has given thoughts on their own."""
        if parted:
            self._known[self._key] = False
        searched = max(len(self._text) - len(THINK.close) - 1, 0)
        text, self._text = self._text, ""  # with one reference, a string grows in place
        text += piece
        self._text = text
        if not self.holding:
            return piece
        marked = text[:100].lstrip().startswith(THINK.open)
        plain = self._urgent and not self._opened and self._known.get(self._key) is False
        if parted or marked or plain:
            return self._release(False)
        if self._urgent and THINK.close in text[searched:-1]:  # with a character after it
            return self._release(self._closes())
        return ""

    async def finish(self, cut: bool) -> str:
        """What was still held. It is `cut` if a limit ended it, and not the model."""
        opened = False
        if _only_closes(self._text):
            if self.holding:
                with suppress(UpstreamError):
                    self._opened = await self._rendered()
            if opened := self._closes():
                self._known[self._key] = True
        elif self.holding and cut:
            opened = bool(self._opened or await self._expected())
        elif self.holding and self._opened is None and not self._known.pop(self._key, False):
            self._known[self._key] = False  # after an answer with the mark, it takes two without
        return self._release(opened) if self.holding else ""

    def _closes(self) -> bool:
        """Whether the text's closing mark is the end of thoughts that the prompt opened."""
        if self._opened is False or not _only_closes(self._text):
            return False
        quoted = _QUOTED.match(self._text, max(self._text.find(THINK.close) - 1, 0))
        return bool(self._opened or self._known.get(self._key) or not quoted)

    def _release(self, opened: bool) -> str:
        self.holding = False
        return THINK.open * opened + self._text

    async def _expected(self) -> bool | None:
        if self._known.get(self._key) is False:
            return False
        try:
            self._opened = await self._rendered()
        except UpstreamError:  # if the server is failing, the call itself will find out
            return self._known.get(self._key, False)
        if self._opened is None:
            return self._known.get(self._key)
        # The messages have a say too, so a template that once opened thoughts is always asked.
        self._known[self._key] = self._opened or self._known.get(self._key, False)
        return self._opened

    async def _rendered(self) -> bool | None:
        prompt = await self._server.render(self._body)
        return None if prompt is None else ends_in_thoughts(prompt)


def _only_closes(text: str) -> bool:
    before, closed, _ = text.partition(THINK.close)
    return bool(closed) and THINK.open not in before
