"""A worker announces its names, and a request picks one."""

from dataclasses import replace

import pytest

from blockq import InvalidRequest, RequestFailed
from blockq.protocol.errors import SetupError
from blockq.protocol.request import Request
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.store.queue.models import read_catalog
from blockq.supervisor.plan import Plan
from tests.http.services import GatedEngine, Services
from tests.support.servers import eventually


def with_adapters(*names, aliases=(), **info):
    engine = GatedEngine()
    engine.info = replace(engine.info, adapters=names, aliases=aliases, **info)
    return engine


def test_engine_gets_an_adapters_name_or_none(roles, client):
    roles.aggregator()
    early = client.submit("sent before any worker", model="legal")
    roles.worker(engine := with_adapters("legal", "medical"))
    assert early.result().status == "done"
    for name in ("medical", ECHO_MODEL, None, ""):
        client.generate("hi", model=name)
    assert [request.model for request in engine.seen] == ["legal", "medical", None, None, None]


def test_misspelled_adapter_is_not_answered_by_its_model(roles, client):
    roles.aggregator()
    roles.worker(with_adapters("legal"))
    with pytest.raises(RequestFailed, match=r"'legl'.*'blockq:echo', 'legal'") as caught:
        client.generate("hi", model="legl")
    assert caught.value.error_code == "model_not_found"


def test_forgotten_adapter_is_not_answered_by_the_lone_model(roles, client, link):
    early = client.submit("sent before any worker", model="legal")
    link.call("XADD", link.keys["in"], "*", "id", "raw", "prompt", "hi", "model", "legal")
    roles.aggregator()
    roles.worker(engine := with_adapters())
    for handle in (early, client.handle("raw"), client.submit("hi", model="legal")):
        result = handle.result(60)
        assert (result.error_code, result.identity) == ("model_not_found", None)
        assert "'blockq:echo'" in result.error and "--alias" in result.error
    assert not engine.seen


def test_star_takes_any_name_but_an_adapters(roles, client):
    roles.aggregator()
    roles.worker(engine := with_adapters("acme/legal", aliases=("*",)))
    for name in ("somebody-elses", "acme/legal", "legal"):
        client.generate("hi", model=name)
    assert [request.model for request in engine.seen] == [None, "acme/legal", "acme/legal"]


def test_queue_has_the_names_of_all_its_present_workers(roles, link):
    stop = roles.worker(with_adapters("legal", aliases=("a",)))
    lacking = with_adapters(aliases=("b", "*"), model="/the/same/weights")
    roles.worker(lacking)
    catalog = read_catalog(link)
    assert (catalog.names, catalog.aliases) == (
        ["/the/same/weights", "legal"],
        ["b", "a", ECHO_MODEL],
    )
    assert catalog.adapter_for(Request(prompt="hi", model="a"), "", lacking.info.offer) is None
    with pytest.raises(InvalidRequest, match="the same --lora"):
        catalog.adapter_for(Request(prompt="hi", model="legal"), "", lacking.info.offer)
    stop()
    eventually(lambda: read_catalog(link).aliases == ["b"])
    assert read_catalog(link).names == ["/the/same/weights"]


def test_result_has_the_identity_that_the_catalog_gives(roles, client, link):
    roles.aggregator()
    identities = {ECHO_MODEL: "weights", "acme/legal": "weights+legal"}
    roles.worker(with_adapters("acme/legal", identities=identities, chat=False))
    asked = [{"prompt": "a"}, {"prompt": "a", "model": "legal"}, {"embed": "a"}]
    routes = [read_catalog(link).route(Request(**fields)) for fields in asked]
    results = list(client.map(asked))
    expected = ["weights", "weights+legal", "weights"]
    assert [each.identity for each in results] == [each.identity for each in routes] == expected
    assert routes[0].chat is False and "identity" not in results[0].to_dict()


def test_catalog_and_results_follow_a_replaced_model(roles, client, link):
    roles.aggregator()
    roles.worker(with_adapters("legal"))()
    waiting = [client.submit("hi", model=name) for name in (None, ECHO_MODEL)]
    roles.worker(model="blockq:echo/new", replace_model=True)
    unnamed, named = (handle.result(60) for handle in waiting)
    catalog = read_catalog(link)
    assert catalog.names == ["blockq:echo/new"]
    assert unnamed.identity == catalog.find("new").identity == "blockq:echo/new"
    assert named.error_code == "model_not_found"


def test_catalog_follows_the_same_weights_to_another_name(roles, link):
    roles.worker(with_adapters(model="/old"))()
    roles.worker(with_adapters("legal", model="/new"))
    assert read_catalog(link).names == ["/new", "legal"]


def test_every_model_of_a_plan_gets_the_aliases():
    plan = Plan.of(alias=["a", "*"]).serving(["first", "second"])
    given = [each["BLOCKQ_ALIAS"] for each in plan.worker_environments()]
    assert [EngineSettings(alias=each).aliases for each in given] == [("a", "*")] * 2


@pytest.mark.parametrize("alias", ["gpt-*", '[""]', "[1]", "legal"])
def test_alias_that_could_not_work_is_refused(alias):
    with pytest.raises(SetupError, match="--alias"):
        EngineSettings(alias=alias, lora="legal=folder")


def test_gateway_lists_the_model_and_its_adapters(roles, redis_url, queue):
    roles.worker(with_adapters("legal"))
    with Services(redis_url, queue) as services:
        assert [model.id for model in services.gateway().api().models.list()] == [
            ECHO_MODEL,
            "legal",
        ]
