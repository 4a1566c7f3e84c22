"""Labels of which one begins another are scored to their ends."""

import pytest

from blockq.protocol.request import Request
from blockq.worker.engine.labels import scores_to_the_end
from tests.engine.driving import run


@pytest.mark.parametrize(
    ("labels", "overlap"),
    [(["1", "2", "10"], True), (["b", "a b", "a"], True), (["ab", "ac"], False)],
)
def test_scores_include_the_end_only_where_one_label_begins_another(engine, labels, overlap):
    row = {"prompt": "Rate: ", "labels": labels}
    plain, whole = run(engine, row, row | {"whole_labels": True})
    assert (plain.end.scores == pytest.approx(whole.end.scores, abs=1e-3)) == overlap


def test_label_may_begin_another_as_text_or_as_tokens():
    assert scores_to_the_end(Request(labels=["New", "Newark"]), [[1], [2]])
    assert scores_to_the_end(Request(labels=["Yes", "yes sir"]), [[1], [1, 2]])
    assert not scores_to_the_end(Request(labels=["yes sir", "yes madam"]), [[1, 2], [1, 3]])
