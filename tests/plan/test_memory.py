"""What a job keeps in memory is bounded, and the rest on disk gives the same."""

from contextlib import closing

import pytest

from blockq.producer.job.sorting.reorder import ReorderBuffer
from blockq.producer.job.table import journal


@pytest.mark.parametrize(
    ("count", "size", "stays"), [(100, 100, True), (9, 1 << 20, False), (1, None, False)]
)
def test_only_few_small_outputs_wait_in_memory(count, size, stays):
    with closing(ReorderBuffer()) as outputs:
        waiting = [[number] for number in range(1, count + 1)]
        for number, output in enumerate(waiting, 1):
            outputs.put(number, output, size)
        outputs.spill()
        outputs.put(0, [0], 1)
        _, *back = outputs.pop(1000)
    assert (back, back[0] is waiting[0]) == (waiting, stays)


def test_equal_rows_are_numbered_alike_in_memory_and_on_disk(monkeypatch):
    monkeypatch.setattr(journal, "_SEEN_IN_MEMORY", 1)
    with closing(journal.Journal(None)) as each:
        for _ in range(2):
            each.resume("", [], [])
            assert list(map(each.key, "ababab")) == ["a", "b", "a.1", "b.1", "a.2", "b.2"]
