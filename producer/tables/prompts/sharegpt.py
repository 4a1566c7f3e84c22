"""ShareGPT's conversations, whose turns are `{"from": "human", "value": "Hi"}`, as messages."""

from typing import Any

from blockq.protocol.errors import InvalidRequest, shown

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
    "system": "system",
}


def is_sharegpt(turns: Any) -> bool:
    return isinstance(turns, list) and any(isinstance(t, dict) and "from" in t for t in turns)


def as_messages(turns: Any) -> Any:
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
