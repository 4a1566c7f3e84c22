"""Rows that differ only in their text have their other fields checked once."""

import pytest

from blockq.producer.tables.prompts.read_steps import read_steps
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.read.records import Record
from blockq.protocol import limits

TEXTS = ["first", "second", "", " ", "ü😀", "\ud83d", "x" * (limits.REQUEST_BYTES + 1), "last"]


def asked(texts, keys):
    recipe = Recipe(steps=read_steps(None, keys), listed=False, in_memory=True)
    records = [Record(1, {"prompt": text}, typed=True) for text in texts]
    rows = Rows("rows", lambda: iter(records), recipe)
    return [row.request or row.result.error for row in rows]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"system": "Be brief.", "labels": ["a", "b"]},
        {"template": "Say {prompt}", "max_tokens": 5},
        {"template": "Say {prompt}", "chat": False, "json_schema": {"type": "object"}},
        {"embed": "{prompt}"},
        {"classify": "{prompt}"},
    ],
)
def test_row_asks_the_same_after_others_as_alone(keys):
    together = asked(TEXTS, keys)
    assert together == [asked([text], keys)[0] for text in TEXTS]
    assert "second" in str(together[1]) and "first" not in str(together[1])
    assert "surrogate" in together[5] and "limit" in together[6]
