import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Sender
from tests.http.services import CHAT, GatedEngine, Services, user
from tests.support.roles import Roles
from tests.support.servers import eventually


def test_completion_has_a_choice_for_each_prompt_and_variant(api, echo_pipeline):
    reply = api.completions.create(model="any", prompt=["a b c", "d"], n=2, max_tokens=2)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (0, "a b", "length"),
        (1, "a b", "length"),
        (2, "d", "stop"),
        (3, "d", "stop"),
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 6, 10)
    assert reply.model == "blockq:echo" == api.models.list().data[0].id
    assert api.models.retrieve("blockq:echo").object == "model"
    assert api.completions.create(model="any", prompt=[7, 8]).choices[0].text == "7 8"
    assert api.completions.create(model="any", prompt="x", echo=True).choices[0].text == "xx"


def test_chat_is_interactive_and_takes_own_fields(api, gate, client):
    client.add_prompt("intro", "Well, ")
    reply = api.chat.completions.create(
        model="any", messages=user("é one END two"), stop="END", extra_body={"prefix": "intro"}
    )
    assert (reply.choices[0].message.role, reply.object) == ("assistant", "chat.completion")
    assert (
        reply.choices[0].message.content == "Well, é one " == client.handle(reply.id).result().text
    )
    api.chat.completions.create(model="any", messages=user("a"), extra_body={"priority": "bulk"})
    assert [request.priority for request in gate.seen] == ["interactive", "bulk"]


