"""One tenant's requests in an inbox do not hide another's."""

import pytest

from blockq.aggregator import inbox, read_ahead
from blockq.aggregator.inbox import Inbox


@pytest.mark.parametrize("kept", [0, 1 << 30], ids=["read again", "kept"])
def test_requests_that_are_slow_to_check_take_turns(client, link, monkeypatch, kept):
    for name in ("_SLOW_READ_SECONDS", "_SLOW_ENTRY_SECONDS"):
        monkeypatch.setattr(inbox, name, 0)
    monkeypatch.setattr(inbox, "_BEHIND_SECONDS", 60)
    monkeypatch.setattr(read_ahead, "_KEPT_BYTES", kept)
    heavy = [client.submit("a" * 300_000, tenant="ann", id=f"a{at}") for at in range(6)]
    client.submit("b", tenant="bob", id="b")
    reader, read = Inbox(link, "aggregator"), []
    while len(read) < 2:
        read += reader.read(100, holding_nothing=not read)
    assert [each.request_id for each in read] == ["a0", "b"]
    heavy[2].cancel()
    while reader.has_read_ahead:
        read += reader.read(100, holding_nothing=False)
    assert "".join(each.request_id[1] for each in read[2:]) == ("12345" if kept else "1345")
    assert {len(each.request.prompt) for each in read[2:]} == {300_000}
