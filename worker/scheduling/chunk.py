"""What the scheduler asks of a runner."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Chunk(Struct, gc=False):  # made for each sequence at each step, so it must be cheap
    """One sequence's share of a step: a token when it decodes, many when it prefills."""

    tokens: Sequence[int]
    start: int  # position of the first token; the KV of all earlier ones is in `pages`
    pages: Sequence[int]  # position p lies in pages[p // page_size]; covers these tokens too
    logits: int  # how many of the last tokens need logits
    state: int = 0  # the one that recurrent layers advance in place; at `start` 0 it is cleared
    image_inputs: Any = None  # its prompt's `ImageInputs`, of worker/model/images/inputs.py
    adapter: int = 0  # which of the runner's LoRA adapters, from 1; 0 is the model alone
    # A runner may give -inf for a logit that these rule out, and changes no other.
    mask: bytes = b""  # if any, a bit for each token, the lowest first: set for those it may pick
    greedy: bool = False  # of those, it needs only the largest
