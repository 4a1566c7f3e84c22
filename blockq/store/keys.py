"""The names of a queue's keys. One hash tag keeps them all on one node of a Cluster."""

import hashlib
import re

from blockq.protocol.errors import SetupError
from blockq.protocol.request import PRIORITIES, shown

# Every script is given these keys in this order, and then the result keys that it needs.
# docs/redis-protocol.md says what each holds.
FIXED = (
    *("in:interactive", "in", "in:bulk"),
    *("shares:interactive", "shares:normal", "shares:bulk"),
    *("arrivals", "records", "requests", "deadlines", "dead", "webhooks", "callers"),
    *("blocks", "lanes", "suspects", "holders", "signals", "starts", "warm"),
    *("workers", "loads", "roster", "counted", "aggregators", "meta", "tokenizer"),
    *("prompts", "prompt_texts", "prompt_uses", "prompt_changes"),
    *("backlog", "stats", "history", "recent", "unsent", "models", "model_requests", "offers"),
)
# Each extra model has these for itself. It shares the rest, so that producers see one queue.
_OF_EACH_MODEL = frozenset(
    {"shares:interactive", "shares:normal", "shares:bulk", "deadlines"}
    | {"blocks", "lanes", "suspects", "holders", "signals", "starts", "warm"}
    | {"workers", "loads", "roster", "counted", "meta", "tokenizer"}
    | {"backlog", "stats", "history", "recent", "offers"}
)
_PLACE = r"[A-Za-z0-9_./+-]{1,100}"

RESULT_ENTRY, BEFORE_RESULT = (1000, 0), (999, 0)  # pieces are 1-1, 1-2, ...

EntryId = tuple[int, int]


def entry_id(raw: bytes | str) -> EntryId:
    milliseconds, sequence = (raw.decode() if isinstance(raw, bytes) else raw).split("-")
    return int(milliseconds), int(sequence)


def check_queue_name(queue: str) -> None:
    if not re.fullmatch(r"[\w.:@/+-]{1,128}", queue):
        raise SetupError(
            f"the queue name {shown(queue)} must be 1 to 128 letters, digits or any of _.:@/+-"
        )


def place_of(model: str) -> str:
    """An extra model's part in the names of its queue and its keys. Its name, if that fits."""
    if re.fullmatch(_PLACE, model):
        return model
    digest = hashlib.blake2b(model.encode(errors="replace"), digest_size=4).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_./-]', '_', model)[-90:]}+{digest}"


class Keys:
    """`queue` is a user's name for it, with `#` and a place after it for an extra model's."""

    def __init__(self, queue: str) -> None:
        self.queue = queue
        self.first, _, self.place = queue.partition("#")
        check_queue_name(self.first if re.fullmatch(_PLACE, self.place) else queue)
        self.prefix = f"blockq:{{{self.first}}}:"
        self._own = f"{self.prefix}model:{self.place}:" if self.place else self.prefix
        self.fixed = tuple(self[name].encode() for name in FIXED)
        self.inboxes = self.fixed[: len(PRIORITIES)]

    def __getitem__(self, name: str) -> str:
        return (self._own if name in _OF_EACH_MODEL else self.prefix) + name

    def out(self, request_id: str) -> str:
        return f"{self.prefix}out:{request_id}"

    def queue_at(self, place: str) -> str:
        return f"{self.first}#{place}" if place else self.first
