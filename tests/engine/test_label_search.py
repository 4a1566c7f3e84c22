"""Without `scores`, the same label is found with fewer tokens."""

import random
from types import SimpleNamespace

import pytest
import torch

from blockq.protocol.request import Request
from blockq.worker.engine.local.label_search import Forking, LabelSearch
from blockq.worker.engine.local.labels import END, LabelTokens
from blockq.worker.scheduling.memory.namespace import SHARED
from tests.engine.driving import build, build_tight, one, run
from tests.engine.test_equality import STORY, load
from tests.support.families import recurrent_model
from tests.support.tiny_models import tiny_model

TASK = SimpleNamespace(request=Request(), namespace=SHARED, prompt=SimpleNamespace(named=0))


def searched(paths, logprob, forking=Forking.ANYWHERE, spare=0, scores_all=False):
    """With `logprob(path)` as the model. Also gives the nodes whose logits each step computed."""
    labels = [LabelTokens(str(place), list(path)) for place, path in enumerate(paths)]
    search, steps = LabelSearch(labels, forking, scores_all=scores_all), []
    search.begin(TASK, [9])
    while running := list(search.branches):
        steps.append([])
        for branch in running:
            for end in range(branch.wanted + 1, len(branch.tokens) + 1):
                steps[-1].append(node := tuple(branch.tokens[1:end]))
                if not branch.done:
                    branch.accept([logprob((*node, token)) for token, _ in branch.next_tokens(0)])
        for branch in running:
            tokens = branch.tokens.copy()
            for fork, shared in search.go_on(branch, spare):
                assert fork.tokens[:shared] == tokens[:shared]
                assert forking is Forking.ANYWHERE or shared == len(tokens)
    return search, steps


@pytest.mark.parametrize("forking", Forking)
def test_search_finds_the_first_of_the_best_labels_even_among_ties(forking):
    draw = random.Random(0)
    for _ in range(200):
        count = draw.randint(1, 12)
        paths = [(*draw.choices(range(3), k=draw.randint(1, 5)), END) for _ in range(count)]
        starts = [path[:end] for path in paths for end in range(1, len(path) + 1)]
        table = {start: draw.choice([0, 0, -0.1, -0.2, -0.3]) for start in starts}
        scores = [sum(table[path[: at + 1]] for at in range(len(path))) for path in paths]
        best, _ = searched(paths, table.get, forking, spare=draw.choice([0, 3]))
        every, steps = searched(paths, table.get, forking, scores_all=True)
        assert best.best.text == every.best.text == str(scores.index(max(scores)))
        assert (best.scores, list(every.scores.values())) == (None, scores)
        nodes = [node for step in steps for node in step]
        assert forking is Forking.AFTER_THE_HEAD or len(nodes) == len(set(nodes))


def test_search_computes_no_node_that_is_worse_than_the_best_label():
    table = {(1,): -1, (1, 1): -3, (2,): -2, (2, 1): -0.5, (2, 1, 1): -0.5, (3,): -3.5}
    _, steps = searched([(1, 1, 1), (2, 1, 1), (3, 1, 1)], table.__getitem__)
    assert steps == [[()], [(1,)], [(2,)], [(2, 1)]]


def test_labels_that_are_all_alike_take_few_steps():
    _, many = searched([(token, 0) for token in range(1000)], lambda _: -1)
    _, long = searched([(0,) * 1000, (1,) * 1000], lambda _: -1)
    assert len(many) < 40
    assert len(long) < 40


def rows(count):
    draw = random.Random(1)
    words = ["a", "ab", "abc", "abd", "ba", "bab ab", "cc", "ccc cc", "dab"]
    for at in range(count):
        labels = draw.sample(words, 5) if at % 2 else ["abca", "abda", "bacd", "cabd", "dddd"]
        yield {"prompt": STORY[: 28 + at], "labels": labels}


ENGINES = {
    "plain": lambda models: build(tiny_model("llama", models)),
    "tight": lambda models: build_tight(tiny_model("llama", models), 9, prefix_reuse=False),
    "ahead": lambda models: build(tiny_model("llama", models), "like-cuda", step_tokens=64),
    "padded": lambda models: build(tiny_model("llama", models), batching="dynamic"),
    "window": lambda models: build(tiny_model("mistral", models / "windows")),
    "recurrent": lambda models: build(recurrent_model("qwen3_5_moe_text", models), max_sequences=4),
}


@pytest.mark.parametrize("kind", ENGINES)
def test_label_is_the_same_without_scores(kind, models):
    engine = ENGINES[kind](models)
    scored = run(engine, *rows(20))
    alone = one(engine, **next(rows(1)), scores=False, stream=True)
    unscored = run(engine, *(row | {"scores": False} for row in rows(20)))
    assert [each.end.choices for each in unscored] == [each.end.choices for each in scored]
    assert [each.end.scores for each in unscored] == [None] * 20
    assert alone.streamed() == alone.text == scored[0].text
    assert engine.load().kv_used == 0


def test_scores_equal_transformers_and_shared_starts_are_computed_once(llama):
    engine, labels = build(llama), ["abcx", "abcyy", "abz", "q"]
    scores = one(engine, prompt="Say:", labels=labels).end.scores
    module, tokenizer = load(llama)
    prompt = tokenizer.encode("Say:")
    assert engine.load().computed_tokens == len(prompt) + len(["a", "ab", "abc", "abcy"])
    for label in labels:
        tokens = tokenizer.encode(label, add_special_tokens=False)
        with torch.no_grad():
            logits = module(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(tokens)), tokens].sum().item()
        assert scores[label] == pytest.approx(expected, abs=1e-3)


def test_remembered_labels_share_their_endings(llama):
    texts = [f"{number}{end}" for number in range(9) for end in ("", ".5")]
    labels = build(llama)._preparer._labels.encode(Request(labels=texts), 1)
    assert len({id(label.endings) for label in labels}) == 1
    (point,) = set(labels[1].own_endings()) - set(labels[0].own_endings())
    assert point == labels[1].path[1]


def test_label_that_is_beaten_at_its_first_token_is_not_computed(llama):
    engine = build(llama)
    ranked = one(engine, prompt="Say:", labels=list("abc")).end.scores
    best, *others = sorted(ranked, key=ranked.get, reverse=True)
    before = engine.load().computed_tokens
    labels = [*(letter * 20 for letter in others), best]
    assert one(engine, prompt="Say:", labels=labels, scores=False).text == best
    assert engine.load().computed_tokens - before == 1  # the prompt's last token
