"""A decoder as data, from which the fused paths are built. read_decoder.py makes one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from torch import Tensor

from blockq.worker.kernels.grouped import Weight
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.describe.parts import Activation, Linear, Mlp, Norm
from blockq.worker.model.kv import LayerShape

Stack = Tensor | Sequence[Weight]  # [experts, outputs, inputs]; a tensor may be a strided view
Body = TypeVar("Body", covariant=True)


@dataclass(frozen=True, slots=True, eq=False)
class Rotary:
    """Turns value i of a head with value i + len(frequencies). Any further values stay."""

    frequencies: Tensor
    scale: float  # of the cosines and sines


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    projections: tuple[Linear, ...]  # queries, keys, values
    output: Linear
    shape: LayerShape
    options: AttentionOptions
    cache: int  # its index in `Decoder.caches`
    rotary: Rotary | None
    query_norm: Norm | None = None  # each is applied to one head, before it is turned
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    writes: bool = True  # if not, it projects only queries, and reads an earlier layer's cache
    values_are_keys: bool = False  # as they are projected; no values follow them
    gated: bool = False  # a gate follows each head's query; its sigmoid scales the head's result


@dataclass(frozen=True, slots=True, eq=False)
class DeltaRule:
    """A recurrent layer. Each value head has a state S of [key size, value size].

    Queries, keys and values pass a causal convolution and SiLU, and the first two are brought to
    length 1. Then, for each token:

        S *= exp(-rate * softplus(time + time_bias))
        S += outer(key, sigmoid(strength) * (value - key @ S))
        result = norm(query @ S / sqrt(key size)) * silu(gate)
    """

    projections: tuple[Linear, ...]  # queries, keys, values, gates
    controls: tuple[Linear, ...]  # strengths, times: one of each for a value head
    output: Linear
    taps: Tensor  # [channels, taps]; the last is the token's own
    rates: Tensor
    time_bias: Tensor
    norm: Norm
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, slots=True, eq=False)
class ExpertMlps:
    """Gated MLPs of one shape."""

    gate: Stack
    up: Stack
    down: Stack
    activation: Activation
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # of the same three


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """A token takes the `chosen` MLPs with the highest scores."""

    mlps: ExpertMlps
    router: Linear
    chosen: int
    normalized: bool  # the softmax of the scores is over the chosen, and not over all
    router_norm: Norm | None = None  # for the router, in place of the branch's norm
    scales: Tensor | None = None  # of each expert's result


@dataclass(frozen=True, slots=True, eq=False)
class Branch(Generic[Body]):
    """Adds `after(body(before(hidden))) * Decoder.branch_scale` to the hidden state."""

    before: Norm | None
    body: Body
    after: Norm | None = None


@dataclass(frozen=True, slots=True, eq=False)
class DecoderLayer:
    """The mixer, then the MLP and the experts side by side, then `token_mlp`."""

    mixer: Branch[Attention] | Branch[DeltaRule]
    mlp: Branch[Mlp] | None
    experts: Branch[Experts] | None = None
    sum_norm: Norm | None = None  # of what the MLP and the experts add together
    parallel: bool = False  # they read the layer's input, as the mixer does
    token_mlp: Branch[Mlp] | None = None  # its activations are multiplied by the `TokenInputs`
    scale: float = 1.0  # of the hidden state, at the end


@dataclass(frozen=True, slots=True, eq=False)
class TokenInputs:
    """`norm(projection(embedding)) + table[token] * table_scale`, in one part for each layer."""

    table: Linear
    table_scale: float
    projection: Linear
    norm: Norm  # of one part


@dataclass(frozen=True, slots=True, eq=False)
class Decoder:
    embedding: Linear
    layers: tuple[DecoderLayer, ...]
    norm: Norm
    head: Linear
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    token_inputs: TokenInputs | None = None

    @property
    def attentions(self) -> list[Attention]:
        return [own.mixer.body for own in self.layers if isinstance(own.mixer.body, Attention)]

    @property
    def caches(self) -> list[LayerShape]:
        """What a page of KV holds."""
        writers = [attention for attention in self.attentions if attention.writes]
        return [replace(own.shape, window=own.options.window) for own in writers]

    @property
    def rotaries(self) -> list[Rotary]:
        """Each one once."""
        return list(dict.fromkeys(own.rotary for own in self.attentions if own.rotary))

    @property
    def last_remembering(self) -> int:
        """The last layer that writes KV or a state. Past that, only rows with logits matter."""
        mixers = enumerate(layer.mixer.body for layer in self.layers)
        return max(index for index, own in mixers if isinstance(own, DeltaRule) or own.writes)
