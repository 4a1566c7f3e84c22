from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.cli.shell import json_lines
from tests.http.services import await_batch, row, start_batch
from tests.support.servers import eventually

SECOND = "acme/second"
HI = [{"role": "user", "content": "hi"}]


def test_each_route_reaches_the_model_and_names_it(served, services):
    gateway = services.gateway()
    api = gateway.api()
    listed = [model.id for model in api.models.list()]
    assert listed == ["blockq:echo", "acme/embedder", "acme/reranker", SECOND, "any"]
    assert api.models.retrieve(SECOND).id == SECOND
    stored = api.responses.create(model=SECOND, input="hi")
    replies = [
        api.chat.completions.create(model=SECOND, messages=HI),
        *api.chat.completions.create(model="second", messages=HI, stream=True),
        api.responses.retrieve(stored.id),
    ]
    assert {reply.model for reply in replies} == {SECOND}
    body = {"model": SECOND, "prompt": ["a", "b"]}
    assert gateway.http.post("/v1/completions", json=body).json()["model"] == SECOND
    assert api.embeddings.create(model="acme/embedder", input="hi").model == "acme/embedder"
    ranked = gateway.http.post("/v1/rerank", json={"query": "a", "documents": ["a"]})
    assert ranked.json()["model"] == "acme/reranker"
    assert served.counts() == {"second": 5, "embedder": 1, "reranker": 1}


def test_unknown_name_is_a_404_and_the_wrong_kind_a_400(served, services):
    api = services.gateway().api()
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="acme/second") as caught:
            api.chat.completions.create(model="gpt-4", messages=HI, stream=stream)
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError, match="acme/second"):
        api.responses.create(model="gpt-4", input="hi", background=True)
    with pytest.raises(openai.BadRequestError, match="cannot generate text"):
        api.chat.completions.create(model="acme/embedder", messages=HI)
    with pytest.raises(openai.BadRequestError, match="cannot embed texts"):
        api.embeddings.create(model=SECOND, input="hi")


def test_lone_model_answers_to_its_own_names_only(roles, services):
    roles.aggregator()
    roles.worker(alias="gpt-4")
    gateway = services.gateway()
    api = gateway.api()
    assert [model.id for model in api.models.list()] == ["blockq:echo", "gpt-4"]
    assert api.models.retrieve("gpt-4").id == "gpt-4"
    assert api.chat.completions.create(model="gpt-4", messages=HI).model == "blockq:echo"
    bodies = {
        "chat/completions": {"messages": HI, "stream": True},
        "completions": {"prompt": "hi"},
        "responses": {"input": "hi", "background": True},
        "embeddings": {"input": "hi"},
        "rerank": {"query": "a", "documents": ["a"]},
    }
    replies = [gateway.http.get("/v1/models/gpt-5")]
    for path, body in bodies.items():
        replies.append(gateway.http.post(f"/v1/{path}", json=body | {"model": "gpt-5"}))
    for reply in replies:
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (404, "model_not_found")
        assert "'blockq:echo', 'gpt-4'" in error["message"] and "--alias" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_call_for_a_model_that_left_is_not_answered_by_the_next(roles, services, link, stream):
    roles.worker(model="blockq:echo/old")()
    api = services.gateway().api()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(
            api.chat.completions.create, model="blockq:echo/old", messages=HI, stream=stream
        )
        eventually(lambda: link.call("XLEN", link.keys["in:interactive"]))
        roles.worker(replace_model=True)
        roles.aggregator()
        with pytest.raises(openai.NotFoundError, match="'blockq:echo'"):
            call.result()


def test_model_with_no_worker_is_a_503_for_its_own_calls(served, services):
    served.stop_second()
    gateway = services.gateway(outage_seconds=0.3)
    with pytest.raises(openai.InternalServerError, match="acme/second"):
        gateway.api().chat.completions.create(model=SECOND, messages=HI)
    assert gateway.api().chat.completions.create(model="blockq:echo", messages=HI).choices
    assert gateway.http.get("/health").json()["status"] == "degraded"


def test_rows_of_a_batch_choose_their_models(served, services):
    api = services.gateway().api()
    services.jobs()
    rows = [row(name, "hi") for name in ("blockq:echo", SECOND, "typo")]
    for each in rows:
        each["body"]["model"] = each["custom_id"]
    batch = await_batch(api, start_batch(api, rows))
    lines = json_lines(api.files.content(batch.output_file_id).text)
    assert [line["response"]["body"]["model"] for line in lines] == ["blockq:echo", SECOND]
    (failed,) = json_lines(api.files.content(batch.error_file_id).text)
    assert failed["response"]["status_code"] == 404
    assert served.counts() == {"first": 1, "second": 1}
