"""Reads an `Encoder` from a transformers model."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from blockq.worker.model.describe.encoder import Encoder, EncoderLayer
from blockq.worker.model.describe.parts import Activation, Linear, Mlp, read_norm
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.families import ENCODERS
from blockq.worker.model.source.sentence_transformers.modules import Setup

Classifier = Callable[[Any], list[nn.Module]]  # picks a family's layers from its model

_GELU, _SILU = Activation("gelu"), Activation("silu")


def describe_encoder(module: Any, setup: Setup, longest: int) -> Encoder:
    """Raises CannotPack."""
    config = module.config
    if config.model_type not in ENCODERS or getattr(config, "quantization_config", None):
        raise CannotPack(f"there is no packed path for the architecture {config.model_type!r}")
    try:
        reader = _EncoderReader(module, setup, longest)
        encoder: Encoder = getattr(reader, ENCODERS[config.model_type])()
    except (AttributeError, KeyError, TypeError) as error:
        raise CannotPack(f"its modules are not those of {config.model_type}: {error}") from error
    return encoder


class _EncoderReader:
    """It has a method for each `EncoderLayout`."""

    def __init__(self, module: Any, setup: Setup, longest: int) -> None:
        self._module, self._body, self._config = module, module.base_model, module.config
        self._setup, self._longest = setup, longest

    def bert(self) -> Encoder:
        _require(self._config.hidden_act, "gelu")
        layers = []
        for layer in self._body.encoder.layer:
            own, after = layer.attention.self, layer.attention.output
            projections = own.query, own.key, own.value
            layers.append(_bert_layer(layer, projections, after.dense, after.LayerNorm))
        return self._like_bert(layers, _bert_classifier)

    def mpnet(self) -> Encoder:
        _require(self._config.hidden_act, "gelu")
        stack, layers = self._body.encoder, []
        for layer in stack.layer:
            own, norm = layer.attention.attn, layer.attention.LayerNorm
            layers.append(_bert_layer(layer, (own.q, own.k, own.v), own.o, norm))
        buckets = stack.relative_position_bucket(torch.arange(1 - self._longest, self._longest))
        relative = stack.relative_attention_bias.weight[buckets].T.float().contiguous()
        return self._like_bert(layers, _bert_classifier, relative)

    def distilbert(self) -> Encoder:
        _require(self._config.activation, "gelu")
        layers = [
            EncoderLayer(
                projections=(layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin),
                output=layer.attention.out_lin,
                mlp=Mlp((layer.ffn.lin1,), layer.ffn.lin2, _GELU, gated=False),
                attention_norm=read_norm(layer.sa_layer_norm),
                mlp_norm=read_norm(layer.output_layer_norm),
            )
            for layer in self._body.transformer.layer
        ]
        return self._like_bert(layers, lambda m: [m.pre_classifier, nn.ReLU(), m.classifier])

    def modernbert(self) -> Encoder:
        body, config = self._body, self._config
        _require(config.hidden_activation, "gelu")
        turns, layers = {kind: self._turns(kind) for kind in set(config.layer_types)}, []
        for layer, kind in zip(body.layers, config.layer_types, strict=True):
            normed = not isinstance(layer.attn_norm, nn.Identity)
            layers.append(
                EncoderLayer(
                    projections=(layer.attn.Wqkv,),
                    output=layer.attn.Wo,
                    mlp=Mlp((layer.mlp.Wi,), layer.mlp.Wo, _GELU),
                    attention_norm=read_norm(layer.attn_norm) if normed else None,
                    mlp_norm=read_norm(layer.mlp_norm),
                    turns=turns[kind],
                    reach=config.local_attention // 2 if kind == "sliding_attention" else 0,
                )
            )
        return Encoder(
            words=body.embeddings.tok_embeddings.weight,
            first_norm=read_norm(body.embeddings.norm),
            layers=layers,
            last_norm=read_norm(body.final_norm),
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_size=config.hidden_size // config.num_attention_heads,
            **self._ending(config.classifier_pooling, lambda m: [m.head, m.classifier]),
        )

    def llama(self) -> Encoder:
        body, config = self._body, self._config
        _require(config.hidden_act, "silu")
        turns, layers = self._turns(), []
        for layer in body.layers:
            own, mlp = layer.self_attn, layer.mlp
            holder = config if config.model_type == "mistral" else own
            window, normed = getattr(holder, "sliding_window", None), hasattr(own, "q_norm")
            layers.append(
                EncoderLayer(
                    projections=(own.q_proj, own.k_proj, own.v_proj),
                    output=own.o_proj,
                    mlp=Mlp((mlp.gate_proj, mlp.up_proj), mlp.down_proj, _SILU),
                    attention_norm=read_norm(layer.input_layernorm),
                    mlp_norm=read_norm(layer.post_attention_layernorm),
                    query_norm=read_norm(own.q_norm) if normed else None,
                    key_norm=read_norm(own.k_norm) if normed else None,
                    turns=turns,
                    reach=window - 1 if window else 0,
                )
            )
        if (head_size := body.layers[0].self_attn.head_dim) != turns.shape[1]:
            raise CannotPack("it rotates only a part of each head")
        return Encoder(
            words=body.embed_tokens.weight,
            layers=layers,
            last_norm=read_norm(body.norm),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            causal=getattr(config, "is_causal", True),
            **self._ending("lasttoken", lambda m: [m.lm_head if self._setup.answers else m.score]),
        )

    def _like_bert(
        self, layers: list[EncoderLayer], classifier: Classifier, relative: Tensor | None = None
    ) -> Encoder:
        embeddings, config = self._body.embeddings, self._config
        if embeddings.word_embeddings.embedding_dim != config.hidden_size:
            raise CannotPack("its embeddings are narrower than its layers")
        types = getattr(embeddings, "token_type_embeddings", None)
        padding = embeddings.position_embeddings.padding_idx
        return Encoder(
            words=embeddings.word_embeddings.weight,
            positions=embeddings.position_embeddings.weight,
            types=None if types is None else types.weight,
            padding=-1 if padding is None else padding,
            first_norm=read_norm(embeddings.LayerNorm),
            layers=layers,
            norm_after=True,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_size=config.hidden_size // config.num_attention_heads,
            relative=relative,
            **self._ending("cls", classifier),
        )

    def _ending(self, mode: str, classifier: Classifier) -> dict[str, Any]:
        """`mode` is how the family's classifier pools."""
        has_head = self._setup.has_head
        layers = copy.deepcopy(classifier(self._module)) if has_head else []
        return {
            "longest": self._longest,
            "modes": (mode,) if has_head else self._setup.modes,
            "classifier": nn.Sequential(*layers).float(),
        }

    def _turns(self, *layer_type: str) -> Tensor:
        positions = torch.arange(self._longest)[None]
        cosines, sines = self._body.rotary_emb(torch.empty(0), positions, *layer_type)
        half = cosines.shape[-1] // 2
        return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)


def _require(activation: str, expected: str) -> None:
    if activation != expected:
        raise CannotPack(f"its activation is {activation!r}")


def _bert_layer(
    layer: Any, projections: tuple[Linear, ...], output: Linear, norm: Any
) -> EncoderLayer:
    mlp = Mlp((layer.intermediate.dense,), layer.output.dense, _GELU, gated=False)
    norms = read_norm(norm), read_norm(layer.output.LayerNorm)
    return EncoderLayer(projections, output, mlp, *norms)


def _bert_classifier(module: Any) -> list[nn.Module]:
    if isinstance(module.classifier, nn.Linear):
        return [module.base_model.pooler.dense, nn.Tanh(), module.classifier]
    between = nn.GELU() if module.config.model_type == "electra" else nn.Tanh()
    return [module.classifier.dense, between, module.classifier.out_proj]
