"""One line of tokens on its way through the model."""

from array import array
from typing import Self, TypeVar

from blockq.protocol.request import Request
from blockq.worker.scheduling.memory.namespace import SHARED, Namespace


class Sequence:
    """The scheduler computes `tokens`, and asks for the logits from position `wanted` on.

    Whoever takes a row of logits advances `wanted`, and appends to `tokens` to generate.
    """

    # What each step reads of each sequence lies together, so that it takes few cache lines.
    __slots__ = (
        "__dict__",
        "computed",
        "decoding",
        "host_seconds",
        "max_tokens",
        "pages",
        "stand_in",
        "tokens",
        "wanted",
    )

    def __init__(
        self, request: Request, tokens: list[int], wanted: int, namespace: Namespace = SHARED
    ) -> None:
        self.request = request
        self.max_tokens = request.output_limit
        self.tokens = tokens
        self.wanted = wanted
        self.namespace = namespace
        self.named = 0  # how many of the tokens belong to a named prompt
        # These share the tokens up to `wanted`, and start from this one's pages and first logits.
        self.followers: list[Self] = []

        self.pages = array("i")  # the arrays of a step join into its page table at once
        self.state = 0  # the row that its recurrent layers advance, once it has one
        self.passed = 0  # how many of the pages lie behind its sliding window
        self.computed = 0  # tokens whose KV is in `pages`
        self.indexed = 0  # tokens that others can find there
        self.borrowed = False  # the last page is another's, to be copied before it is written
        self.decoding = False  # it holds its pages, and has had logits since it got them
        self.host_seconds = 0.0  # that its next token will take beside the model, if that is long
        self.prefilled = 0  # tokens computed for it other than by decoding
        # If a step is scheduled before the last one's logits were taken, this is decoded in place
        # of the token that they will give. Without one, the sequence is left out of that step.
        self.stand_in: tuple[int, ...] = ()

    @property
    def keys(self) -> list[int]:
        return self.namespace.keys(self.tokens)

    def may_skip(self, shared: int) -> int:
        """How many of its first `shared` tokens it need not compute, once another has."""
        return min(shared, self.wanted)


S = TypeVar("S", bound=Sequence)
