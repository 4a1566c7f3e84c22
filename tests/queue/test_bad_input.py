import json
import subprocess

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockq import InvalidRequest
from blockq.protocol import codec, limits
from blockq.protocol.fields import FIELDS
from blockq.protocol.request import parse_request
from tests.support.programs import require

DEEP = "[" * 100_000 + "]" * 100_000

# Flat fields beside a good prompt, the code, and what the message must hold.
BAD_ENTRIES = [
    ({"prompt": ""}, "empty_prompt", "'prompt'"),
    ({"max_token": "3"}, "unknown_field", "did you mean 'max_tokens'"),
    ({"max_tokens": "many"}, "invalid_request", "'max_tokens'"),
    ({"max_tokens": "0"}, "invalid_request", "'max_tokens'"),
    ({"seed": "9" * 5000}, "invalid_request", "'seed'"),
    ({"seed": str(2**70)}, "invalid_request", "'seed'"),
    ({"temperature": "NaN"}, "invalid_request", "'temperature'"),
    ({"priority": "urgent"}, "invalid_request", "interactive, normal, bulk"),
    ({"prompt": b"caf\xe9"}, "malformed", "'prompt'"),
    ({"messages": "[{"}, "malformed", "'messages'"),
    ({"messages": '[{"role": "user", "content": "x"}]'}, "invalid_request", "exactly one"),
    ({"metadata": DEEP}, "too_large", "'metadata'"),
    ({"metadata": "[" * 70 + "]" * 70}, "too_large", "'metadata'"),
    ({"msgpack": b"\xc1"}, "malformed", "'msgpack'"),
    ({"msgpack": b"\xdd\xff\xff\xff\xff"}, "malformed", "'msgpack'"),
    ({"msgpack": b"\x91" * 100_000}, "too_large", "'msgpack'"),
    ({"msgpack": b"\x81\xa4stop\xa1\xff"}, "malformed", "'stop'"),
    ({"prompt": "x" * (limits.REQUEST_BYTES + 100)}, "too_large", "'prompt'"),
    ({"metadata": "[" + "[]," * 1_000_000 + "[]]"}, "too_large", "lists and objects"),
    ({"msgpack": msgpack.packb({"metadata": [[]] * 1_000_000})}, "too_large", "lists and objects"),
    ({"v": "2"}, "unsupported", "'v'"),
]


def xadd(link, **fields):
    flat = [part for pair in fields.items() for part in pair]
    return link.call("XADD", link.keys["in"], "*", *flat).decode()


def test_each_bad_entry_gets_its_error_and_spares_its_neighbours(client, link, roles):
    for number, (fields, _, _) in enumerate(BAD_ENTRIES):
        xadd(link, **{"id": f"bad{number}", "prompt": "x", **fields})
        xadd(link, id=f"good{number}", prompt="fine")
    roles.aggregator()
    roles.worker()
    for number, (_, code, words) in enumerate(BAD_ENTRIES):
        result = client.handle(f"bad{number}").result()
        assert (result.status, result.error_code) == ("error", code), result.error
        assert words in result.error
        assert len(result.error) < 300
        assert client.handle(f"good{number}").result().text == "fine"


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"prompt": ""}, "empty_prompt", "'prompt'"),
        ({"prompt": None}, "invalid_request", "exactly one"),
        ({"temprature": 1}, "unknown_field", "'temperature'"),
        ({"max_tokens": "8"}, "invalid_request", "'max_tokens'"),
        ({"max_tokens": True}, "invalid_request", "'max_tokens'"),
        ({"top_p": float("nan")}, "invalid_request", "'top_p'"),
        ({"metadata": {"n": 10**5000}}, "invalid_request", "'metadata'"),
        ({"metadata": object()}, "invalid_request", "'metadata'"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, "too_large", "'metadata'"),
        ({"prompt": "\ud800"}, "malformed", "'prompt'"),
        ({"prompt": "é" * (limits.REQUEST_BYTES // 2 + 1)}, "too_large", "limit"),
        ({"prompt": None, "prompt_token_ids": [-1]}, "invalid_token", "'prompt_token_ids'"),
        ({"prompt": None, "messages": [{"role": "user"}]}, "invalid_request", "content"),
        ({"prompt": None, "prompt_token_ids": [10**99]}, "invalid_token", "'prompt_token_ids'"),
        ({"prompt": None, "prompt_token_ids": [1.5]}, "invalid_request", "'prompt_token_ids"),
        ({"id": "line\nbreak"}, "invalid_request", "'id'"),
    ],
)
def test_sdk_refuses_a_bad_request_before_sending_it(client, link, fields, code, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        client.submit(**{"prompt": "x", **fields})
    assert refusal.value.error_code == code
    assert not link.call("EXISTS", link.keys["in"])


def test_id_stays_with_the_first_entry_and_the_others_hear_under_their_own(client, link, roles):
    xadd(link, id="r", prompt="the first and longest")
    same = xadd(link, id="r", prompt="the first and longest", max_tokens="256")
    other = xadd(link, id="r", prompt="second")
    bad = xadd(link, id="r", prompt="")
    unusable = xadd(link, id="", prompt="x")
    roles.aggregator()
    roles.worker()
    assert client.handle("r").result().text == "the first and longest"
    assert client.handle(other).result().error_code == "id_conflict"
    assert client.handle(bad).result().error_code == "empty_prompt"
    assert "'id'" in client.handle(unusable).result().error
    assert not link.call("EXISTS", link.keys.out(same))
    client.submit("the first and longest", id="r")


def test_ids_and_tenants_stay_text(client, echo_pipeline):
    for name in ["a b", "{other}", "%s%d", "*", "../x", "日本語", "1000-0", "x/1"]:
        result = client.generate(name, id=name, tenant=name, metadata=name)
        assert (result.id, result.text, result.metadata) == (name, name, name)


def test_redis_cli_is_a_client(shared_redis, link, echo_pipeline):
    def cli(*words):
        command = [require("redis-cli", "valkey-cli"), "-p", str(shared_redis.port), *words]
        return subprocess.check_output(command, text=True).splitlines()

    (entry,) = cli("XADD", link.keys["in"], "*", "prompt", "a b c. d", "stop", ".", "ttl", "60")
    _, result_entry, *flat = cli("XREAD", "BLOCK", "0", "STREAMS", link.keys.out(entry), "999")
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    assert result_entry == "1000-0"
    assert fields.items() >= {"id": entry, "status": "done", "text": "a b c", "v": "1"}.items()
    assert 0 < link.call("TTL", link.keys.out(entry)) <= 60


names = st.sampled_from(sorted(FIELDS))
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
packed = st.dictionaries(names, values, max_size=3).map(
    lambda f: msgpack.packb({"prompt": "x", **f})
)
flat_values = st.binary() | values.map(lambda value: json.dumps(value, default=repr).encode())
entries = st.one_of(
    (packed | st.binary()).map(lambda content: [b"msgpack", content]),
    st.tuples(names, flat_values).map(lambda f: [b"prompt", b"x", f[0].encode(), f[1]]),
)


@settings(max_examples=600)
@given(entries)
def test_any_entry_is_either_refused_or_survives_being_stored(flat):
    try:
        request = codec.decode_entry(flat)
    except InvalidRequest as error:
        assert str(error).encode()
        codec.salvage_entry(flat)
    else:
        assert codec.decode_entry([b"msgpack", codec.encode_entry(request)]) == request
        stored = codec.decode_sealed(codec.encode_sealed(codec.Sealed(1, request, 0)))
        assert codec.fingerprint(stored.request) == codec.fingerprint(request)
        assert parse_request(request.fields()) == request
