"""A model's layers as data, from which the packed paths for CPU and CUDA are built."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from blockq.worker.model.pooling.load import PoolingModel
from blockq.worker.model.stock.packing import CannotPack

Activation = Literal["gelu", "geglu", "swiglu"]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: list[Linear]  # their outputs in turn are the queries, the keys and the values
    output: Linear
    up: list[Linear]  # where the activation is gated, the gate comes first
    down: Linear
    attention_norm: Norm | None
    mlp_norm: Norm
    head_norms: tuple[Tensor, Tensor] | None = None  # RMS, of each query and each key
    turns: Tensor | None = None  # for RoPE: [position][cosines, then sines]
    reach: int = 0  # how far from a token the keys that it sees may lie; 0 for any


@dataclass(frozen=True, slots=True, kw_only=True)
class Encoder:
    """A decoder that embeds is one too, which is `causal`."""

    words: Tensor
    positions: Tensor | None = None
    types: Tensor | None = None
    padding: int = -1  # RoBERTa counts positions on from this token's id, and passes over it
    first_norm: Norm | None = None
    layers: list[Layer]
    last_norm: Norm | None = None
    norm_after: bool = False  # a layer's norms come after each sum, as in BERT
    rms: bool = False
    epsilon: float
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = False
    relative: Tensor | None = None  # added to scores: [head][key - query + longest - 1]
    activation: Activation = "gelu"
    modes: tuple[str, ...] = ("cls",)
    classifier: list[nn.Module] = field(default_factory=list)  # from the pooled state to logits


def describe(model: PoolingModel) -> Encoder:
    """Raises CannotPack."""
    config = model.module.config
    if config.model_type not in _FAMILIES or getattr(config, "quantization_config", None):
        raise CannotPack(f"there is no packed path for the architecture {config.model_type!r}")
    try:
        return _FAMILIES[config.model_type](model, model.module.base_model, config)
    except (AttributeError, KeyError, TypeError) as error:
        raise CannotPack(f"its layers are not laid out as expected: {error}") from error


def _linear(module: Any) -> Linear:
    return Linear(module.weight, module.bias)


def _norm(module: Any) -> Norm:
    return Norm(module.weight, getattr(module, "bias", None))


def _require(activation: str, expected: str) -> None:
    if activation != expected:
        raise CannotPack(f"its activation is {activation!r}")


def _output(model: PoolingModel, mode: str, layers: Callable[[Any], list[Any]]) -> dict[str, Any]:
    """`mode` and `layers` are those of the family's classifier."""
    if not model.has_head:
        return {"modes": model.setup.modes}
    return {
        "modes": (mode,),
        "classifier": [copy.deepcopy(m).float() for m in layers(model.module)],
    }


def _bert_like(
    model: PoolingModel, layers: list[Layer], classifier: Callable[[Any], list[Any]], **more: Any
) -> Encoder:
    embeddings, config = model.module.base_model.embeddings, model.module.config
    if embeddings.word_embeddings.embedding_dim != config.hidden_size:
        raise CannotPack("its embeddings are narrower than its layers")
    types = getattr(embeddings, "token_type_embeddings", None)
    padding = embeddings.position_embeddings.padding_idx
    return Encoder(
        words=embeddings.word_embeddings.weight,
        positions=embeddings.position_embeddings.weight,
        types=None if types is None else types.weight,
        padding=-1 if padding is None else padding,
        first_norm=_norm(embeddings.LayerNorm),
        layers=layers,
        norm_after=True,
        epsilon=embeddings.LayerNorm.eps,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        **_output(model, "cls", classifier),
        **more,
    )


def _bert_layer(layer: Any, qkv: list[Any], output: Any, norm: Any) -> Layer:
    up, down = _linear(layer.intermediate.dense), _linear(layer.output.dense)
    norms = _norm(norm), _norm(layer.output.LayerNorm)
    return Layer(list(map(_linear, qkv)), _linear(output), [up], down, *norms)


def _bert_classifier(module: Any) -> list[Any]:
    if isinstance(module.classifier, nn.Linear):
        return [module.base_model.pooler.dense, nn.Tanh(), module.classifier]
    between = nn.GELU() if module.config.model_type == "electra" else nn.Tanh()
    return [module.classifier.dense, between, module.classifier.out_proj]


def _bert(model: PoolingModel, body: Any, config: Any) -> Encoder:
    _require(config.hidden_act, "gelu")
    layers = []
    for layer in body.encoder.layer:
        own, after = layer.attention.self, layer.attention.output
        qkv = [own.query, own.key, own.value]
        layers.append(_bert_layer(layer, qkv, after.dense, after.LayerNorm))
    return _bert_like(model, layers, _bert_classifier)


