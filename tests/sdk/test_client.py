import asyncio
import itertools
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockq import AsyncClient, Client, InvalidRequest, QueueFull, RequestFailed, Unavailable
from blockq.protocol.errors import BlockqError, SetupError
from tests.support.servers import eventually, free_port


def test_generate_gives_the_text_with_counts_times_and_metadata(client, echo_pipeline):
    result = client.generate("one two three", max_tokens=2, metadata={"row": [1, "é"]})
    assert (result.status, result.text, result.finish_reason) == ("done", "one two", "length")
    assert (result.prompt_tokens, result.completion_tokens) == (3, 2)
    assert 0 <= result.queue_ms <= result.first_token_ms <= result.total_ms
    assert result.metadata == {"row": [1, "é"]}


def test_generate_raises_when_the_request_fails(client, echo_pipeline):
    with pytest.raises(RequestFailed, match="labels") as failure:
        client.generate("x", labels=["a"])
    assert failure.value.result.error_code == "unsupported"


@pytest.mark.parametrize(("stream", "pieces"), [(True, ["a", " b", " c"]), (False, ["a b c"])])
def test_stream_gives_the_whole_text_each_time(client, echo_pipeline, stream, pieces):
    handle = client.submit("a b c", stream=stream, n=2)
    assert list(handle.stream()) == pieces
    assert list(handle.stream()) == pieces
    assert [choice["text"] for choice in handle.result().choices] == ["a b c"] * 2


def test_handle_works_from_its_id_in_another_process(client, redis_url, queue, echo_pipeline):
    handle = client.submit("over here")
    program = (
        "import sys, blockq; print(blockq.Client(*sys.argv[1:3]).handle(sys.argv[3]).result().text)"
        "; assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", program, redis_url, queue, handle.id])
    assert output == b"over here\n"


def test_map_keeps_the_order_and_turns_bad_rows_into_results(client, echo_pipeline):
    rows = ["a b c", {"prompt": "d e", "max_tokens": 1}, {"id": "x", "promt": "?"}, 7, "f"]
    results = list(client.map(rows, max_tokens=2))
    assert [result.text for result in results] == ["a b", "d", "", "", "f"]
    assert (results[2].id, results[2].error_code) == ("x", "unknown_field")
    assert results[3].status == "error"


def test_map_reads_only_so_far_ahead_and_cancels_what_is_abandoned(client, link, roles):
    roles.aggregator()
    stop_worker = roles.worker()
    numbers = itertools.count()
    results = client.map(str(number) for number in numbers)
    assert [r.text for r in itertools.islice(results, 6000)] == [str(n) for n in range(6000)]
    stop_worker()
    results.close()
    assert next(numbers) <= 6000 + 4096
    assert link.call("HLEN", link.keys["records"]) == link.call("XLEN", link.keys["in"]) == 0


def test_closing_the_client_ends_a_map_that_waits(client, link):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(list, client.map(iter(["never answered"])))
        eventually(lambda: link.call("XLEN", link.keys["in"]))
        client.close()
        with pytest.raises(BlockqError, match="closed"):
            waiting.result(timeout=60)


def test_map_waits_for_room_in_a_full_queue(client, roles):
    roles.aggregator(max_backlog=10)
    roles.worker()
    prompts = [str(number) for number in range(100)]
    assert [result.text for result in client.map(prompts)] == prompts


def test_submit_is_refused_past_the_backlog_limit(client, roles):
    roles.aggregator(max_backlog=1)
    client.submit("fits")
    with pytest.raises(QueueFull, match="max-backlog"):
        client.submit("does not")


