"""Entries that share their fields are checked once, and must come out as if each had been."""

import msgpack
import pytest

from blockq import InvalidRequest
from blockq.protocol import codec
from blockq.protocol.request import parse_request

USER, ASSISTANT = {"role": "user", "content": "a"}, {"content": "b", "role": "assistant"}
SHARED = [
    {},
    {"max_tokens": 256, "priority": "bulk"},
    {"labels": ["x", "y"]},
    {"continue_final_message": True},
    {"prefix": "p"},
    {"prompt_name": "query"},
    {"temperature": -1},
]
OWN = [
    *({name: text} for name in ("prompt", "embed", "classify") for text in ("é", "", [1], b"a")),
    *({"query": "q", "document": text} for text in ("d", "", None)),
    *({"prompt": "a", "id": id} for id in ("r", "é", "", "a\n", "a" * 257, 7)),
    *({"messages": turns} for turns in ([USER], [USER, ASSISTANT], [], [{"role": "user"}])),
    *({"messages": [USER | more]} for more in ({"role": "developer"}, {"name": "n"})),
    {"prompt": "a", "messages": [USER]},
]


def outcome(read, given):
    try:
        request = read(given)
    except InvalidRequest as error:
        return str(error)
    return codec.encode_entry(request), codec.fingerprint(request)


@pytest.mark.parametrize("shared", SHARED)
def test_entry_is_judged_as_its_fields_are(shared):
    for fields in (own | shared for own in OWN):
        entry = [b"msgpack", msgpack.packb(fields)]
        assert outcome(codec.decode_entry, entry) == outcome(parse_request, fields)


def test_shared_fields_are_checked_once(monkeypatch):
    checked = []
    monkeypatch.setattr(codec, "parse_request", lambda f: checked.append(f) or parse_request(f))
    for number in range(10):
        fields = {"id": f"r{number}", "prompt": f"row {number}", "tenant": "checked once"}
        assert codec.decode_entry([b"msgpack", msgpack.packb(fields)]).prompt == f"row {number}"
    assert len(checked) == 1
