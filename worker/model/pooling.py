"""Loads an embedder, a reranker or a classifier, with all that its files say about it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification

from blockq.protocol.codec import digest
from blockq.protocol.fields import Kind
from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.hub import ModelFiles, loading, open_model
from blockq.worker.model.source.sentence_transformers.modules import Setup, classifies, read_setup
from blockq.worker.model.source.sentence_transformers.stages import Head, activation, load_stage
from blockq.worker.model.source.sentence_transformers.template import TextTemplate
from blockq.worker.model.stock.pretrained import load_stored, read_config, read_tokenizer

_UNSTATED_LENGTH = 512
_NO_LIMIT = 1_000_000  # tokenizers that have none state a larger one
# Tensors that come after the states of the tokens, and so do not change them.
_PRETRAINING_HEADS = (
    r"cls|lm_head|lm_predictions|mask_predictions|predictions|sop_classifier|vocab_\w+|head|"
    r"decoder\.(weight|bias|block|embed_tokens|final_layer_norm)|"
    r"(generator|discriminator)_\w+|pred_layer|lm_loss|final_logits_bias"
)
_TASK_HEADS = r"(pre_)?classifier|classification_head|score|qa_outputs"


@dataclass
class PoolingModel:
    module: Any  # the transformers model as its files have it: mapped, so not yet in memory
    tokenizer: Any
    setup: Setup
    stages: list[Head]
    labels: list[str]  # empty for an embedder
    longest: int  # tokens
    vocabulary: int
    identity: str

    def finish(self, rows: Tensor) -> Tensor:
        """From the pooled states or the logits to the vectors or the scores."""
        for stage in self.stages:
            rows = stage(rows)
        return rows

    @property
    def kinds(self) -> tuple[Kind, ...]:
        if not self.labels:
            return ("embed",)
        setup = self.setup
        only_pairs = setup.answers or (setup.inputs.message_format and 1 not in setup.templates)
        return ("rerank",) if only_pairs else ("rerank", "classify")


def load_pooling_model(name: str, device: torch.device) -> PoolingModel:
    """`device` is that of the stages. Raises SetupError."""
    transformers.logging.disable_progress_bar()
    with loading(f"the model {name!r}"):
        files = ModelFiles(name)
        setup = read_setup(files)
        _refuse_adapter(files, setup)
        model = open_model(name, partial(_open, files, setup, device), setup.subfolder)
        _refuse_adapter(files, setup)  # a download may only now have shown it
        return model


def _refuse_adapter(files: ModelFiles, setup: Setup) -> None:
    if files.has(setup.subfolder, "adapter_config.json"):
        raise ValueError("its adapter_config.json is not supported; merge the adapter into it")


def _open(
    files: ModelFiles, setup: Setup, device: torch.device, place: str, subfolder: str
) -> PoolingModel:
    config, tokenizer = read_config(place, subfolder), read_tokenizer(place, subfolder)
    if len(tokenizer) <= len(tokenizer.all_special_ids) or not tokenizer.is_fast:
        raise ValueError("it has no tokenizer files that the `tokenizers` library can read")
    tokenizer.truncation_side = setup.inputs.tokenizer.get(
        "truncation_side", tokenizer.truncation_side
    )
    if not setup.pools and classifies(config.to_dict()):
        setup = replace(setup, scores=True)
    setup = _with_frames(files, setup, tokenizer, config.model_type)
    module = _load_module(config, setup, place, subfolder)
    stages = [load_stage(files, stage, device) for stage in setup.stages]
    labels = _labels(config, setup)
    weights = f"{config.model_type}-{checkpoint.fingerprint(module)}"
    return PoolingModel(
        module=module,
        tokenizer=tokenizer,
        setup=setup,
        stages=[*stages, *_scoring(config, setup, len(labels))],
        labels=labels,
        longest=_longest(module, tokenizer, setup),
        vocabulary=module.get_input_embeddings().weight.shape[0],
        identity=f"{weights}-{digest(repr(setup).encode())[:8]}",
    )


def _load_module(config: Any, setup: Setup, place: str, subfolder: str) -> Any:
    has_head = setup.has_head
    kind: Any = AutoModelForSequenceClassification if has_head else AutoModel
    if setup.answers:
        sees = setup.inputs.task == "any-to-any"
        kind = transformers.AutoModelForMultimodalLM if sees else transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and not has_head:
        kind = transformers.AutoModelForTextEncoding  # of T5, only the encoder
    heads = _PRETRAINING_HEADS if has_head else f"{_PRETRAINING_HEADS}|{_TASK_HEADS}"
    spare, optional = rf"^(model\.)?({heads})(\.|$)", "" if has_head else "pooler"
    module = load_stored(kind, place, config, subfolder, spare=spare, optional=optional)
    if not has_head and getattr(module, "pooler", None) is not None:
        module.pooler = None  # often missing from the files, and then random
    if setup.answers:
        _keep_logits(module, setup.answers)
    return module


def _keep_logits(module: Any, tokens: tuple[int, ...]) -> None:
    """Makes the model compute only these logits. What it does to them afterwards stays."""
    whole = module.get_output_embeddings()
    if not all(0 <= token < len(whole.weight) for token in tokens):
        raise ValueError("its module LogitScore names a token outside the vocabulary")
    few = torch.nn.Linear(whole.in_features, len(tokens), whole.bias is not None, device="meta")
    rows = {name: values[list(tokens)] for name, values in whole.state_dict().items()}
    few.load_state_dict(rows, assign=True)
    module.set_output_embeddings(few.requires_grad_(False))


def _with_frames(files: ModelFiles, setup: Setup, tokenizer: Any, model_type: str) -> Setup:
    """With what surrounds a text: the chat template, or else an end token that would be lost."""
    inputs, own = setup.inputs, 2 if setup.scores else 1
    # Without modules.json, sentence-transformers takes the template of any tokenizer that has one.
    if inputs.message_format or (inputs.task is None and tokenizer.chat_template):
        template = TextTemplate(files, setup.subfolder, inputs, tokenizer, model_type)
        prompts = [setup.prompts.get(setup.default_prompt or "", "")]
        prompts += [] if setup.scores else setup.prompts.values()
        if fault := template.fault(own, prompts):
            if inputs.message_format:
                raise ValueError(fault)
            return setup
        also_alone = inputs.message_format and not template.fault(1, prompts)
        return replace(setup, templates=dict.fromkeys([own, 1] if also_alone else [own], template))
    # Transformers 5 ignores this key beside a tokenizer.json. But e5-mistral and its kin were
    # trained with transformers 4, and to pool that very token.
    ends = inputs.tokenizer.get("add_eos_token")
    if ends is None and "lasttoken" in setup.modes:
        ends = files.read(setup.subfolder, "tokenizer_config.json").get("add_eos_token")
    return replace(setup, end_token=tokenizer.eos_token_id) if ends else setup


def _labels(config: Any, setup: Setup) -> list[str]:
    if not setup.scores:
        return []
    count = setup.stages[-1].config["out_features"] if setup.pools else config.num_labels
    if setup.answers:
        count = 1
    names = config.id2label if count == config.num_labels else {}
    return [str(names.get(at, f"LABEL_{at}")) for at in range(count)]


def _scoring(config: Any, setup: Setup, labels: int) -> list[Head]:
    """One label gives a score, and several give log-probabilities."""
    if labels > 1:
        independent = config.problem_type == "multi_label_classification"
        return [torch.nn.LogSigmoid() if independent else torch.nn.LogSoftmax(1)]
    if not labels:
        return []
    activate = activation(
        setup.activation
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    return [torch.diff, torch.neg, activate] if len(setup.answers) == 2 else [activate]


def _longest(module: Any, tokenizer: Any, setup: Setup) -> int:
    limits = [setup.max_length or tokenizer.model_max_length]
    if (positions := getattr(module.config.get_text_config(), "max_position_embeddings", -1)) > 0:
        table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
        reserved = getattr(table, "padding_idx", None)  # RoBERTa counts on from its padding
        limits.append(positions - (0 if reserved is None else reserved + 1))
    return int(min(limits)) if min(limits) < _NO_LIMIT else _UNSTATED_LENGTH
