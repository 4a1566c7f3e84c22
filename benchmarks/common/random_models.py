"""Models of random weights in the shapes of real ones, for timing."""

import itertools
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from blockq.worker.model.families import DECODERS

_COMMON = {"max_position_embeddings": 4096, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}


def hybrid(depth):
    """Qwen3.5-0.8B."""
    layers = 4 * max(round(6 * depth), 1)
    return AutoConfig.for_model(
        "qwen3_5_text",
        **_frame(layers, 24, 248_320, hidden=1024, inner=3584, heads=(8, 2, 256)),
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
    )


def mixture(depth):
    """A Qwen3-MoE in the sizes of Granite 3.1 1B-A400M."""
    layers = max(round(24 * depth), 1)
    return AutoConfig.for_model(
        "qwen3_moe",
        **_frame(layers, 24, 49_152, hidden=1024, inner=512, heads=(16, 8, 64)),
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        norm_topk_prob=True,
    )


def gemma(depth):
    """Gemma 4 E2B, but with KV in every layer: shared KV would spare a prompt most layers."""
    layers = 5 * max(round(7 * depth), 1)
    frame = _frame(layers, 35, 262_144, hidden=1536, inner=6144, heads=(8, 1, 256))
    return AutoConfig.for_model(
        "gemma4_text",
        **frame,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * (layers // 5),
        global_head_dim=512,
        sliding_window=512,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=frame["vocab_size"],
        final_logit_softcapping=30.0,
    )


SHAPES = {shape.__name__: shape for shape in (hybrid, mixture, gemma)}


def _frame(layers, all_layers, vocabulary, hidden, inner, heads):
    """With fewer layers the vocabulary shrinks too, so the logits keep their share of the work."""
    return _COMMON | {
        "num_hidden_layers": layers,
        "vocab_size": vocabulary * layers // all_layers // 64 * 64,
        "hidden_size": hidden,
        "intermediate_size": inner,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
    }


def _empty(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def layer_weights(config):
    """How many weights a token is multiplied by before the logits."""
    total = 0
    for name, weight in _empty(config).base_model.named_parameters():
        if ".experts." in name:
            total += weight[0].numel() * config.num_experts_per_tok
        elif weight.dim() == 2 and "embed_tokens" not in name:
            total += weight.numel()
    return total


def dense_twin(config):
    """A Llama of the same width, depth and vocabulary that multiplies as many weights.

    Its heads are in Llama 3's proportions: 128 wide, with one of KV for four.
    """
    hidden, layers = config.hidden_size, config.num_hidden_layers
    rest = layer_weights(config) / layers - 2.5 * hidden**2
    inner, heads = 64 * round(rest / (3 * hidden) / 64), (hidden // 128, hidden // 512, 128)
    frame = _frame(layers, layers, config.vocab_size, hidden, inner, heads)
    return AutoConfig.for_model("llama", **frame)


def save(config, folder):
    """Writes the model, unless it is there, and returns its path."""
    if not (folder / "tokenizer.json").exists():
        model = _empty(config).to_empty(device="cpu")
        model.tie_weights()
        torch.manual_seed(0)
        noise = torch.randn(2**22 + 1, dtype=torch.bfloat16) * 0.02
        for name, tensor in model.state_dict().items():
            _fill(name, tensor, noise, config)
        model.save_pretrained(folder)
        made_up_tokenizer(config.vocab_size).save_pretrained(folder)
    return str(folder)


def _fill(name, tensor, noise, config):
    if tensor.dim() > 1:
        for piece in tensor.view(-1).split(len(noise) // 2):
            piece.copy_(noise[int(torch.randint(len(noise) // 2, ())) :][: len(piece)])
        if "embed_tokens" in name and not config.tie_word_embeddings:
            tensor *= 200  # or all tokens would soon look alike, and choose the same few experts
    elif name.endswith(("A_log", "dt_bias")):
        tensor.uniform_(-3, 0)
    else:
        tensor.fill_(1 if "linear_attn" in name else 1 - DECODERS[config.model_type].norm_offset)


def made_up_tokenizer(size):
    """An end token, all bytes, and then short words. Schemas can be compiled for it."""
    words = (itertools.product(string.ascii_lowercase, repeat=count) for count in (2, 3, 4))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = itertools.chain(["<end>"], alphabet, map("".join, itertools.chain(*words)))
    tokenizer = Tokenizer(models.BPE(dict(zip(names, range(size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
