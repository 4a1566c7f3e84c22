"""One tenant's requests in an inbox do not hide another's."""

import threading

import pytest

from blockq.aggregator import inbox, read_ahead
from blockq.aggregator.inbox import Inbox
from blockq.protocol import codec


@pytest.mark.parametrize("kept", [0, 1 << 30], ids=["read again", "kept"])
def test_requests_that_are_slow_to_check_are_overtaken(client, link, monkeypatch, kept):
    fingerprint, may_end = codec.fingerprint, threading.Event()
    heavy = [client.submit("a" * 300_000, tenant="ann", id=str(at)) for at in range(6)]
    client.submit("a", tenant="ann", id="6")
    client.submit("b", tenant="bob", id="b")

    def slowly(request):
        assert request.tenant == "bob" or may_end.wait(60)
        return fingerprint(request)

    monkeypatch.setattr(codec, "fingerprint", slowly)
    monkeypatch.setattr(read_ahead, "_KEPT_BYTES", kept)
    reader, read = Inbox(link, "aggregator"), []
    while not read:
        read += reader.read(100, holding_nothing=True)
    assert [each.request_id for each in read] == ["b"]
    may_end.set()
    heavy[2].cancel()
    while reader.has_read_ahead:
        read += reader.read(100, holding_nothing=False)
    assert "".join(each.request_id for each in read) == ("b0123456" if kept else "b013456")
    assert {len(each.request.prompt) for each in read[1:-1]} == {300_000}


def test_a_flood_of_small_requests_does_not_hide_another_tenants(client, link, monkeypatch):
    monkeypatch.setattr(Inbox, "_is_behind", lambda reader: bool(reader._more_since))
    monkeypatch.setattr(inbox, "_READ_ENTRIES", 4)
    monkeypatch.setattr(inbox, "_BEHIND_SECONDS", 60)
    for at in range(20):
        client.submit("a", tenant="ann", id=f"a{at}")
    client.submit("b", tenant="bob", id="b")
    reader = Inbox(link, "aggregator")
    reads = [[each.request_id for each in reader.read(100, not at)] for at in range(3)]
    assert reads == [["a0", "a1", "a2", "a3"], ["b"], ["a4", "a5", "a6", "a7"]]
