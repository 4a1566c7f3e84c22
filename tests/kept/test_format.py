"""What is stored of a kept job. A sample is never changed."""

import datetime
import json
import pickle
import shutil
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow.parquet as pq
import pytest

from blockq import BlockqError
from blockq.producer.kept import values
from blockq.producer.tables.cells import prompt_text, to_json
from blockq.store.kept import transfer
from blockq.store.kept.parts import Parts
from tests.kept.staff import kept_keys

# Its job store, and the Redis commands for the rest. Of its three rows, one is done, one has
# failed, and one was in the queue. Its results have not reached the store yet.
SAMPLE = Path(__file__).parents[1] / "samples" / "kept-1"


@pytest.fixture
def sample(link, runners, store):
    """Its id."""
    shutil.copytree(SAMPLE / "store", store)
    for line in (SAMPLE / "redis.jsonl").read_text().splitlines():
        command, key, *arguments = json.loads(line)
        link.call(command, link.keys[key], *(each.encode("latin-1") for each in arguments))
    return next(store.glob("jobs/*")).name


def test_stored_job_opens_and_goes_on(sample, blockq, client, runner, request):
    job = client.job("night")
    assert job.table(partial=True)["answer"].to_pylist() == ["[image]\nSay one é", None]
    engine = request.getfixturevalue("engine")
    job.resume()
    assert job.table()["answer"].to_pylist() == ["[image]\nSay one é", None, "[image]\nSay three"]
    assert list(engine.ended) == ["[image]\nSay three"]
    assert blockq("job", "get", "night", "-o", "out.parquet").status == 0
    prices = pq.read_table("out.parquet")["price"]
    assert (str(prices.type), prices[0].as_py()) == ("decimal128(5, 2)", Decimal("1.10"))


@pytest.mark.parametrize("where", ["ledger", "segment"])
def test_later_format_asks_for_an_upgrade(sample, client, link, runner, store, where):
    if where == "ledger":
        link.call("HSET", Parts(link, sample).keys.ledger, "format", 99)
    else:
        part = store / "jobs" / sample / "records-0"
        part.write_bytes(b"bq\x63" + part.read_bytes()[3:])
    with pytest.raises(BlockqError, match="upgrade blockq"):
        client.job("night").table(partial=True)


@pytest.mark.parametrize(
    "value",
    [
        -(2**80),
        Decimal("1.10"),
        UUID(int=7),
        {1: [b"bytes", (None, {2.5})]},
        datetime.time(1, 2, 3, 4),
        datetime.timedelta(-1, 2, 3),
        datetime.datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
        pd.Timestamp("2020-01-01 00:00:00.000000001", tz="UTC"),
        pd.Timedelta(5),
    ],
    ids=repr,
)
def test_value_makes_the_same_prompt_and_output_after_its_journey(value):
    kept = pickle.loads(pickle.dumps(values.unpack(values.pack(value))))  # as in a plan
    assert (prompt_text(kept), to_json(kept)) == (prompt_text(value), to_json(value))


def test_each_change_is_safe_to_make_twice(link):
    def twice(change, *arguments):
        return [change(*arguments) for _ in range(2)]

    parts = Parts(link, "job_1")
    twice(parts.begin, "ann", "digest", 100, 10)
    twice(parts.stage, "records", 0, b"12345")
    ledger = parts.ledger()
    assert (ledger.parts, ledger.tenant_stored, ledger.tenant_staged) == ({"records": 1}, 100, 5)
    move, again = twice(transfer.next_move, link, ["store"], "its name")
    assert (move, again) == (("job_1", "records-0", b"12345"), None)
    twice(transfer.settle_move, link, move, "store")
    assert (parts.ledger().tenant_staged, parts.staged("records-0")) == (0, None)
    twice(parts.discard)
    transfer.note_deleted(link, "job_1")
    transfer.settle_move(link, move, "store")  # a runner that was frozen has written it again
    assert transfer.removed_jobs(link, ["store"]) == ["job_1"]
    assert not (kept_keys(link) or link.call("HLEN", parts.keys.usage))
