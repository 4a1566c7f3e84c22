"""What is timed: rows of tokens, from a file or from a seed. Every engine gets the same ones."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

from blockq.protocol.errors import InvalidRequest, SetupError, bad_field
from blockq.protocol.fields import PROMPT_MAX_TOKENS
from blockq.protocol.images import has_images
from blockq.protocol.request import Request
from blockq.settings.commands import InputSettings

if TYPE_CHECKING:  # the readers are imported late: the GPU benchmark runs without their libraries
    from blockq.producer.tables.prompts.rows import Rows

_MORE_THAN_PLAIN = ("stop", "n", "labels", "json_schema")
_PLAIN = {"temperature": 0, "repetition_penalty": 1, "scores": False}
_TOPICS = (
    "billing",
    "a late delivery",
    "a damaged item",
    "returns and refunds",
    "a lost password",
    "praise",
    "something else",
)
_TICKET: dict[str, Any] = {
    "type": "object",
    "properties": {
        "product_name": {"type": "string", "maxLength": 32},
        "department": {"enum": ["sales", "support", "shipping", "accounts"]},
        "asks_for_a_refund": {"type": "boolean"},
        "needs_an_answer": {"type": "boolean"},
        "days_waited": {"type": "integer", "minimum": 0, "maximum": 365},
    },
    "additionalProperties": False,
}
_TICKET["required"] = list(_TICKET["properties"])

OpenTable = Callable[[str], AbstractContextManager["Rows"]]


@dataclass(frozen=True, slots=True)
class BenchRequest:
    tokens: list[int]
    max_tokens: int
    ignore_eos: bool = True
    at: float = 0.0  # seconds from the start to its arrival
    extra: dict[str, Any] = field(default_factory=dict)  # further request fields

    @property
    def length(self) -> int:
        return len(self.tokens) + self.max_tokens

    def fields(self) -> dict[str, Any]:
        """As a request, which is greedy and wants no scores unless `extra` says otherwise."""
        return {
            "prompt_token_ids": self.tokens,
            "max_tokens": self.max_tokens,
            "ignore_eos": self.ignore_eos,
            "ttl": 3600,
            **_PLAIN,
            **self.extra,
        }


@contextmanager
def open_plain(origin: str) -> Iterator["Rows"]:
    """As `blockq run` reads it with no flags."""
    from blockq.producer.tables.prompts.recipe import Recipe
    from blockq.producer.tables.prompts.rows import Rows
    from blockq.producer.tables.read.inputs import Input

    with Input(origin, InputSettings()) as table:
        yield Rows(table.name, table.reader([]), Recipe())


def read_rows(table: "Rows", tokenizer: Any, limit: int | None = None) -> list[BenchRequest]:
    """Of a row's fields, those count that decide how much is computed. All flags count."""
    rows, counted = [], {*_MORE_THAN_PLAIN, *table.defaults} - {"max_tokens", "ignore_eos"}
    for row in islice(table, limit):
        try:
            if not (request := row.request):
                raise InvalidRequest(str(row.result and row.result.error))
            if request.prefix:
                raise bad_field("prefix", "names a prompt, and the benchmark's queue has none")
            tokens = _tokens(request, tokenizer)
        except InvalidRequest as error:
            raise SetupError(f"{table.name}, {row.place}: {error}") from None
        given = request.fields().items()
        extra = {name: v for name, v in given if name in counted and v != _PLAIN.get(name)}
        most = PROMPT_MAX_TOKENS if request.open_ended else request.output_limit  # peers need one
        rows.append(BenchRequest(tokens, most, request.ignore_eos, extra=extra))
    return rows


def _tokens(request: Request, tokenizer: Any) -> list[int]:
    if request.prompt_token_ids:
        return request.prompt_token_ids
    if has_images(request.messages):
        raise bad_field("messages", "holds images, and this benchmark measures only text")
    if request.messages is None:
        return list(tokenizer.encode(request.prompt))
    if not tokenizer.chat_template:
        raise bad_field("messages", "needs a chat template, and this model has none")
    text = tokenizer.apply_chat_template(
        request.messages, tokenize=False, add_generation_prompt=True
    )
    return list(tokenizer.encode(text, add_special_tokens=False))


