"""The contract between the worker's service and any engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from blockq.protocol import limits
from blockq.protocol.catalog import ServedModel
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.fields import FIELDS, Kind, Priority
from blockq.protocol.request import Request
from blockq.protocol.result import Choice, Piece, PromptLogprob
from blockq.protocol.vectors import Vector

Prepared = TypeVar("Prepared")


@dataclass(slots=True)
class Task:
    """A request as an engine gets it."""

    key: int  # unique in this process
    request: Request
    prefix_text: str | None = None  # the named prompt that `request.prefix` stood for
    token_ids: Sequence[int] | None = None  # `request.prompt` under `EngineInfo.tokenizer`
    # All that an earlier worker streamed, joined into one piece per variant. The engine goes on
    # after these tokens, and streams only what follows this text.
    published: Mapping[int, Piece] = field(default_factory=dict)


@dataclass(slots=True)
class Streamed:
    """Only for `stream` requests. A variant's pieces add up to its text, thoughts and calls."""

    key: int
    piece: Piece


@dataclass(slots=True)
class Finished:
    key: int
    choices: list[Choice]  # `n` of them; with `labels`, one that holds the best label
    prompt_tokens: int
    cached_tokens: int
    started_at: float  # time.monotonic() when its first step began
    first_token_at: float
    scores: dict[str, float] | None = None
    prompt_logprobs: list[PromptLogprob] | None = None


@dataclass(slots=True)
class Pooled:
    """The end of a task that generates nothing. It is one of the two below."""

    key: int
    prompt_tokens: int
    truncated: bool
    started_at: float


@dataclass(slots=True)
class Embedded(Pooled):
    vector: Vector


@dataclass(slots=True)
class Scored(Pooled):
    score: float | None  # a model with three labels or more has none
    scores: dict[str, float] | None = None  # with several labels, the log-probability of each


@dataclass(frozen=True, slots=True)
class Failed:
    key: int
    error_code: str
    error: str
    field: str | None = None

    @classmethod
    def of(cls, key: int, error: InvalidRequest) -> "Failed":
        return cls(key, error.error_code, str(error), error.field)


Event = Streamed | Finished | Embedded | Scored | Failed


def refuse(request: Request, names: Iterable[str], reason: str) -> None:
    """An engine never ignores a field. Raises InvalidRequest if the request uses one of these."""
    for name in names:
        if getattr(request, name) != FIELDS[name].default:
            raise bad_field(name, reason, Code.UNSUPPORTED)


def check_copies(request: Request, tokens: int) -> None:
    """Each variant or label has the prompt's tokens as its own. Raises InvalidRequest."""
    field, count = ("labels", len(request.labels)) if request.labels else ("n", request.n)
    if count > 1 and count * tokens > limits.SEQUENCE_TOKENS:
        problem = (
            f"makes {count} sequences of {tokens} tokens; the limit is {limits.SEQUENCE_TOKENS}"
        )
        raise bad_field(field, f"{problem} tokens in all", Code.TOO_LARGE)


def check_prompt_logprobs(tokens: int, alternatives: int) -> None:
    if (count := tokens * (1 + alternatives)) > limits.PROMPT_LOGPROBS:
        problem = f"asks for {count} log-probabilities, over the limit of {limits.PROMPT_LOGPROBS}"
        raise bad_field("prompt_logprobs", problem, Code.TOO_LARGE)


class Room(NamedTuple):
    """What an engine could start soon. The service claims blocks while both are above zero."""

    requests: int
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class EngineInfo:
    model: str  # as users name it
    identity: str  # equal for the same weights, however they are saved; a queue serves only one
    device: str
    dtype: str
    batching: str  # as it runs, which may differ from the setting
    path: str  # in words, such as "fused, avx512-bf16"
    # A `tokenizers` JSON whose `encode` gives exactly the engine's ids for a plain prompt.
    tokenizer: str | None = None
    kinds: tuple[Kind, ...] = ("generate",)  # it is given no request of another kind
    # The names of its adapters. A task's `request.model` is one of these, or None for `model`.
    adapters: tuple[str, ...] = ()
    chat: bool | None = True  # whether it takes `messages`; None if the engine cannot tell
    # `build_engine` fills in the rest, and `chat` for a model that has files.
    revision: str = ""
    precision: str = ""
    aliases: tuple[str, ...] = ()
    # What results are stamped with, by name. `identity` only samples the weights, and these do not.
    identities: Mapping[str, str] = field(default_factory=dict)

    def identity_of(self, adapter: str | None) -> str:
        """Of what answers a task with that `model`."""
        sampled = f"{self.identity}+{adapter}" if adapter else self.identity
        return self.identities.get(adapter or self.model, sampled)

    @property
    def offer(self) -> ServedModel:
        identities = {name or self.model: self.identity_of(name) for name in (None, *self.adapters)}
        names = self.model, self.kinds, self.adapters, self.aliases
        return ServedModel(*names, identities, self.chat, self.revision, self.precision)


@dataclass(frozen=True, slots=True)
class EngineLoad:
    running: int = 0
    waiting: int = 0
    kv_used: float = 0.0  # share of the pages that sequences hold
    kv_tokens: int = 0  # of finished requests, that its cache keeps; 0 if unknown
    kv_owner: str = ""  # names the server that has this cache, if other workers may share it
    computed_tokens: int = 0  # this and the rest count from the engine's start
    generated_tokens: int = 0
    preemptions: int = 0
    paused: str = ""  # why it takes no work, if that is not for want of room


class Share(NamedTuple):
    """How many workers of this machine are busy now, and which of them this one is, from 0."""

    busy: int
    rank: int

    def threads(self, cores: int, most: int) -> int:
        """Together, the workers take each core once. One that is alone has its `most`."""
        if self.busy == 1:
            return most
        return max(min((cores + self.busy - 1 - self.rank) // self.busy, most), 1)


@runtime_checkable
class SharesCores(Protocol):
    """An engine that can do with fewer threads."""

    def share_cores(self, share: Share) -> None:
        """From the next step on. It is called on the engine's thread."""


class Engine(Protocol[Prepared]):
    """`prepare`, `wake`, `room` and `load` are called from other threads, also during a step.

    Requests of different priorities are prepared at the same time.
    """

    info: EngineInfo

    def prepare(self, task: Task) -> Prepared:
        """Tokenize and check, off the step's path. Raises InvalidRequest."""

    def add(self, block: Sequence[Prepared]) -> None:
        """Take requests of one priority, in the order in which they should start."""

    def abort(self, key: int) -> None:
        """Forget a task and free what it holds, with no event. An unknown key is ignored."""

    def busy(self) -> bool:
        """Whether any task is unfinished."""

    def step(self) -> list[Event]:
        """Advance a little. Unless aborted, each task ends in one event that is not Streamed."""

    def wake(self) -> None:
        """There is news for the engine's thread: end a step that only waits."""

    def room(self, priority: Priority) -> Room:
        """Waiting work of other priorities takes no room, so that each one reaches the engine."""

    def load(self) -> EngineLoad: ...

    def close(self) -> None: ...
