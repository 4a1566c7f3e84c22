"""The forms in which a request may be given, and what a role does with one it cannot read."""

import msgpack
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest

from blockq import InvalidRequest
from blockq.protocol import codec, limits
from blockq.protocol.request import parse_request, typed_fields
from blockq.store.queue import inbox

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def test_openais_spelling_means_the_same():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    theirs = {
        "messages": [{"role": "developer", "content": parts}],
        "max_completion_tokens": 2,
        "logprobs": True,
        "top_logprobs": 3,
        "stop": "",
        "user": "somebody",
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
    }
    messages = [{"role": "system", "content": "a\nb"}]
    ours = {"messages": messages, "max_tokens": 2, "logprobs": 3, "json_schema": SCHEMA}
    assert parse_request(theirs) == parse_request(ours)
    assert parse_request({"prompt": [1, 2]}).prompt_token_ids == [1, 2]
    texts = {"prompt": "a", "max_completion_tokens": "2"}
    assert parse_request(typed_fields(texts)).max_tokens == 2


def test_numpy_and_pandas_values_are_pythons():
    given = {
        "id": np.int64(7),
        "prompt_token_ids": [np.int32(1), 2],
        "max_tokens": np.float32(8),
        "temperature": np.float64(0.5),
        "stream": np.True_,
        "stop": np.array(["a"]),
        "labels": pd.Series(["yes", "no"]),
        "tenant": np.str_("t"),
        "seed": pd.NA,
        "metadata": {np.str_("k"): [np.arange(2), pd.NaT]},
    }
    plain = {"id": "7", "prompt_token_ids": [1, 2], "max_tokens": 8, "temperature": 0.5}
    plain |= {"stream": True, "stop": ["a"], "labels": ["yes", "no"], "tenant": "t"}
    plain |= {"metadata": {"k": [[0, 1], None]}}
    assert codec.encode_entry(parse_request(given)) == codec.encode_entry(parse_request(plain))


@pytest.mark.parametrize("name", ["json_schema", "response_format"])
def test_pydantic_class_is_its_schema(name):
    model = pydantic.create_model("Answer", a=(int, ...))
    assert parse_request({"prompt": "p", name: model}).json_schema == model.model_json_schema()


def test_too_many_lists_are_refused_at_once_or_under_the_requests_own_id(
    client, link, roles, monkeypatch
):
    monkeypatch.setattr(limits, "VALUES", 50)
    fields = {"json_schema": {"enum": [[]] * 50}, "id": "r", "prompt": "p", "metadata": [1]}
    with pytest.raises(InvalidRequest, match="50 values") as refusal:
        client.submit(**fields)
    assert refusal.value.field == "json_schema"
    inbox.submit(link, [inbox.Submission("r", "print", "normal", "", msgpack.packb(fields))])
    roles.aggregator()
    result = client.handle("r").result()
    assert (result.error_code, result.metadata) == ("too_large", [1])
    assert len(link.call("KEYS", link.keys.out("*"))) == 1


def test_sealed_field_of_a_later_release_is_refused_by_name():
    payload = msgspec.msgpack.encode([1, {"prompt": "p", "metadata": 5, "novelty": 1}, 0])
    with pytest.raises(InvalidRequest, match="upgrade") as refusal:
        codec.decode_sealed(payload)
    assert (refusal.value.error_code, refusal.value.field) == ("unknown_field", "novelty")
    assert codec.salvage_sealed("r", payload).metadata == 5
