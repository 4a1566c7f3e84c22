"""The checks at start-up that a faster path gives the outputs of the plain model."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blockq.worker.model.fallback import CannotPack, require_close
from blockq.worker.model.load import LoadedModel
from blockq.worker.model.runner import Runner, TokenizedText
from blockq.worker.model.source.sentence_transformers.modules import Setup
from blockq.worker.model.stock.adapters import choosing
from blockq.worker.model.stock.general import GeneralEncoder
from blockq.worker.model.stock.widened import in_float32
from blockq.worker.scheduling.chunk import Chunk

logger = logging.getLogger(__name__)

PAGES, STATES = 4, 2  # that a runner needs for the probe
_LENGTH = 20  # more than a page
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}

# Rounding is judged on real text: random tokens give activations that no use of the model would.
_TEXTS = (
    "The river had risen during the night, and by morning the only road into the village was "
    "under water. The baker, who had seen this happen twice before, carried his flour upstairs "
    "and went to wake the neighbours.",
    "Question: A shop sells pencils in boxes of 12. How many pencils are there in 5 boxes?\n"
    "Answer: Each box holds 12 pencils, so 5 boxes hold 5 * 12 = 60 pencils in all.",
)
_TEXT_LENGTH = 32
# In nats a token, for each --quantize. With `none`, the weights were quantized in their file, and
# only the activations are rounded here.
_MOST_DIVERGENCE = {"none": 0.1, "int8": 0.1, "int4": 1.0}

# Of uneven lengths, and one is longer than the window of ModernBERT's local layers.
_POOLED_TEXTS = (
    "Where do requests wait?",
    "Requests wait in a queue until a worker has room for them.",
    "A worker takes a block of requests, and runs them together.",
    "The lighthouse keeper climbed ninety steps each evening, wound the clockwork, trimmed the "
    "wick and wrote the weather into a green book. Passing ships knew nothing of him but the beam, "
    "which crossed the water every twelve seconds. When the lamp was at last made automatic, he "
    "stayed on in the cottage, kept bees, and still woke at dusk to see whether it had come on.",
)
_POOLED_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_ROUNDED_POOLED_TOLERANCE = {"int8": 0.25, "int4": 0.7}


def probe_tokens(config: Any) -> Tensor:
    """Two sequences. Low ids are avoided because they are often special."""
    size = config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(size // 8, size // 2, (2, _LENGTH), generator=generator)


def _text_tokens(tokenizer: Any) -> Tensor:
    """Two sequences of equal length."""
    sequences = [tokenizer.encode(text)[:_TEXT_LENGTH] for text in _TEXTS]
    length = min(map(len, sequences))
    return torch.tensor([tokens[:length] for tokens in sequences])


def plain_logits(module: Any, tokens: Tensor | None = None) -> Tensor:
    """For `probe_tokens`, unless others are given. The second sequence has the first adapter."""
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # transformers' default ignores the cap
    tokens = (probe_tokens(module.config) if tokens is None else tokens).to(module.device)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if module.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad(), choosing(torch.arange(len(tokens), device=module.device)):
        logits: Tensor = module(**inputs, use_cache=False).logits.float().cpu()
    return logits


def packed_logits(runner: Runner, tokens: Tensor) -> Tensor:
    """Runs both sequences together, in uneven chunks and then a decode step. Raises CannotPack."""
    sequences, length = tokens.tolist(), tokens.shape[1]
    cuts = [(0, 7, length - 1, length), (0, 12, length - 1, length)]
    tables = [(2, 0), (1, 3)]
    steps = []
    for step in range(3):
        spans = [slice(*own[step : step + 2]) for own in cuts]
        chunks = [
            Chunk(ids[span], span.start, pages, span.stop - span.start, state)
            for state, (ids, span, pages) in enumerate(zip(sequences, spans, tables, strict=True))
        ]
        chunks[1].adapter = int(runner.adapted)
        try:
            logits = runner.forward(chunks).to("cpu", copy=True)
            steps.append(logits.split([chunk.logits for chunk in chunks]))
        except Exception as error:
            raise CannotPack(f"a packed step raised {type(error).__name__}: {error}") from error
    return torch.stack([torch.cat(pieces) for pieces in zip(*steps, strict=True)])


class Reference:
    """The logits of a plain model, to which its paths are held. The checks raise CannotPack.

    `rounding` is the --quantize of a path that rounds to 8 bits or fewer, and None for any other.
    """

    def __init__(self, loaded: LoadedModel, module: Any, rounding: str | None) -> None:
        self._dtype, self._rounding = loaded.dtype, rounding
        self.tokens = _text_tokens(loaded.tokenizer) if rounding else probe_tokens(loaded.config)
        self.logits = plain_logits(module, self.tokens)

    def check(self, runner: Runner) -> None:
        self.check_logits(packed_logits(runner, self.tokens))

    def check_logits(self, actual: Tensor) -> None:
        if self._rounding:
            _check_divergence(actual, self.logits, _MOST_DIVERGENCE[self._rounding])
        else:
            _check_distance(actual, self.logits, _TOLERANCE[self._dtype])


def _check_distance(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise CannotPack("its packed logits have another shape than the plain ones")
    # A shift of a whole row changes no probability, and would hide or inflate the error.
    actual, expected = (rows - rows.mean(-1, keepdim=True) for rows in (actual, expected))
    difference = float((actual - expected).norm() / expected.norm())
    require_close("its packed logits differ from the plain ones", difference, tolerance)


def _check_divergence(actual: Tensor, expected: Tensor, most: float) -> None:
    actual, expected = actual.log_softmax(-1), expected.log_softmax(-1)
    divergence = float((expected.exp() * (expected - actual)).sum(-1).mean())
    finding = f"rounding changes its predictions on a sample text by {divergence:.4f} nats a token"
    if not divergence <= most:
        raise CannotPack(f"{finding}, and at most {most} is accepted")
    logger.info("the model is quantized: %s", finding)


def pooled_inputs(pairs: bool) -> list[list[str]]:
    """For a model that pools: each is one text, or a query and a document."""
    return [[_POOLED_TEXTS[0], text] if pairs else [text] for text in _POOLED_TEXTS]


def plain_outputs(module: Any, setup: Setup, texts: Sequence[TokenizedText]) -> Tensor:
    """Of a model that pools, in float32, for each text alone."""
    try:
        with in_float32(module):
            return GeneralEncoder(module, setup, pads=False).run(texts)
    except RuntimeError:  # it uses its weights in some other way
        return GeneralEncoder(module.float(), setup, pads=False).run(texts)


def check_outputs(
    actual: Tensor, expected: Tensor, setup: Setup, dtype: torch.dtype, quantize: str
) -> None:
    """Raises CannotPack unless these are the `plain_outputs`."""
    # A logit may happen to be near zero, and its error is then no larger for that.
    size = max(float(expected.norm()), expected.numel() ** 0.5 if setup.has_head else 0.0)
    difference = float((actual.cpu() - expected).norm()) / size
    tolerance = _ROUNDED_POOLED_TOLERANCE.get(quantize) or _POOLED_TOLERANCE[dtype]
    require_close("its outputs differ from those of plain transformers", difference, tolerance)
