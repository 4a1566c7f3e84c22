"""The arguments of `map`, of which `generate` shares `chat` and `system`."""

import os
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from blockq.producer.tables.frames import refuse_unless_rows
from blockq.producer.tables.prompts.chats import with_chat
from blockq.protocol.errors import InvalidRequest, SetupError, shown
from blockq.protocol.fields import INPUTS, applies, owner
from blockq.protocol.request import parse_request
from blockq.settings.commands import ChatSettings

TextOrFields = str | Mapping[str, Any]


class MapOptions:
    def __init__(
        self,
        rows: Iterable[TextOrFields] | AsyncIterable[TextOrFields],
        *,
        chat: bool | None = None,
        system: str | None = None,
        resume: str | os.PathLike[str] | None = None,
        **defaults: Any,
    ) -> None:
        """A wrong default is the caller's mistake, and no row's."""
        refuse_unless_rows(rows)
        self.rows, self.resume, self.defaults = rows, resume, defaults
        self.chat = chat_settings(chat, system)
        if "messages" not in defaults and "prompt_token_ids" not in defaults:
            for kind in {owner(name) for name in defaults}:
                inputs = dict.fromkeys(("prompt",) if kind == "generate" else INPUTS[kind], "-")
                own = {name: value for name, value in defaults.items() if applies(name, kind)}
                parse_request(with_chat(inputs | own, self.chat))


def chat_settings(chat: bool | None, system: str | None) -> ChatSettings:
    if not isinstance(system, str | None):
        raise InvalidRequest(f"system= must be text, not {shown(system)}")
    if chat not in (None, True, False):
        raise InvalidRequest(f"chat= must be True or False, not {shown(chat)}")
    try:
        return ChatSettings(chat=chat, system=system)
    except SetupError as error:
        raise InvalidRequest(str(error)) from None
