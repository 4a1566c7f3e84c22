"""`map` and `generate` with `chat`, `system` and `resume`."""

import asyncio
from itertools import islice

import pytest

from blockq import AsyncClient, InvalidRequest
from tests.support.servers import eventually

CHAT = [{"role": "system", "content": "@Be brief"}, {"role": "user", "content": "a"}]


@pytest.fixture(params=["sync", "async"])
def call(request, client, redis_url, queue):
    """Calls a method of either client, and makes a list of what `map` gives."""

    async def call_async(name, *arguments, **options):
        async with AsyncClient(redis_url, queue) as own:
            given = getattr(own, name)(*arguments, **options)
            return [each async for each in given] if name == "map" else await given

    def either(name, *arguments, **options):
        if request.param == "async":
            return asyncio.run(call_async(name, *arguments, **options))
        given = getattr(client, name)(*arguments, **options)
        return list(given) if name == "map" else given

    return either


def test_chat_and_system_make_a_conversation(call, engine):
    call("generate", "a", system="@Be brief")
    call("map", ["a", {"messages": CHAT[1:]}], system="@Be brief", reasoning_effort="none")
    call("generate", "a", chat=True)
    call("map", ["a"], chat=True)
    assert [each.messages for each in engine.requests] == [CHAT] * 3 + [CHAT[1:]] * 2
    for wrong in ({"chat": False, "system": "s"}, {"system": 5}, {"chat": "yes"}):
        with pytest.raises(InvalidRequest, match=r"system|chat"):
            call("map", ["a"], **wrong)


@pytest.mark.parametrize("kind", [list, iter])
def test_resumed_map_repeats_no_finished_row(call, engine, link, kind):
    rows = ["a", "a", {"prompt": "b", "id": "mine", "metadata": 1}, 5]
    first = call("map", kind(rows), resume="kept")
    again = call("map", kind([*rows, "c"]), resume="kept")
    assert again[:4] == first and (first[2].id, first[2].metadata) == ("mine", 1)
    assert [each.text for each in again] == ["a", "a", "b", "", "c"]
    assert sorted(engine.prompts) == ["a", "a", "b", "c"]
    assert not link.call("KEYS", link.keys.out("*"))


def test_rows_of_a_map_that_was_left_go_on_for_the_next_call(client, engine):
    engine.holding = True
    results = client.map(["a", "slow"], resume="kept")
    assert [each.text for each in islice(results, 1)] == ["a"]
    eventually(lambda: engine.held)
    results.close()
    engine.holding = False
    assert [each.text for each in client.map(["a", "slow"], resume="kept")] == ["a", "slow"]
    assert len(engine.prompts) == 2
