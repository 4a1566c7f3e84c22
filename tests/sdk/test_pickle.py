import asyncio
import pickle
import socket

import pytest

from blockq import AsyncClient, Client
from blockq.producer.sdk.portable_url import PortableUrl
from blockq.protocol.errors import SetupError
from blockq.store.link import Link

OPEN, THEIRS = "redis://:secret@127.0.0.2:1", "redis://127.0.0.3:1"


def test_unpickled_clients_use_the_same_queue_and_outlive_the_original(
    redis_url, queue, echo_pipeline
):
    async def ask(client):
        async with client:
            return await client.generate("async")

    with Client(redis_url, queue) as original:
        original.generate("so that it has threads and connections")
        saved = pickle.dumps([original, AsyncClient(redis_url, queue)])
    blocking, other = pickle.loads(saved)
    with blocking:
        assert blocking.generate("sync").text == "sync"
    assert asyncio.run(ask(other)).text == "async"


@pytest.mark.parametrize(
    ("url", "given", "opened", "variable", "elsewhere"),
    [
        ("socket", False, True, THEIRS, OPEN),
        ("socket", True, True, "", OPEN),
        ("socket", False, False, THEIRS, THEIRS),
        ("socket", False, False, "", None),
        ("socket", True, False, THEIRS, None),  # as that of `blockq.local`
        ("redis://localhost:6379", False, False, "", None),
        (OPEN, False, False, THEIRS, OPEN),
    ],
)
def test_url_on_another_machine(url, given, opened, variable, elsewhere, tmp_path, monkeypatch):
    url = f"unix://{tmp_path}/redis.sock" if url == "socket" else url
    if opened:
        (tmp_path / "redis.url").write_text(OPEN)
    saved = pickle.dumps(PortableUrl(Link(url), given))
    monkeypatch.setenv("BLOCKQ_REDIS", variable)
    assert pickle.loads(saved) == url
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    if elsewhere:
        assert pickle.loads(saved) == elsewhere
    else:
        with pytest.raises(SetupError, match=r"only there.*--open-redis"):
            pickle.loads(saved)
