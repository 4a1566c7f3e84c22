"""Reads a `Decoder` from a transformers model. Most of a family's build shows in its modules."""

from dataclasses import replace
from typing import Any

import torch

from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.describe.decoder import (
    Attention,
    Branch,
    Decoder,
    DecoderLayer,
    DeltaRule,
    ExpertMlps,
    Experts,
    Rotary,
    TokenInputs,
)
from blockq.worker.model.describe.parts import Activation, Linear, Mlp, Norm, epsilon_of, read_norm
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.families import DECODERS, DecoderFamily
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.stock import private
from blockq.worker.model.stock.packing import configured_window
from blockq.worker.model.stock.separate_experts import SeparateExperts

_ACTIVATIONS = {  # by the name of the module's class
    **dict.fromkeys(("SiLU", "SiLUActivation"), Activation("silu")),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), Activation("gelu_tanh")),
}


def describe(module: Any) -> Decoder | None:
    """None for an unknown family. Raises CannotPack for an unknown variant of a known one."""
    config = module.config.get_text_config()
    family = DECODERS.get(config.model_type)
    if not family or module.config.is_encoder_decoder:
        return None
    if getattr(module.config, "quantization_config", None):
        return None
    try:
        return _DecoderReader(module, family).decoder()
    except (AttributeError, KeyError) as error:
        raise CannotPack(f"its modules are not those of {config.model_type}: {error}") from error


def describe_experts(experts: Any) -> ExpertMlps | None:
    """For a module of transformers' experts interface, in any family. None for other kinds."""
    if isinstance(experts, SeparateExperts):
        return experts.describe()
    if not getattr(experts, "has_gate", False) or getattr(experts, "has_post_expert_norm", False):
        return None
    both, down = experts.gate_up_proj.detach(), experts.down_proj.detach()
    if type(experts).__name__ == "GptOssExperts":  # transposed, with gate and up in turns
        bias = experts.gate_up_proj_bias.detach()
        biases = bias[:, ::2], bias[:, 1::2], experts.down_proj_bias.detach()
        clamped = Activation("clamped", experts.alpha, experts.limit)
        return ExpertMlps(both.mT[:, ::2], both.mT[:, 1::2], down.mT, clamped, biases)
    activation = _ACTIVATIONS.get(type(getattr(experts, "act_fn", None)).__name__)
    unusual = experts.has_bias or experts.is_transposed or not experts.is_concatenated
    if unusual or not activation or not private.has_usual_gate(experts):
        return None
    gate, up = both.chunk(2, 1)
    return ExpertMlps(gate, up, down, activation)


def _activation(owner: Any) -> Activation:
    name = type(_first(owner, "act_fn", "activation_fn")).__name__
    if name not in _ACTIVATIONS:
        raise CannotPack(f"its activation is {name}")
    return _ACTIVATIONS[name]


def _first(owner: Any, *names: str) -> Any:
    """The first of these attributes that is there, or None."""
    return next(iter(_present(owner, *names)), None)


def _present(owner: Any, *names: str) -> tuple[Any, ...]:
    return tuple(own for name in names if (own := getattr(owner, name, None)) is not None)