def test_same_id_and_content_is_one_job_at_every_stage(client, link, roles):
    def check():
        client.submit("same", id="r", temperature=0)
        client.submit("same", id="r", temperature=0.0, max_tokens=256)
        with pytest.raises(InvalidRequest, match="'id'") as refusal:
            client.submit("other", id="r")
        assert refusal.value.error_code == "id_conflict"

    check()
    roles.aggregator()
    eventually(lambda: link.call("HLEN", link.keys["records"]))
    check()
    roles.worker()
    assert client.handle("r").result().text == "same"
    check()
    assert link.call("HGET", link.keys["stats"], "sealed") == b"1"


@pytest.mark.parametrize("stage", ["raw", "sent", "sealed"])
def test_cancel_ends_a_waiting_request(client, link, roles, stage):
    if stage == "raw":
        link.call("XADD", link.keys["in"], "*", "id", "r", "prompt", "x", "metadata", "mine")
    else:
        client.submit("x", id="r", metadata="mine")
    if stage == "sealed":
        roles.aggregator()
        eventually(lambda: link.call("HLEN", link.keys["records"]))
    assert client.handle("r").cancel()
    assert not client.handle("r").cancel()
    roles.aggregator()
    roles.worker()
    client.generate("after it")
    result = client.handle("r").result()
    assert (result.status, result.metadata) == ("cancelled", "mine")
    assert link.call("HGET", link.keys["stats"], "done") == b"1"
    with pytest.raises(RequestFailed):
        list(client.handle("r").stream())


def test_timeout_names_the_missing_role_and_leaves_the_request_running(client, roles, caplog):
    handle = client.submit("later")
    with pytest.raises(TimeoutError, match="no worker and no aggregator"):
        handle.result(timeout=0.01)
    roles.aggregator()
    with ThreadPoolExecutor() as pool, caplog.at_level(logging.WARNING):
        waiting = pool.submit(handle.result)
        eventually(lambda: "has no worker; start `blockq worker`" in caplog.text)
        roles.worker()
        assert waiting.result().text == "later"
    assert client.handle(handle.id).result(timeout=0).text == "later"


def test_wait_on_an_unknown_id_ends(client):
    assert client.handle("never sent").result().error_code == "not_found"


def test_200_threads_wait_at_once(client, link, roles):
    roles.aggregator()
    prompts = [f"number {number}" for number in range(200)]
    with ThreadPoolExecutor(200) as pool:
        results = pool.map(client.generate, prompts)
        eventually(lambda: link.call("HLEN", link.keys["records"]) == 200)
        roles.worker()
        assert [result.text for result in results] == prompts


def test_async_client_mirrors_the_client(redis_url, queue, roles):
    async def rows():
        for text in "xyz":
            yield text

    async def main():
        async with AsyncClient(redis_url, queue) as client:
            doomed = await client.submit("never")
            with pytest.raises(TimeoutError):
                await doomed.result(timeout=0.01)
            assert await client.handle(doomed.id).cancel()
            assert (await doomed.result()).status == "cancelled"
            roles.aggregator()
            roles.worker()
            many = await asyncio.gather(*(client.generate(str(n)) for n in range(1000)))
            assert [result.text for result in many] == [str(n) for n in range(1000)]
            await client.add_prompt("p", "a ")
            handle = await client.submit("b", prefix="p", stream=True)
            assert [piece async for piece in handle.stream()] == ["a", " b"]
            assert [result.text async for result in client.map(rows())] == ["x", "y", "z"]
            assert [result.text async for result in client.map(["u", "v"])] == ["u", "v"]

    asyncio.run(main())


def test_wrong_address_fails_at_once_and_keeps_the_password_secret():
    with pytest.raises(Unavailable) as failure:
        Client(f"redis://:hunter2@127.0.0.1:{free_port()}").submit("x")
    assert "127.0.0.1" in str(failure.value)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    "url", ["localhost:6379", "redis://:hunter2/x@127.0.0.1", "redis://127.0.0.1?hunter2=1"]
)
def test_bad_url_is_refused_without_repeating_it(url):
    with pytest.raises(SetupError, match="URL") as failure:
        Client(url)
    assert "hunter2" not in str(failure.value)
