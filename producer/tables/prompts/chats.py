"""A row as a chat: from a prompt, from a data set's conversation, or from ShareGPT's turns."""

from typing import Any

from blockq.protocol.errors import InvalidRequest, shown
from blockq.settings.commands import ChatSettings

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
    "system": "system",
}


def without_recorded_answer(fields: dict[str, Any]) -> dict[str, Any]:
    """A data set's conversation holds the answer to its last turn, which the model is to give."""
    turns = fields.get("messages")
    goes_on = fields.get("continue_final_message")
    scored = fields.get("prompt_logprobs") is not None and fields["prompt_logprobs"] is not False
    if not isinstance(turns, list) or goes_on or scored:
        return fields
    turns = list(turns)
    while len(turns) > 1 and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        turns.pop()
    return fields | {"messages": turns}


def with_chat(fields: dict[str, Any], settings: ChatSettings) -> dict[str, Any]:
    """Turn `prompt` into `messages`, if the settings ask for it."""
    if not settings.chat and settings.system is None:
        return fields
    fields = dict(fields)
    if fields.get("prompt") and isinstance(fields["prompt"], str) and "messages" not in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    match fields.get("messages"):
        case [{"role": role}, *_] if (
            role not in ("system", "developer") and settings.system is not None
        ):
            system = {"role": "system", "content": settings.system}
            fields["messages"] = [system, *fields["messages"]]
    return fields


def is_sharegpt(turns: Any) -> bool:
    """Its turns are `{"from": "human", "value": "Hi"}`."""
    return isinstance(turns, list) and any(isinstance(t, dict) and "from" in t for t in turns)


def from_sharegpt(turns: Any) -> Any:
    """Raises InvalidRequest."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return turns  # `parse_request` says what is wrong with it
    return [_message(at, turn) if "from" in turn else turn for at, turn in enumerate(turns)]


def _message(at: int, turn: dict[str, Any]) -> dict[str, Any]:
    speaker = turn["from"]
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise InvalidRequest(
            f"turn {at} is from {shown(speaker)}; it must be from 'human', 'gpt' or 'system'"
        )
    return {"role": role, "content": turn.get("value")}
