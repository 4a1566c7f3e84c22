"""A job's rate, on made-up samples."""

import pytest

from blockq.producer.job.listed.rate import RowRate


@pytest.mark.parametrize(
    ("finished_by", "seconds", "expected"),
    [
        (lambda second: 64 * (second // 30), 30, 64 / 30),
        (lambda second: 100 * min(second, 100) + 2 * max(second - 100, 0), 200, 2),
        (lambda second: second // 120, 7200, 1 / 120),
        (lambda second: 0, 100, 0),
    ],
    ids=["a first bunch", "slower than before", "a row in two minutes", "nothing yet"],
)
def test_rate_is_the_recent_one(finished_by, seconds, expected):
    rate = RowRate()
    for second in range(seconds + 1):
        rate.add(second, finished_by(second))
    assert rate.per_second == pytest.approx(expected, rel=0.07)
