"""Exceptions, and the stable codes that error results carry."""

from collections.abc import Collection
from enum import StrEnum
from itertools import islice
from typing import Any


class Code(StrEnum):
    """The values of `error_code`. docs/requests.md explains each."""

    INVALID_REQUEST = "invalid_request"
    UNKNOWN_FIELD = "unknown_field"
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    EMPTY_PROMPT = "empty_prompt"
    CONTEXT_LENGTH = "context_length_exceeded"
    INVALID_TOKEN = "invalid_token"
    NO_CHAT_TEMPLATE = "no_chat_template"
    INVALID_SCHEMA = "invalid_schema"
    UNKNOWN_PREFIX = "unknown_prefix"
    MODEL_NOT_FOUND = "model_not_found"
    UNSUPPORTED = "unsupported"
    ID_CONFLICT = "id_conflict"
    QUEUE_FULL = "queue_full"
    NOT_FOUND = "not_found"
    LOST = "lost"
    WORKER_CRASHED = "worker_crashed"
    ENGINE_ERROR = "engine_error"
    UPSTREAM_ERROR = "upstream_error"
    CUT_OFF = "cut_off"
    EMPTY_ANSWER = "empty_answer"
    REPETITION = "repetition"
    CHECK_FAILED = "check_failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class BlockqError(Exception):
    """The base of every error that blockq raises."""


class InvalidRequest(BlockqError, ValueError):
    """A request that can never succeed as it is. `field` is the one at fault, if one is."""

    def __init__(
        self, message: str, error_code: str = Code.INVALID_REQUEST, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.error_code, self.field = str(error_code), field


def bad_field(field: str, problem: str, error_code: str = Code.INVALID_REQUEST) -> InvalidRequest:
    """`problem` goes on from the field's name: "is empty", or ": a sentence of its own"."""
    name = field.encode(errors="replace")[:128].decode(errors="ignore")
    gap = "" if problem.startswith(":") else " "
    return InvalidRequest(f"field {name!r}{gap}{problem}", error_code, name)


def shown(value: object) -> str:
    """A user's value, short and escaped enough for a message."""
    if isinstance(value, str | bytes):
        return repr(value[:60]) + ("..." if len(value) > 60 else "")
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def listed(names: Collection[str], most: int = 20) -> str:
    """Names of columns, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(shown, islice(names, most))) + more or "no columns"


def an_object(path: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise bad_field(path, f"must be an object, not {shown(value)}")
    return value


def a_text(path: str, value: object) -> str:
    if not isinstance(value, str):
        raise bad_field(path, f"must be text, not {shown(value)}")
    return value


def unsupported(name: str, detail: str = "") -> InvalidRequest:
    return bad_field(name, f"is not supported{detail}", Code.UNSUPPORTED)


def id_conflict(request_id: str) -> InvalidRequest:
    message = f": {request_id!r} belongs to a request with other content"
    return bad_field("id", message, Code.ID_CONFLICT)


class QueueFull(BlockqError):
    """Redis is out of memory, or the backlog is at its limit. The request was not accepted."""


class Unavailable(BlockqError, ConnectionError):
    """Redis cannot be reached for now."""


class SetupError(BlockqError):
    """The call or the set-up is wrong, and trying again will not help. Commands exit with 2."""
