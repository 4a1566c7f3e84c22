"""The names of a queue's keys. One hash tag keeps them all on one node of a Cluster."""

import hashlib
import re
from collections.abc import Iterable

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.errors import SetupError, shown
from blockq.protocol.fields import PRIORITIES

# Every script is given these keys in this order, and then the result keys that it needs.
# docs/architecture.md says what each holds.
FIXED = (
    *("in:interactive", "in", "in:bulk"),
    *("shares:interactive", "shares:normal", "shares:bulk"),
    *("arrivals", "records", "requests", "deadlines", "dead", "webhooks", "callers"),
    *("charges", "charge_ends"),
    *("blocks", "lanes", "suspects", "holders", "signals", "starts", "warm"),
    *("workers", "loads", "roster", "counted", "aggregators", "meta", "tokenizer"),
    *("prompts", "prompt_texts", "prompt_uses", "prompt_changes"),
    *("backlog", "stats", "history", "recent", "models", "model_requests", "offers"),
)
# Each partition has these for itself. It shares the rest, so that producers see one queue.
_OF_EACH_PARTITION = frozenset(
    {"shares:interactive", "shares:normal", "shares:bulk", "deadlines"}
    | {"blocks", "lanes", "suspects", "holders", "signals", "starts", "warm"}
    | {"workers", "loads", "roster", "counted", "meta", "tokenizer"}
    | {"backlog", "stats", "history", "recent", "offers"}
)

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


def extra_partition(model: str) -> str:
    """That of a model which is served with --extra-model: its name, made safe for a key."""
    if re.fullmatch(r"[A-Za-z0-9_./+-]{1,100}", model):
        return model
    digest = hashlib.blake2b(model.encode(errors="replace"), digest_size=4).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_./-]', '_', model)[-90:]}+{digest}"


class Keys:
    """The default partition's keys have no infix, and its `meta` is also the whole queue's."""

    def __init__(self, queue: str) -> None:
        check_queue_name(queue)
        self.queue = queue
        self.prefix = f"blockq:{{{queue}}}:"
        self._fixed: dict[str, tuple[bytes, ...]] = {}
        self.inboxes = self.fixed(DEFAULT_PARTITION)[: len(PRIORITIES)]

    def __getitem__(self, name: str) -> str:
        return self.prefix + name

    def of(self, partition: str, name: str) -> str:
        if partition == DEFAULT_PARTITION or name not in _OF_EACH_PARTITION:
            return self[name]
        return self[f"model:{partition}:{name}"]

    def fixed(self, partition: str) -> tuple[bytes, ...]:
        if partition not in self._fixed:
            self._fixed[partition] = tuple(self.of(partition, name).encode() for name in FIXED)
        return self._fixed[partition]

    def out(self, request_id: str) -> str:
        return f"{self.prefix}out:{request_id}"

    def outs(self, ids: Iterable[str]) -> list[str]:
        return list(map(self.out("").__add__, ids))

    def label(self, partition: str) -> str:
        """What a status, a metric or a message calls the partition."""
        return self.queue if partition == DEFAULT_PARTITION else f"{self.queue}#{partition}"
