"""What a model's files say about pooling, in the layout that sentence-transformers saves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blockq.worker.model.source.hub import ModelFiles
from blockq.worker.model.source.sentence_transformers.inputs import (
    Inputs,
    Json,
    check_keys,
    read_inputs,
)
from blockq.worker.model.source.sentence_transformers.template import TextTemplate
from blockq.worker.model.stock import private

# In the order in which older files, which have a flag for each, join several.
MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_POOLING_KEYS = {"embedding_dimension", "word_embedding_dimension", "include_prompt"}
_POOLING_KEYS |= {"pooling_mode", *(f"pooling_mode_{flag}" for flag in MODES.values())}
_STAGE_KEYS = {
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual"),
    "LayerNorm": ("dimension",),
    "Normalize": (),
    "LogitScore": ("true_token_id", "false_token_id"),
}
_VECTOR, _SCORES = "sentence_embedding", "scores"


@dataclass(frozen=True, slots=True)
class Stage:
    """What follows the pooling."""

    kind: str  # the name of its class: Dense, LayerNorm, Normalize
    path: str
    config: Json = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Setup:
    subfolder: str = ""  # that holds the transformer
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools: bool = False  # whether the files say so; an encoder without them takes the mean
    modes: tuple[str, ...] = ("mean",)  # their outputs are joined
    pools_prompt: bool = True
    stages: tuple[Stage, ...] = ()
    dimensions: int | None = None
    activation: str | None = None  # of a reranker's score
    # The `repr` is a part of the identities that queues have stored, so it leaves out the rest.
    inputs: Inputs = field(default_factory=Inputs, repr=False)
    scores: bool = field(default=False, repr=False)  # it ends in scores, not in a vector
    # The tokens whose logits make a language model's score: the first's less the second's.
    answers: tuple[int, ...] = field(default=(), repr=False)
    # Loading sets these two, which need the tokenizer. Templates go by the number of texts.
    templates: dict[int, TextTemplate] = field(default_factory=dict, repr=False)
    end_token: int | None = field(default=None, repr=False)  # one that the tokenizer may omit

    @property
    def has_head(self) -> bool:
        """Whether the transformer gives logits itself, and not states to pool."""
        return self.scores and not self.pools


def classifies(config: Json) -> bool:
    return any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
    )


def pools(name: str) -> bool:
    """Whether this is such a model. One that cannot be read is taken to write text."""
    files = ModelFiles(name)
    if Path(name).expanduser().is_file():
        return False
    try:
        config = files.read("config.json")
        generates = config.get("is_decoder") or config.get("is_encoder_decoder")
        encodes = config.get("model_type") in private.MASKED_LMS
        if classifies(config) or (encodes and not generates and not _has_lm_head(config)):
            return True
        return files.has("modules.json") or files.find("modules.json") is not None
    except Exception:  # the hub's client and the files' parsers share no base class
        return False


def _has_lm_head(config: Json) -> bool:
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return any(name.endswith(endings) for name in config.get("architectures") or ())


def read_setup(files: ModelFiles) -> Setup:
    """Raises ValueError for whatever would change the outputs and is not supported."""
    modules = files.read("modules.json")
    if not modules:
        return Setup()
    first, *rest = (module for module in modules if _kind(module) != "Dropout")
    if _kind(first) != "Transformer":
        raise ValueError(f"its first module is {_kind(first)}, and only Transformer is supported")
    whole = files.read("config_sentence_transformers.json")
    if whole.get("model_type", "CrossEncoder") not in ("SentenceTransformer", "CrossEncoder"):
        raise ValueError(f"it is a {whole['model_type']}, which gives no single vector or score")
    inputs = read_inputs(files, first["path"])
    pooling = _pooling(files, rest.pop(0)) if rest and _kind(rest[0]) == "Pooling" else {}
    stages = [_stage(files, module) for module in rest]
    alone = not (pooling or stages) and classifies(files.read(first["path"], "config.json"))
    scores = alone or _ends_in_scores(bool(pooling), inputs.output, stages)
    answers: tuple[int, ...] = ()
    if stages and stages[0].kind == "LogitScore":
        answers = _answers(stages.pop(0))
    return Setup(
        subfolder=first["path"],
        max_length=inputs.max_length,
        lower_case=inputs.lower_case,
        prompts={name: text or "" for name, text in (whole.get("prompts") or {}).items()},
        default_prompt=whole.get("default_prompt_name"),
        pools=bool(pooling),
        modes=_modes(pooling),
        pools_prompt=pooling.get("include_prompt", True),
        stages=tuple(stages),
        dimensions=whole.get("truncate_dim"),
        activation=whole.get("activation_fn"),
        inputs=inputs,
        scores=scores,
        answers=answers,
    )


def _kind(module: Json) -> str:
    package, _, name = str(module["type"]).rpartition(".")
    return name if package.startswith("sentence_transformers") else str(module["type"])


def _pooling(files: ModelFiles, module: Json) -> Json:
    config: Json = files.read(module["path"], "config.json")
    if not config:
        raise ValueError(f"it lacks {module['path']}/config.json, which says how to pool")
    check_keys(f"{module['path']}/config.json", config, _POOLING_KEYS)
    return config


def _modes(pooling: Json) -> tuple[str, ...]:
    flagged = [mode for mode, flag in MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - MODES.keys():
        raise ValueError(f"it pools by {min(unknown)!r}, which is not supported")
    return modes


def _stage(files: ModelFiles, module: Json) -> Stage:
    if (kind := _kind(module)) not in _STAGE_KEYS:
        raise ValueError(f"its module {kind} is not supported")
    if module["type"] == "sentence_transformers.models.Normalize":
        return Stage(kind, module["path"])  # under this older name it has no files
    config = files.read(module["path"], "config.json")
    known = (*_STAGE_KEYS[kind], "module_input_name", "module_output_name")
    check_keys(f"{module['path']}/config.json", config, known)
    return Stage(kind, module["path"], config)


def _ends_in_scores(pooled: bool, feature: str, stages: Sequence[Stage]) -> bool:
    """Raises ValueError unless each module reads what the one before it wrote."""
    before = "Pooling" if pooled else "Transformer"
    if pooled:
        if feature != "token_embeddings":
            raise ValueError(f"its module Pooling is not supported on {feature}")
        feature = _VECTOR
    for stage in stages:
        logits = stage.kind == "LogitScore"
        expected = "causal_logits" if logits else _VECTOR
        read = stage.config.get("module_input_name", expected)
        if not read == feature == expected:
            raise ValueError(f"its module {stage.kind} is not supported on {read} after {before}")
        before = stage.kind
        feature = _SCORES if logits else stage.config.get("module_output_name") or read
    if feature not in (_VECTOR, _SCORES):
        raise ValueError(f"its last module {before} gives {feature}, not one vector or score")
    return feature == _SCORES


def _answers(stage: Stage) -> tuple[int, ...]:
    if (true := stage.config.get("true_token_id")) is None:
        raise ValueError(f"it lacks the true_token_id of {stage.path}/config.json")
    false = stage.config.get("false_token_id")
    return (true,) if false is None else (true, false)
