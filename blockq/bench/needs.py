"""What the model has to compute after a prompt, to give the answer that it gave.

A *need* has a number for the prompt's last token, and for each later one that must pass through the
model. It is the share of the vocabulary whose logits are wanted there, and 0 where none are.
"""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from blockq.bench.subject import Subject
from blockq.bench.timing import Run
from blockq.bench.workloads import BenchRequest
from blockq.protocol.request import Request
from blockq.worker.engine.schemas.grammar import Grammar, GrammarCompiler


def needs_of(run: Run, subject: Subject) -> list[list[float]]:
    tokenizer = subject.tokenizer
    size = len(tokenizer)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def need(row: BenchRequest, text: str, tokens: int) -> list[float]:
        if labels := row.extra.get("labels"):
            return label_need([encode(label) for label in labels], encode(text), size)
        if "json_schema" in row.extra:
            grammar = compiler.compile(Request(json_schema=row.extra["json_schema"]))
            return schema_need(grammar, compiler.tokenize(text), size)
        return [1.0] * tokens

    with closing(GrammarCompiler(tokenizer, size, frozenset(subject.end_tokens))) as compiler:
        return [
            need(row, result.text, result.completion_tokens)
            for row, result in zip(run.rows, run.results, strict=True)
        ]


def label_need(labels: Sequence[list[int]], best: list[int], size: int) -> list[float]:
    """No label is known to be the best until its own score is whole.

    Where the labels part, their next tokens' logits will do, since all have the same normaliser.
    A rival that starts well needs tokens too, but only a search can tell which.
    """
    shared = next((at for at, ids in enumerate(zip(*labels, strict=False)) if len(set(ids)) > 1), 0)
    branches = len({label[shared] for label in labels})
    return [0.0] * shared + [branches / size] + [1.0] * (len(best) - shared - 1)


def schema_need(start: Grammar, answer: list[int], size: int) -> list[float]:
    """A forced token needs no logits, and those that end the answer need nothing at all."""
    grammar, shares = start.copy(), []
    for token in answer:
        allowed = int(np.bitwise_count(grammar.allowed()).sum())
        shares.append(allowed / size if allowed > 1 else 0.0)
        if not grammar.try_accept([token]):
            break
    while shares and not shares[-1]:
        shares.pop()
    return shares
