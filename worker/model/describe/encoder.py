"""An encoder as data, from which the packed paths are built. read_encoder.py makes one."""

from dataclasses import dataclass

from torch import Tensor, nn

from blockq.worker.model.describe.parts import Linear, Mlp, Norm


@dataclass(frozen=True, slots=True, eq=False)
class EncoderLayer:
    projections: tuple[Linear, ...]  # queries, keys, values
    output: Linear
    mlp: Mlp
    attention_norm: Norm | None
    mlp_norm: Norm
    query_norm: Norm | None = None  # each is applied to one head, before it is turned
    key_norm: Norm | None = None
    turns: Tensor | None = None  # for RoPE: [position][cosines, then sines]
    reach: int = 0  # how far from a token the keys that it sees may lie; 0 for any


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Encoder:
    """A decoder that embeds is one too, which is `causal`. All its norms and MLPs are of a kind."""

    words: Tensor
    positions: Tensor | None = None
    types: Tensor | None = None
    padding: int = -1  # RoBERTa counts positions on from this token's id, and passes over it
    first_norm: Norm | None = None
    layers: list[EncoderLayer]
    last_norm: Norm | None = None
    norm_after: bool = False  # a layer's norms come after each sum, as in BERT
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = False
    relative: Tensor | None = None  # added to scores: [head][key - query + longest - 1]
    longest: int  # tokens
    modes: tuple[str, ...]
    classifier: nn.Sequential  # from the pooled state to logits; empty for an embedder
