"""What a lower precision costs: perplexity, and agreement with float32 on the likeliest token.

    python -m benchmarks.engine.quantization TEXT_OR_JSONL [--model M] [--tokens N] [--also GGUF]

A text file is cut into windows. A JSONL file gives one text a row, from `prompt`, `text` or
`messages`. Set BLOCKQ_CPU_LEVEL to measure the kernels of a lesser CPU.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from blockq.bench.report import table
from blockq.protocol.errors import SetupError
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_runner
from blockq.worker.scheduling.chunk import Chunk

WINDOW = 512
VARIANTS = {
    "float32": {"dtype": "float32"},
    "default": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}


def read_texts(path: Path) -> Iterator[str]:
    content = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".jsonl":
        yield content
        return
    for row in (json.loads(line) for line in content.split("\n") if line.strip()):
        turns = (message["content"] for message in row.get("messages", ()))
        yield row.get("prompt") or row.get("text") or "\n".join(turns)


def cut_windows(texts: Iterator[str], tokenizer, limit: int) -> Iterator[list[int]]:
    for text in texts:
        tokens = tokenizer.encode(text, verbose=False)
        for start in range(0, len(tokens) - 1, WINDOW):
            yield (window := tokens[start : start + WINDOW])
            if (limit := limit - len(window)) <= 0:
                return


def evaluate(settings: EngineSettings, path: Path, limit: int):
    """The path taken, each token's loss, and the likeliest token in its place."""
    loaded = load_model(settings)
    if not (runner := build_runner(loaded, settings)):
        raise SetupError(f"{settings.model} does not run packed")
    pages = list(range(WINDOW // runner.page_size))
    losses, likeliest = [], []
    for tokens in cut_windows(read_texts(path), loaded.tokenizer, limit):
        logits = runner.forward([Chunk(tokens[:-1], 0, pages, len(tokens) - 1)])
        targets = torch.tensor(tokens[1:])
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
        likeliest.append(logits.argmax(1))
    if not losses:
        raise SetupError(f"{path} holds no text")
    return runner.path, torch.cat(losses), torch.cat(likeliest)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=16384, help="stop after about this many")
    parser.add_argument("--also", action="append", default=[], help="a quantized copy of the model")
    arguments = parser.parse_args()
    reference, rows = None, []
    for name, changes in (VARIANTS | {own: {"model": own} for own in arguments.also}).items():
        settings = EngineSettings(**{"model": arguments.model, "device": "cpu"} | changes)
        try:
            path, losses, likeliest = evaluate(settings, arguments.file, arguments.tokens)
        except (SetupError, OSError, ValueError) as error:
            parser.error(str(error))
        reference = likeliest if reference is None else reference
        agreement = (likeliest == reference).float().mean()
        perplexity = math.exp(losses.mean())
        rows.append([name, path, len(losses), f"{perplexity:.3f}", f"{agreement:.1%}"])
    print(table(["precision", "path", "tokens", "perplexity", "top-1 agreement"], rows))


if __name__ == "__main__":
    main()
