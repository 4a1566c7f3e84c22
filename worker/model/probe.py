"""The checks at start-up that a faster path gives the logits of the plain model."""

import logging
from typing import Any

import torch
from torch import Tensor

from blockq.worker.model.runner import Runner
from blockq.worker.model.stock.adapters import choosing
from blockq.worker.model.stock.packing import CannotPack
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


def probe_tokens(config: Any) -> Tensor:
    """Two sequences. Low ids are avoided because they are often special."""
    size = config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(size // 8, size // 2, (2, _LENGTH), generator=generator)


def text_tokens(tokenizer: Any) -> Tensor:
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


def check(runner: Runner, config: Any, expected: Tensor, dtype: torch.dtype) -> None:
    """Raises CannotPack unless the runner gives these logits for `probe_tokens`."""
    actual = packed_logits(runner, probe_tokens(config))
    if actual.shape != expected.shape:
        raise CannotPack("its packed logits have another shape than the plain ones")
    # A shift of a whole row changes no probability, and would hide or inflate the error.
    actual, expected = (rows - rows.mean(-1, keepdim=True) for rows in (actual, expected))
    difference = float((actual - expected).norm() / expected.norm())
    if not difference <= _TOLERANCE[dtype]:
        raise CannotPack(f"its packed logits differ from the plain ones by {difference:.1%}")


def check_rounding(actual: Tensor, expected: Tensor, quantize: str) -> None:
    """Compares logits for `text_tokens` by their KL divergence. Raises CannotPack."""
    actual, expected = actual.log_softmax(-1), expected.log_softmax(-1)
    divergence = float((expected.exp() * (expected - actual)).sum(-1).mean())
    finding = f"rounding changes its predictions on a sample text by {divergence:.4f} nats a token"
    if not divergence <= _MOST_DIVERGENCE[quantize]:
        raise CannotPack(f"{finding}, and at most {_MOST_DIVERGENCE[quantize]} is accepted")
    logger.info("the model is quantized: %s", finding)
