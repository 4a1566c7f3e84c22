"""A row's next step finds the KV of its text, on far more documents than the caches hold."""

import random

import pytest
from transformers import AutoTokenizer

from benchmarks.plan import counting_model
from benchmarks.steps import tokens_of_job


@pytest.mark.parametrize(("workers", "most"), [(1, 1.1), (2, 1.15)])
def test_each_document_is_computed_once(client, link, roles, workers, most):
    letters = random.Random(1).randbytes
    documents = [letters(100 + at % 50).hex() for at in range(120)]
    with counting_model(kv_tokens=4096) as settings:
        roles.aggregator()
        for _ in range(workers):
            roles.worker(**settings, device="cpu")
        tokenizer = AutoTokenizer.from_pretrained(settings["model"])
        computed, distinct = tokens_of_job(client, link, tokenizer, documents)
    assert distinct > 3 * workers * 4096 and distinct <= computed <= most * distinct
