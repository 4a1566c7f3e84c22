"""What is sent for a request, what comes back, and what is refused."""

import logging
import subprocess
import sys

import pytest

from blockq.protocol.errors import SetupError
from tests.engine.driving import one, run
from tests.upstream.mock_server import words

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "given", [{"prompt": "p"}, {"messages": CHAT}, {"prompt_token_ids": [1, 2]}]
)
def test_each_kind_of_prompt_gets_its_answer(server, connect, given, stream):
    outcome = one(connect(server.url + "/v1/"), **given, max_tokens=3, stream=stream)
    choice = {"index": 0, "text": words(3), "finish_reason": "length", "completion_tokens": 3}
    assert (outcome.end.choices, outcome.end.prompt_tokens) == ([choice], 10)
    assert outcome.streamed() == (words(3) if stream else "")
    route = "/v1/chat/completions" if "messages" in given else "/v1/completions"
    assert [exchange.path for exchange in server.exchanges] == [route]


def test_named_prompt_goes_first(server, connect):
    engine = connect(server.url)
    one(engine, prefix_text="Rules. ", prompt="Go")
    one(engine, prefix_text="Rules. ", messages=CHAT)
    assert server.bodies[0]["prompt"] == "Rules. Go"
    assert server.bodies[1]["messages"] == [{"role": "system", "content": "Rules. "}, *CHAT]


def test_variants_get_seeds_of_their_own(server, connect):
    server.script = lambda call: call.answer([str(call.body["seed"])])
    outcome = one(connect(server.url), prompt="p", n=3, seed=40, stream=True)
    assert outcome.texts == [outcome.streamed(index) for index in range(3)] == ["40", "41", "42"]


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "top_k": 5,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "ignore_eos": True,
        "json_schema": {"type": "integer"},
    }.items(),
)
def test_field_outside_the_standard_goes_only_to_a_server_known_to_honour_it(
    server, connect, name, value
):
    refused = one(connect(server.url), prompt="p", **{name: value}).end
    assert refused.error_code == "unsupported" and repr(name) in refused.error
    assert not server.bodies
    one(connect(server.url, upstream_kind="vllm"), prompt="p", **{name: value})
    server.owner = "vllm"
    one(connect(server.url), prompt="p", **{name: value})
    for body in server.bodies[0], server.bodies[1]:
        assert (body.get(name) or body["response_format"]["json_schema"]["schema"]) == value


def test_values_that_ask_for_nothing_are_not_refused(server, connect):
    fields = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_tokens": 2}
    assert one(connect(server.url), prompt="p", **fields).text == words(2)
    assert server.bodies == [{"model": "m", "prompt": "p", "max_tokens": 2}]


@pytest.mark.parametrize("field", [{"labels": ["a"]}, {"prompt_logprobs": 0}])
def test_scores_are_refused_by_name_where_the_server_gives_none(server, connect, field):
    failed = one(connect(server.url), prompt="p", **field).end
    assert (failed.error_code, failed.field) == ("unsupported", *field)


@pytest.mark.parametrize("field", [{"logprobs": 2}, {"json_schema": {"type": "object"}}])
def test_standard_field_that_the_server_ignored_is_an_error(server, connect, field):
    server.script = lambda call: call.answer(["prose"], "stop")
    failed = one(connect(server.url), messages=CHAT, **field).end
    assert failed.error_code == "unsupported" and repr(*field) in failed.error


def test_logprobs_in_the_older_form_are_read(server, connect):
    old = {"tokens": ["a"], "token_logprobs": [-2.0], "top_logprobs": [{"a": -2.0, "b": -1.0}]}
    server.script = lambda call: call.answer(["a"], logprobs=old)
    [entry] = one(connect(server.url), prompt="p", logprobs=1).end.choices[0]["logprobs"]
    best = {"token": "b", "token_id": -1, "logprob": -1.0}
    assert entry == {"token": "a", "token_id": -1, "logprob": -2.0, "top": [best]}


def test_stop_string_never_leaks_even_if_the_server_lets_it(server, connect):
    server.script = lambda call: call.answer(["a\u2028b E", "N", "D more"])
    outcome = one(connect(server.url), prompt="p", stop="END", stream=True)
    assert outcome.streamed() == outcome.text == "a\u2028b "
    assert outcome.end.choices[0]["finish_reason"] == "stop"


def test_a_400_is_that_requests_error_alone(server, connect):
    refusal = {"error": {"message": "no such thing"}}
    server.script = lambda call: call.body["prompt"] == "bad" and call.reply(400, refusal)
    bad, good = run(connect(server.url), {"prompt": "bad"}, {"prompt": "p", "max_tokens": 2})
    assert bad.end.error_code == "upstream_error" and "no such thing" in bad.end.error
    assert good.text == words(2) and len(server.bodies) == 2


def test_wrong_set_up_is_refused_at_the_start(server, connect):
    server.script = lambda call: call.body["model"] == "other" and call.reply(404, {})
    assert one(connect(server.url, model="unlisted"), prompt="p", max_tokens=2).text == words(2)
    with pytest.raises(SetupError, match="serves 'm', not 'other'"):
        connect(server.url, model="other")
    server.models_status = 401
    with pytest.raises(SetupError, match="--upstream-api-key"):
        connect(server.url)
    host = server.url.removeprefix("http://")
    for url in (host, f"ftp://u:hush@{host}", f"{server.url}?key=hush", f"http://u:hush/x@{host}"):
        with pytest.raises(SetupError, match="--upstream must") as refusal:
            connect(url)
        assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("in_url", [False, True])
def test_secrets_and_prompts_stay_out_of_logs_and_errors(server, connect, caplog, in_url):
    caplog.set_level(logging.DEBUG)
    if in_url:
        engine, header = connect(server.url.replace("//", "//u:hush@")), "Basic dTpodXNo"
    else:
        engine, header = connect(server.url, upstream_api_key="hush"), "Bearer hush"
    said = {"error": "key hush, prompt private"}
    server.script = lambda call: (
        call.reply(500, said)
        if len(server.exchanges) < 4
        else not call.is_check and call.reply(400, said)
    )
    failed = one(engine, prompt="private").end
    assert server.exchanges[0].headers["Authorization"] == header
    assert "is down" in caplog.text and "private" not in caplog.text
    assert "hush" not in caplog.text + failed.error + repr(engine.info)


def test_it_needs_no_torch():
    code = (
        "import sys, blockq.worker.service, blockq.worker.engine.upstream.engine;"
        "sys.exit(bool({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
