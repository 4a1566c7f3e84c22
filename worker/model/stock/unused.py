"""Tells which tensors of a checkpoint may be left out. Any other refuses its model.

The check at start-up cannot see such a fault, since it compares with the same incomplete model.
"""

import re
from typing import Any

_OTHER_SENSES = re.compile(
    r"vision|visual|audio|multi_modal|mm_projector|image_newline|(^|\.)(connector|vqmodel)\."
)
# They leave the next token as it is. Each is one or more whole parts of a name.
_HARMLESS = (
    # Heads that draft further tokens, and heads that only training reads.
    r"mtp(_\w+)?|nextn\w*|medusa_heads?|v_head|multiple_choice_head|seq_relationship|pooler",
    # Constants that older releases saved, and that the model computes itself.
    r"(original_)?inv_freq|(cos|sin)_cached|position_ids|token_type_ids|_float_tensor|version",
    r"masked_bias|causal_mask|attn\.attention\.bias|_extra_state",
    # For rounding activations and the KV. We round the former by their own sizes, the latter not.
    r"(input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.[kv]_bias",
)
_HARMLESS_PART = re.compile(rf"(^|\.)({'|'.join(_HARMLESS)})(\.|$)")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


def is_of_other_senses(name: str) -> bool:
    """Whether a tensor or a module serves images or sound, so that text never reaches it."""
    return bool(_OTHER_SENSES.search(name))


def is_harmless(name: str, config: Any) -> bool:
    """Whether a text's next token is the same without this tensor."""
    text, layer = config.get_text_config(), _LAYER.search(name)
    drafts = layer and any(getattr(text, key, 0) for key in _DRAFT_LAYERS)
    if layer and drafts and int(layer[1]) >= text.num_hidden_layers:
        return True
    return is_of_other_senses(name) or bool(_HARMLESS_PART.search(name))