def _mpnet(model: PoolingModel, body: Any, config: Any) -> Encoder:
    _require(config.hidden_act, "gelu")
    layers = []
    for layer in body.encoder.layer:
        own = layer.attention.attn
        layers.append(_bert_layer(layer, [own.q, own.k, own.v], own.o, layer.attention.LayerNorm))
    buckets = body.encoder.relative_position_bucket(torch.arange(1 - model.longest, model.longest))
    relative = body.encoder.relative_attention_bias.weight[buckets].T.float().contiguous()
    return _bert_like(model, layers, _bert_classifier, relative=relative)


def _distilbert(model: PoolingModel, body: Any, config: Any) -> Encoder:
    _require(config.activation, "gelu")
    layers = [
        Layer(
            [_linear(own.q_lin), _linear(own.k_lin), _linear(own.v_lin)],
            _linear(own.out_lin),
            [_linear(layer.ffn.lin1)],
            _linear(layer.ffn.lin2),
            _norm(layer.sa_layer_norm),
            _norm(layer.output_layer_norm),
        )
        for layer in body.transformer.layer
        for own in [layer.attention]
    ]
    return _bert_like(model, layers, lambda m: [m.pre_classifier, nn.ReLU(), m.classifier])


def _turns(model: PoolingModel, rotary: Any, *layer_type: str) -> Tensor:
    cosines, sines = rotary(torch.empty(0), torch.arange(model.longest)[None], *layer_type)
    half = cosines.shape[-1] // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)


def _modernbert(model: PoolingModel, body: Any, config: Any) -> Encoder:
    _require(config.hidden_activation, "gelu")
    turns = {kind: _turns(model, body.rotary_emb, kind) for kind in set(config.layer_types)}
    layers = []
    for layer, kind in zip(body.layers, config.layer_types, strict=True):
        weight, bias = _linear(layer.mlp.Wi)
        biases = (None, None) if bias is None else bias.chunk(2)
        layers.append(
            Layer(
                [_linear(layer.attn.Wqkv)],
                _linear(layer.attn.Wo),
                list(map(Linear, weight.chunk(2), biases)),
                _linear(layer.mlp.Wo),
                None if isinstance(layer.attn_norm, nn.Identity) else _norm(layer.attn_norm),
                _norm(layer.mlp_norm),
                turns=turns[kind],
                reach=config.local_attention // 2 if kind == "sliding_attention" else 0,
            )
        )
    return Encoder(
        words=body.embeddings.tok_embeddings.weight,
        first_norm=_norm(body.embeddings.norm),
        layers=layers,
        last_norm=_norm(body.final_norm),
        epsilon=config.norm_eps,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        activation="geglu",
        **_output(model, config.classifier_pooling, lambda m: [m.head, m.classifier]),
    )


def _llama(model: PoolingModel, body: Any, config: Any) -> Encoder:
    _require(config.hidden_act, "silu")
    turns, layers = _turns(model, body.rotary_emb), []
    for layer in body.layers:
        own, mlp = layer.self_attn, layer.mlp
        window = getattr(config if config.model_type == "mistral" else own, "sliding_window", None)
        layers.append(
            Layer(
                [_linear(own.q_proj), _linear(own.k_proj), _linear(own.v_proj)],
                _linear(own.o_proj),
                [_linear(mlp.gate_proj), _linear(mlp.up_proj)],
                _linear(mlp.down_proj),
                _norm(layer.input_layernorm),
                _norm(layer.post_attention_layernorm),
                (own.q_norm.weight, own.k_norm.weight) if hasattr(own, "q_norm") else None,
                turns,
                window - 1 if window else 0,
            )
        )
    if (head_size := body.layers[0].self_attn.head_dim) != turns.shape[1]:
        raise CannotPack("it rotates only a part of each head")
    return Encoder(
        words=body.embed_tokens.weight,
        layers=layers,
        last_norm=_norm(body.norm),
        rms=True,
        epsilon=config.rms_norm_eps,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        causal=getattr(config, "is_causal", True),
        activation="swiglu",
        **_output(model, "lasttoken", lambda m: [m.lm_head if model.setup.answers else m.score]),
    )


_FAMILIES: dict[str, Callable[[PoolingModel, Any, Any], Encoder]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _bert),
    "distilbert": _distilbert,
    "mpnet": _mpnet,
    "modernbert": _modernbert,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama),
}