def test_chat_stream_adds_up_in_the_official_client(api, echo_pipeline):
    with api.chat.completions.stream(
        model="any", messages=user("one\n\ntwo three"), n=2, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    assert [(c.message.role, c.message.content, c.finish_reason) for c in reply.choices] == [
        ("assistant", "one\n\ntwo three", "stop")
    ] * 2
    assert reply.usage.completion_tokens == 6


def test_streams_of_several_prompts_keep_their_indexes(gateway, echo_pipeline):
    body = {"prompt": ["a b", "c d e"], "stream": True}
    *events, last, _ = gateway.http.post("/v1/completions", json=body).text.split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert last == "data: [DONE]"
    assert [c["text"] for c in choices if c["index"] == 1] == ["c", " d", " e", ""]
    assert [c["finish_reason"] for c in choices if c["index"] == 0] == [None, None, "stop"]


def test_text_arrives_before_the_end_and_a_failure_follows_it(api, gate, client):
    stream = api.completions.create(model="any", prompt="first hold last", stream=True)
    first = next(stream)
    assert first.choices[0].text == "first"
    client.handle(first.id).cancel()
    with pytest.raises(openai.APIError, match="cancelled"):
        next(stream)


def test_calls_that_share_an_id_each_get_the_whole_stream(api, gate):
    fields = {"model": "any", "prompt": "a hold b c", "stream": True, "extra_body": {"id": "r"}}
    streams = [api.completions.create(**fields) for _ in range(2)]
    gate.open.set()
    for stream in streams:
        assert "".join(chunk.choices[0].text for chunk in stream) == "a hold b c"


def test_stream_whose_request_redis_has_lost_ends_with_an_error(own_redis):
    roles = Roles(own_redis.url, "default")
    with Services(own_redis.url, "default") as services:
        services.callback(roles.close)
        roles.aggregator()
        roles.worker(GatedEngine())
        stream = services.gateway().api().completions.create(model="", prompt="a hold", stream=True)
        assert next(stream).choices[0].text == "a"
        own_redis.admin.flushall()
        with pytest.raises(openai.APIError, match="Redis has lost it"):
            next(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_failure_in_the_worker_gets_a_status(api, echo_pipeline, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        api.completions.create(model="any", prompt="a", logprobs=1, stream=stream)
    error = caught.value
    assert (error.code, error.param, error.type) == (
        "unsupported",
        "logprobs",
        "invalid_request_error",
    )


@pytest.mark.parametrize(("stream", "prompt"), [(False, "hold"), (True, "hold"), (True, "a hold")])
def test_client_that_disconnects_cancels_its_request(gateway, gate, client, stream, prompt):
    body = json.dumps({"prompt": prompt, "stream": stream, "id": "mine"})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(gate.holding)
        if prompt != "hold":
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert client.handle("mine").result(60).status == "cancelled"
    eventually(lambda: not gate.holding())


def test_gateway_that_stops_ends_its_open_calls(services, gate, client, monkeypatch):
    monkeypatch.setattr("blockq.producer.gateway.server._DRAIN_SECONDS", 0.1)
    gateway = services.gateway()
    with ThreadPoolExecutor() as pool:
        body = {"prompt": "hold", "id": "r"}
        reply = pool.submit(gateway.http.post, "/v1/completions", json=body)
        eventually(gate.holding)
        gateway.stop()
        assert (reply.result().status_code, "stopping" in reply.result().text) == (503, True)
    assert client.handle("r").result(60).status == "cancelled"


def test_gateway_that_stops_keeps_its_connection_for_slow_cancels(services, gate, monkeypatch):
    order, cancel, close = [], Sender.cancel_sent, Core.close

    def slow_cancel(*args):
        time.sleep(0.5)
        cancel(*args)
        order.append("cancelled")

    def noted_close(core):
        order.append("closed")
        close(core)

    monkeypatch.setattr("blockq.producer.gateway.server._DRAIN_SECONDS", 0.1)
    monkeypatch.setattr(Sender, "cancel_sent", slow_cancel)
    monkeypatch.setattr(Core, "close", noted_close)
    gateway = services.gateway()
    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(gateway.http.post, "/v1/completions", json={"prompt": "hold"})
        eventually(lambda: gate.holding() == 3)
        gateway.stop()
    assert order == ["cancelled"] * 3 + ["closed"]


def test_request_past_its_timeout_is_not_sent_again(api, gate):
    with pytest.raises(openai.InternalServerError) as caught:
        api.with_options(max_retries=2).completions.create(
            model="any", prompt="hold", extra_body={"timeout": 0.2}
        )
    assert (caught.value.status_code, caught.value.code) == (504, "expired")
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"


def test_id_conflict_leaves_the_first_request_alone(gateway, gate, client):
    first = client.submit("hold", id="taken")
    reply = gateway.http.post("/v1/completions", json={"prompt": "other", "id": "taken"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (409, "id_conflict")
    gate.open.set()
    assert first.result(60).status == "done"


def test_many_calls_at_once_get_their_own_answers(gateway, echo_pipeline):
    def ask(number):
        return gateway.http.post(CHAT, json={"messages": user(f"n {number}")}).json()

    with ThreadPoolExecutor(50) as pool:
        texts = [reply["choices"][0]["message"]["content"] for reply in pool.map(ask, range(100))]
    assert texts == [f"n {number}" for number in range(100)]


def test_bad_calls_get_openai_errors(gateway):
    post = gateway.http.post
    replies = [
        (post(CHAT, content=b"{"), 400, "not JSON"),
        (post(CHAT, content=b'{"messages": "\xff"}'), 400, "UTF-8"),
        (post(CHAT, content=b"[" * 100_000), 400, "nested"),
        (post(CHAT, json=[]), 400, "JSON object"),
        (post(CHAT, json={"messages": user("a"), "temperature": -1}), 400, "'temperature'"),
        (post(CHAT, json={"messages": user("a"), "prefix": "none"}), 400, "named prompt"),
        (post("/v1/moderations", json={}), 404, "'/v1/moderations' is not supported"),
        (gateway.http.get(CHAT), 405, "Method"),
        (gateway.http.get("/v1/models/other/one"), 404, "'other/one'"),
    ]
    for reply, status, words in replies:
        assert reply.status_code == status
        assert words in reply.json()["error"]["message"]


def test_call_to_a_queue_with_no_worker_says_so_and_is_withdrawn(services, roles, client):
    roles.aggregator()
    gateway = services.gateway(outage_seconds=0.1)
    assert gateway.http.get("/health").json() == {
        "status": "degraded",
        "workers": 0,
        "aggregators": 1,
    }
    with pytest.raises(openai.InternalServerError, match="no worker; start `blockq worker`"):
        gateway.api().completions.create(model="any", prompt="a", extra_body={"id": "r"})
    assert client.handle("r").result(60).status == "cancelled"


def test_call_waits_for_a_worker_that_is_starting(services, roles, link):
    api = services.gateway(outage_seconds=120).api()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(api.completions.create, model="any", prompt="a")
        eventually(lambda: link.call("XLEN", link.keys["in:interactive"]))
        roles.aggregator()
        roles.worker(alias="any")
        assert (reply.result().choices[0].text, reply.result().model) == ("a", "blockq:echo")


def test_gateway_starts_without_redis_and_says_so():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"redis://:sesame@127.0.0.1:{unanswered.getsockname()[1]}"
        with Services(url, "default") as services:
            http = services.gateway().http
            reply = http.post(CHAT, json={"messages": user("a")})
            assert (reply.status_code, http.get("/health").status_code) == (503, 503)
    assert "cannot reach Redis" in reply.text
    assert "sesame" not in reply.text
    assert "127.0.0.1" not in reply.text


def test_full_redis_is_a_429_and_a_restart_is_ridden_out(own_redis):
    roles = Roles(own_redis.url, "default")
    with Services(own_redis.url, "default") as services:
        services.callback(roles.close)
        gateway = services.gateway()
        own_redis.admin.config_set("maxmemory", 1)
        with pytest.raises(openai.RateLimitError, match="maxmemory") as caught:
            gateway.api().completions.create(model="any", prompt="a")
        assert "127.0.0.1" not in str(caught.value)
        with pytest.raises(openai.RateLimitError, match="maxmemory"):
            gateway.api().files.create(file=b"{}", purpose="batch")
        own_redis.restart()
        roles.aggregator()
        roles.worker(alias="any")
        assert gateway.api().completions.create(model="any", prompt="a").choices[0].text == "a"
