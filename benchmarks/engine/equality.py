"""Checks that float32 greedy output equals `transformers.generate`, run one request at a time.

    python -m benchmarks.engine.equality FILE.jsonl... [--model M] [--rows N] [--answers CACHE.json]

Where a row differs, it prints how far apart transformers' own logits of the two tokens are. The
exit status is 1 unless every difference is a near-tie.
"""

import argparse
import hashlib
import itertools
import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.common.driving import drain, prepare
from benchmarks.common.figures import save_json
from blockq.protocol.request import Request, parse_request
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.settings.queue import AggregatorSettings
from blockq.worker.engine.contract import Engine
from blockq.worker.engine.factory import build_engine

MODES = ["continuous", "dynamic", "static"]
NEAR_TIE = 1e-3  # in logits; another order of float32 sums moves them by about 1e-5
FIELDS = ("prompt", "messages", "prompt_token_ids", "max_tokens", "ignore_eos")


class Reference:
    """Plain transformers, with its answers kept in a file."""

    def __init__(self, model: str, path: Path | None) -> None:
        self._model, self._path = model, path
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._seq2seq = AutoConfig.from_pretrained(model).is_encoder_decoder
        self._answers = json.loads(path.read_text()) if path and path.exists() else {}

    @cached_property
    def _module(self) -> Any:
        loader = AutoModelForSeq2SeqLM if self._seq2seq else AutoModelForCausalLM
        return loader.from_pretrained(self._model, dtype=torch.float32)

    def answer(self, request: Request) -> tuple[list[int], str]:
        key = hashlib.sha256(json.dumps([self._model, request.fields()]).encode()).hexdigest()
        if key not in self._answers:
            self._answers[key] = self._generate(request, request.max_tokens)[0]
            if self._path:
                save_json(self._path, self._answers)
        tokens = self._answers[key]
        # A plain prompt's text goes on from the prompt, which matters for a leading space.
        before = [] if request.messages or self._seq2seq else self._prompt(request)
        text = self._decode(before + tokens)[len(self._decode(before)) :]
        return tokens, text

    def gap(self, request: Request, position: int, token: int) -> float:
        """How far `token` is behind transformers' choice at that position of its output."""
        scores = self._generate(request, position + 1)[1]
        return float(scores.max() - scores[token])

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _prompt(self, request: Request) -> list[int]:
        if request.messages:
            options = {"add_generation_prompt": True, "return_dict": True}
            return list(
                self._tokenizer.apply_chat_template(request.messages, **options)["input_ids"]
            )
        return request.prompt_token_ids or self._tokenizer.encode(request.prompt)

    def _generate(self, request: Request, count: int) -> tuple[list[int], torch.Tensor]:
        ids = torch.tensor([self._prompt(request)])
        output = self._module.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            output_scores=True,
            return_dict_in_generate=True,
            **({"eos_token_id": None} if request.ignore_eos else {}),
        )
        return output.sequences[0, -len(output.scores) :].tolist(), output.scores[-1][0]


def read(path: Path, limit: int | None) -> list[Request]:
    with path.open(encoding="utf-8-sig") as lines:
        rows = list(itertools.islice((json.loads(line) for line in lines if line.strip()), limit))
    greedy = {"temperature": 0, "logprobs": 0}  # logprobs carry the token ids
    return [parse_request({name: row.get(name) for name in FIELDS} | greedy) for row in rows]


def generate(engine: Engine[Any], requests: list[Request]) -> list[tuple[list[int], str]]:
    size = AggregatorSettings().block_size
    order = sorted(range(len(requests)), key=lambda row: len(str(requests[row].fields())))
    tasks = prepare(engine, (requests[row] for row in order))
    finished = drain(engine, *(tasks[at : at + size] for at in range(0, len(tasks), size)))
    choices = [event.choices[0] for _, event in sorted(zip(order, finished, strict=True))]
    return [([each["token_id"] for each in own["logprobs"]], own["text"]) for own in choices]


def compare(engine: Engine[Any], reference: Reference, requests: list[Request], title: str) -> int:
    """Prints the outcome, and returns the number of real differences."""
    ties = wrong = 0
    for row, (tokens, text) in enumerate(generate(engine, requests)):
        expected, expected_text = reference.answer(requests[row])
        if (tokens, text) == (expected, expected_text):
            continue
        pairs = enumerate(zip(tokens, expected, strict=False))
        position = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
        if position is None:
            wrong += 1
            print(f"  row {row + 1}: {text!r} instead of {expected_text!r}")
            continue
        gap = reference.gap(requests[row], position, tokens[position])
        ties, wrong = ties + (gap <= NEAR_TIE), wrong + (not gap <= NEAR_TIE)
        print(f"  row {row + 1}: token {position + 1} differs; the two logits are {gap:.1e} apart")
    equal = len(requests) - ties - wrong
    print(f"{title}: {equal} equal, {ties} near-ties, {wrong} different", flush=True)
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path, help="JSONL, one request a line")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, help="only the first rows of each file")
    parser.add_argument("--batching", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--answers", type=Path, help="keeps transformers' answers between runs")
    arguments = parser.parse_args()
    reference, wrong = Reference(arguments.model, arguments.answers), 0
    for mode in arguments.batching:
        engine = build_engine(
            EngineSettings(
                model=arguments.model, batching=mode, dtype="float32", threads=arguments.threads
            )
        )
        for path in arguments.files:
            title = f"{path.name}, {mode} ({engine.info.path})"
            wrong += compare(engine, reference, read(path, arguments.rows), title)
        engine.close()
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
