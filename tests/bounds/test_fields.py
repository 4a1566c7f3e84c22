"""Every field, from its declaration: at each limit it is taken, and just past it is refused."""

import json
from typing import Annotated

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockq import InvalidRequest
from blockq.producer.openai.calls import parse_json, request_fields
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import codec, fields, limits, values
from blockq.protocol.cost import result_bytes
from blockq.protocol.fields import FIELDS, Field
from blockq.protocol.request import parse_request
from tests.bounds.shapes import TURN, edges, unbounded
from tests.files.reading import read

EDGES = [edge for field in FIELDS.values() for edge in edges(field)]
HUGE = [one for one in EDGES if one.limit in (limits.REQUEST_BYTES, limits.TOKEN_IDS)]


def by_sdk(given, _):
    return Outgoing.of(given).request


def by_xadd(given, _):
    flat = []
    for name, value in given.items():
        flat += name.encode(), value.encode() if type(value) is str else msgspec.json.encode(value)
    return codec.decode_entry(flat)


def by_msgpack(given, _):
    return codec.decode_entry([codec.PACKED_FIELD, msgpack.packb(given)])


def by_http(given, _):
    return parse_request(request_fields(parse_json(msgspec.json.encode(given))))


def by_file(given, folder):
    (row,) = read(folder, "rows.jsonl", msgspec.json.encode(given).decode())
    if refused := row.result:
        raise InvalidRequest(refused.error, refused.error_code, refused.error_field)
    return row.request


WAYS = [by_sdk, by_xadd, by_msgpack, by_http, by_file]


def test_every_field_has_a_bound():
    assert unbounded(FIELDS.values()) == []


@pytest.mark.parametrize("kind", [str, int, float, list[str], dict[str, int]])
def test_new_field_with_no_bound_is_found(kind):
    new = fields._read("new", Annotated[kind | None, Field("answer", "anything")], None)
    assert unbounded([*FIELDS.values(), new]) == ["new"]


@pytest.mark.parametrize("edge", EDGES, ids=str)
def test_field_is_taken_at_its_limit(edge):
    given = edge.request()
    outgoing = Outgoing.of(given)
    assert getattr(outgoing.request, edge.field) == given[edge.field]
    assert result_bytes(outgoing.request, len(outgoing.packed)) <= limits.RESULT_BYTES


@pytest.mark.parametrize("edge", EDGES, ids=str)
def test_field_is_refused_past_its_limit_on_every_way_in(edge, tmp_path):
    given, ways = edge.request(past=True), WAYS
    if edge in HUGE:  # they take long to write, so they share the ways out
        ways = [WAYS[HUGE.index(edge) % len(WAYS)]]
    elif edge.field == "id" or not FIELDS[edge.field].column:  # in a file it is the row's own data
        ways = [way for way in ways if way is not by_file]
    for way in ways:
        with pytest.raises(InvalidRequest) as refusal:
            way(given, tmp_path)
        assert str(int(edge.limit)) in str(refusal.value), way.__name__
        assert refusal.value.field in (edge.field, "msgpack"), way.__name__


@pytest.mark.parametrize("way", WAYS)
def test_values_are_counted_over_all_fields(way, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 100)
    given = {"messages": [TURN], "json_schema": {"enum": [0] * 48}}
    assert way(given | {"metadata": [0] * 48}, tmp_path).metadata == [0] * 48
    with pytest.raises(InvalidRequest, match="limit of 100 values"):
        way(given | {"metadata": [0] * 49}, tmp_path)


@pytest.mark.parametrize(
    ("field", "given", "one_more"),
    [
        ("logprobs", {"prompt": "a", "n": 100, "max_tokens": 500, "logprobs": 19}, {"n": 101}),
        ("logprobs", {"prompt": "a", "max_tokens": 10**7, "logprobs": 20}, {"ignore_eos": True}),
        (
            "prompt_logprobs",
            {"prompt": [1] * 25_000, "prompt_logprobs": 19},
            {"prompt_logprobs": 20},
        ),
    ],
)
def test_fields_that_multiply_are_bounded_together(field, given, one_more):
    assert result_bytes(parse_request(given), 0) > 10_000_000
    with pytest.raises(InvalidRequest, match=r"limit (is|of) \d+") as refusal:
        parse_request(given | one_more)
    assert (refusal.value.field, refusal.value.error_code) == (field, "too_large")


def counted(value):
    """Containers and texts."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str)
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return tuple(map(sum, zip((1, 0), *map(counted, inner), strict=True)))


TEXTS = st.text('\\",[{a', max_size=6)


@given(
    st.recursive(
        TEXTS | st.none(),
        lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
        max_leaves=8,
    ),
    st.integers(1, 9),
)
def test_json_is_measured_rightly_wherever_it_is_cut(value, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "_SLICE", slice_bytes)
        assert values.json_size(json.dumps(value).encode())[:2] == counted(value)
