import json
from itertools import pairwise
from statistics import fmean

import pytest

from blockq.bench.timing import Run, Timing, percentile
from blockq.bench.workloads import SHAPES, BenchRequest, Seeded, load_rows, unshared
from blockq.protocol.errors import SetupError


class Letters:
    """A tokenizer whose tokens are code points, with a start token and no chat template."""

    all_special_ids = (0,)
    added_tokens_decoder = (1,)
    chat_template = None

    def __len__(self):
        return 200

    def encode(self, text):
        return [0, *map(ord, text)]


def test_file_gives_tokens_and_output_limits(tmp_path):
    rows = [
        {"prompt": "ab", "max_tokens": 3, "note": "another column"},
        {"prompt_token_ids": [7], "ignore_eos": True},
        {"prompt": "beyond the count"},
    ]
    path = tmp_path / "rows.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    assert load_rows(str(path), Letters(), 2) == [
        BenchRequest([0, 97, 98], 3, False),
        BenchRequest([7], 256, True),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "--header"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        ('{"prompt": "a", "prefix": "b"}', "'prefix'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "chat template"),
    ],
)
def test_row_that_cannot_be_timed_is_named_by_its_line(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_text(f'{{"prompt": "fine"}}\n{line}\n')
    with pytest.raises(SetupError, match=f"line 2: .*{cause}"):
        load_rows(str(path), Letters())


def test_fields_that_change_the_work_are_timed_and_sampling_columns_are_not(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('prompt,labels,n,temperature\na,"x,y",,1\nb,,2,1\n')
    rows = load_rows(str(path), Letters())
    assert [row.extra for row in rows] == [{"labels": ["x", "y"]}, {"n": 2}]
    assert (rows[1].fields()["n"], rows[1].fields()["temperature"]) == (2, 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_made_up_workload_follows_its_seed_and_has_no_special_tokens(shape):
    rows = load_rows(shape, Letters(), 10)
    assert len(rows) == 10
    assert rows == load_rows(shape, Letters(), 10) != load_rows(shape, Letters(), 10, seed=1)
    assert min(token for row in rows for token in row.tokens) >= 2


def test_poisson_arrivals_come_at_the_rate():
    rows = Seeded(Letters(), 0).poisson([BenchRequest([5], 1)] * 4000, rate=20)
    gaps = [later.at - row.at for row, later in pairwise(rows)]
    assert fmean(gaps) == pytest.approx(0.05, rel=0.05)
    assert percentile(gaps, 50) == pytest.approx(0.05 * 0.693, rel=0.1)


def test_shared_prefix_counts_once():
    prompts = ([1, 2, 3, 4], [9], [1, 2, 5], [1, 2], [1, 2, 3, 4])
    assert sum(map(len, unshared([BenchRequest(tokens, 1) for tokens in prompts]))) == 6


def test_latencies_count_from_each_arrival():
    rows = [BenchRequest([1, 2], 5), BenchRequest([3], 1, at=1.0)]
    figures = Run(rows, [Timing(0.5, 2.5, 5), Timing(2.0, 2.0, 1)], seconds=3.0).figures()
    assert figures["first_token_ms"] == {"mean": 750, "p50": 500, "p99": 1000}
    assert figures["between_tokens_ms"] == {"mean": 500, "p50": 500, "p99": 500}
    assert figures["total_ms"] == {"mean": 1750, "p50": 1000, "p99": 2500}
    assert (figures["output_tokens_per_second"], figures["prompt_tokens_per_second"]) == (2, 1)