class Seeded:
    """Prompts of random ordinary tokens, with no chat template. Free text has fixed lengths."""

    def __init__(self, tokenizer: Any, seed: int | str) -> None:
        special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        self._vocabulary = [token for token in range(len(tokenizer)) if token not in special]
        self._random = random.Random(seed)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)

    def fixed(self, count: int, prompt_tokens: int, output_tokens: int) -> list[BenchRequest]:
        return [BenchRequest(self.tokens(prompt_tokens), output_tokens) for _ in range(count)]

    def squad(self, count: int = 96) -> list[BenchRequest]:
        """Prefill: a paragraph and a question after a short common opening."""
        opening = self.tokens(24)
        return [
            BenchRequest(opening + self.tokens(self._length(187, 0.35)), 32) for _ in range(count)
        ]

    def math(self, count: int = 96) -> list[BenchRequest]:
        """Decode: short prompts, and outputs of uneven length."""
        opening = self.tokens(24)
        return [
            BenchRequest(opening + self.tokens(self._length(69, 0.35)), self._length(101, 0.45))
            for _ in range(count)
        ]

    def fewshot(self, count: int = 96) -> list[BenchRequest]:
        """Three long prefixes, shuffled."""
        return self._shared([self.tokens(1450) for _ in range(3)], count, own=64, output=32)

    def docqa(self, count: int = 96) -> list[BenchRequest]:
        """Many short prefixes, six questions on each, shuffled."""
        opening = self.tokens(24)
        documents = [opening + self.tokens(self._length(200, 0.35)) for _ in range(-(-count // 6))]
        return self._shared(documents, count, own=24, output=16)

    def label(self, count: int = 512) -> list[BenchRequest]:
        """Short rows after one instruction, and seven labels."""
        return self._instructed(count, own=16, labels=list(_TOPICS))

    def extract(self, count: int = 96) -> list[BenchRequest]:
        """A sentence after one instruction, and a schema that forces most of the answer."""
        return self._instructed(count, own=40, json_schema=_TICKET)

    def burst(self, count: int = 64) -> list[BenchRequest]:
        """Prompts of very different lengths."""
        spread = NormalDist(math.log(130), 1.35)  # by its quantiles: a sample's tail varies much
        lengths = [math.exp(spread.inv_cdf((at + 0.5) / count)) for at in range(count)]
        self._random.shuffle(lengths)
        return [
            BenchRequest(self.tokens(min(max(round(length), 12), 1536)), 8) for length in lengths
        ]

    def poisson(self, rows: Iterable[BenchRequest], rate: float) -> list[BenchRequest]:
        timed, at = [], 0.0
        for row in rows:
            timed.append(replace(row, at=at))
            at += self._random.expovariate(rate)
        return timed

    def _shared(
        self, prefixes: list[list[int]], count: int, own: int, output: int
    ) -> list[BenchRequest]:
        rows = [
            BenchRequest(
                prefixes[index % len(prefixes)] + self.tokens(self._length(own, 0.3)), output
            )
            for index in range(count)
        ]
        self._random.shuffle(rows)
        return rows

    def _instructed(self, count: int, own: int, **extra: Any) -> list[BenchRequest]:
        opening = self.tokens(64)
        return [
            BenchRequest(opening + self.tokens(self._length(own, 0.3)), 128, False, extra=extra)
            for _ in range(count)
        ]

    def _length(self, mean: float, spread: float) -> int:
        return math.ceil(self._random.lognormvariate(math.log(mean) - spread**2 / 2, spread))


FREE_TEXT_SHAPES = ("squad", "math", "fewshot", "docqa")
DEFAULT_SHAPES = (*FREE_TEXT_SHAPES, "label", "extract")
SHAPES: dict[str, Callable[..., list[BenchRequest]]] = {
    name: getattr(Seeded, name) for name in (*DEFAULT_SHAPES, "burst")
}


def load_rows(
    source: str,
    tokenizer: Any,
    count: int | None = None,
    seed: int = 0,
    open_table: OpenTable = open_plain,
) -> list[BenchRequest]:
    """`source` is the name of a shape, or else whatever `blockq run` reads."""
    if source not in SHAPES:
        with open_table(source) as table:
            return read_rows(table, tokenizer, count)
    seeded = Seeded(tokenizer, f"{source}-{seed}")
    return SHAPES[source](seeded, count) if count else SHAPES[source](seeded)


def unshared(rows: Sequence[BenchRequest]) -> list[range]:
    """For each row, the positions to compute if every shared prefix is computed once."""
    spans = [range(0)] * len(rows)
    previous: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tokens):
        tokens = rows[index].tokens
        pairs = enumerate(zip(previous, tokens, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), len(previous))
        spans[index], previous = range(shared, len(tokens)), tokens
    return spans