class _DecoderReader:
    def __init__(self, module: Any, family: DecoderFamily) -> None:
        self._family, self._config = family, module.config.get_text_config()
        self._body = _first(module.base_model, "language_model", "text_model") or module.base_model
        self._head = module.get_output_embeddings()
        self._rotaries: dict[str, Rotary] = {}
        self._cache_count = 0
        self._latest_cache: dict[str, int] = {}  # for each kind of layer

    def decoder(self) -> Decoder:
        body, config = self._body, self._config
        decoder = Decoder(
            embedding=body.embed_tokens,
            layers=tuple(self._layer(layer, index) for index, layer in enumerate(body.layers)),
            norm=self._norm(_first(body, "norm", "final_layernorm")),
            head=self._head,
            embedding_scale=getattr(body.embed_tokens, "scalar_embed_scale", 1.0),
            logit_cap=getattr(config, "final_logit_softcapping", None),
            token_inputs=self._token_inputs(),
        )
        if not decoder.attentions:
            raise CannotPack("none of its layers is attention")
        if not self._family.multipliers:
            return decoder
        return replace(
            decoder,
            embedding_scale=config.embedding_multiplier,
            branch_scale=config.residual_multiplier,
            logit_scale=1 / config.logits_scaling,
        )

    def _layer(self, layer: Any, index: int) -> DecoderLayer:
        first = self._norm(layer.input_layernorm)
        second = self._norm_if_any(layer, "post_attention_layernorm") or first
        after_mixer, last = None, self._norm_if_any(layer, "post_feedforward_layernorm")
        if last:  # each branch stands between two norms
            after_mixer, second = second, self._norm(layer.pre_feedforward_layernorm)
        mixer: Branch[Attention] | Branch[DeltaRule]
        if hasattr(layer, "linear_attn"):
            mixer = Branch(first, self._delta_rule(layer.linear_attn), after_mixer)
        else:
            mixer = Branch(first, self._attention(layer.self_attn, index), after_mixer)
        frame = DecoderLayer(
            mixer,
            mlp=None,
            parallel=self._family.parallel,
            token_mlp=self._token_mlp(layer),
            scale=float(getattr(layer, "layer_scalar", 1)),
        )
        block = _first(layer, "mlp", "block_sparse_moe")
        if hasattr(block, "experts"):
            shared = _first(block, "shared_expert")
            mlp = shared and Branch(second, self._mlp(shared, block.shared_expert_gate))
            return replace(frame, mlp=mlp, experts=Branch(second, self._experts(block)))
        if hasattr(layer, "experts"):
            names = (
                "pre_feedforward_layernorm_2",
                *(f"post_feedforward_layernorm_{n}" for n in "21"),
            )
            before, after, after_mlp = (self._norm(getattr(layer, name)) for name in names)
            experts = Branch(before, self._experts(layer), after)
            mlp = Branch(second, self._mlp(block), after_mlp)
            return replace(frame, mlp=mlp, experts=experts, sum_norm=last)
        return replace(frame, mlp=Branch(second, self._mlp(block), last))

    def _norm(self, norm: Any, size: int = 0) -> Norm:
        """`size` is for a norm that has no weights."""
        if hasattr(norm, "weight"):
            return read_norm(norm, self._family.norm_offset)
        return Norm(torch.ones(size, device=self._head.weight.device), epsilon_of(norm))

    def _norm_if_any(self, owner: Any, *names: str, size: int = 0) -> Norm | None:
        norm = _first(owner, *names)
        return self._norm(norm, size) if norm else None

    def _attention(self, attention: Any, index: int) -> Attention:
        if not attention.is_causal:
            raise CannotPack("its attention is not causal")
        kinds = getattr(self._config, "layer_types", None)
        kind = kinds[index] if kinds else "full_attention"
        writes = not getattr(attention, "is_kv_shared_layer", False)
        if writes:
            self._latest_cache[kind] = self._cache_count
            self._cache_count += 1
        size, output = attention.head_dim, _first(attention, "o_proj", "dense")
        heads = output.weight.shape[1] // size
        projections = _present(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        return Attention(
            projections=projections,
            output=output,
            shape=LayerShape(heads, heads // attention.num_key_value_groups, size, size),
            options=AttentionOptions(
                scale=attention.scaling,
                window=configured_window(self._config, index),
                softcap=getattr(attention, "attn_logit_softcapping", None),
                sinks=getattr(attention, "sinks", None),
            ),
            cache=self._latest_cache[kind],
            rotary=self._rotary(kind) if getattr(attention, "use_rope", True) else None,
            query_norm=self._norm_if_any(attention, "q_norm", "q_layernorm"),
            key_norm=self._norm_if_any(attention, "k_norm", "k_layernorm"),
            value_norm=self._norm_if_any(attention, "v_norm", size=size),
            writes=writes,
            values_are_keys=len(projections) == 2,
            gated=len(projections) == 3 and len(projections[0].weight) == 2 * heads * size,
        )

    def _rotary(self, kind: str) -> Rotary:
        rotary = self._body.rotary_emb
        prefix = "" if hasattr(rotary, "inv_freq") else f"{kind}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq").float()
        scale = float(getattr(rotary, f"{prefix}attention_scaling"))
        return self._rotaries.setdefault(prefix, Rotary(frequencies, scale))

    def _delta_rule(self, mixer: Any) -> DeltaRule:
        if mixer.activation != "silu":
            raise CannotPack(f"its convolution's activation is {mixer.activation}")
        return DeltaRule(
            projections=(mixer.in_proj_qkv, mixer.in_proj_z),
            controls=(mixer.in_proj_b, mixer.in_proj_a),
            output=mixer.out_proj,
            taps=mixer.conv1d.weight.detach().float().squeeze(1),
            rates=mixer.A_log.detach().float().exp(),
            time_bias=mixer.dt_bias.detach().float(),
            norm=Norm(mixer.norm.weight.detach().float(), mixer.norm.variance_epsilon),
            key_heads=mixer.num_k_heads,
            value_heads=mixer.num_v_heads,
            key_size=mixer.head_k_dim,
            value_size=mixer.head_v_dim,
        )

    def _mlp(self, mlp: Any, weigher: Linear | None = None) -> Mlp:
        if hasattr(mlp, "fc1"):
            return Mlp((mlp.fc1,), mlp.fc2, _activation(mlp), gated=False)
        up = _present(mlp, "gate_up_proj", "gate_proj", "up_proj")
        return Mlp(up, mlp.down_proj, _activation(mlp), weigher=weigher)

    def _experts(self, block: Any) -> Experts:
        router, mlps = _first(block, "router", "gate"), describe_experts(block.experts)
        if not mlps:
            raise CannotPack("its experts are of an unknown kind")
        chosen = _first(self._config, "top_k_experts", "num_experts_per_tok")
        experts = Experts(mlps, router, chosen, getattr(router, "norm_topk_prob", True))
        if not hasattr(router, "proj"):
            return experts
        weight = router.scale.detach().float() * router.scalar_root_size
        scales = router.per_expert_scale.detach().float()
        return replace(
            experts, router=router.proj, router_norm=Norm(weight, router.eps), scales=scales
        )

    def _token_mlp(self, layer: Any) -> Branch[Mlp] | None:
        if not hasattr(layer, "per_layer_input_gate"):
            return None
        up, down = (layer.per_layer_input_gate,), layer.per_layer_projection
        mlp = Mlp(up, down, _activation(layer), gated=False)
        return Branch(None, mlp, self._norm(layer.post_per_layer_input_norm))

    def _token_inputs(self) -> TokenInputs | None:
        body = self._body
        if not (table := _first(body, "embed_tokens_per_layer")):
            return None
        norm, scale = self._norm(body.per_layer_projection_norm), body.per_layer_input_scale
        # A factor before a norm changes only what its epsilon counts for.
        epsilon = norm.epsilon / body.per_layer_model_projection_scale**2
        return TokenInputs(
            table=table,
            table_scale=table.scalar_embed_scale * scale,
            projection=body.per_layer_model_projection,
            norm=Norm(norm.weight * scale, epsilon),
        )
