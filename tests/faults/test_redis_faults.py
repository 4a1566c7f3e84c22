from contextlib import closing

import pytest

from blockq import Client, QueueFull
from tests.support.processes import Processes
from tests.support.proxy import LossyProxy
from tests.support.servers import eventually

TEXT = "one pause two"


def start_and_pause(client, link, processes):
    processes.aggregator()
    processes.worker(lease_seconds=2)
    handle = client.submit(TEXT, id="r", stream=True)
    eventually(lambda: link.call("XLEN", link.keys.out("r")) == 1)
    return handle


def test_restart_with_aof_loses_nothing_and_repeats_nothing(
    server, client, stranger, link, processes
):
    start_and_pause(client, link, processes)
    reader = stranger.handle("r").stream()
    assert next(reader) == "one"
    server.restart()
    processes.go()
    assert "".join(reader) == " pause two"
    assert client.generate("again").text == "again"
    assert processes.starts("r") == 1


@pytest.mark.parametrize("server", [()], indirect=True)
@pytest.mark.parametrize("loss", ["restart", "flushall"])
def test_after_redis_forgets_everything_no_client_hangs(
    server, client, stranger, link, processes, loss
):
    handle = start_and_pause(client, link, processes)
    server.restart() if loss == "restart" else server.admin.flushall()
    assert stranger.handle("r").result().error_code == "not_found"
    processes.go()
    assert handle.result().text == TEXT  # its sender still had it, and sent it again


def test_map_sends_again_what_redis_forgot(server, client, link, roles):
    roles.aggregator()
    stop_worker = roles.worker()
    prompts = [str(number) for number in range(3000)]

    def rows():
        yield from prompts[:1500]
        stop_worker()
        yield from prompts[1500:2900]
        server.admin.flushall()
        roles.worker()
        yield from prompts[2900:]

    assert [result.text for result in client.map(rows())] == prompts


def test_script_flush_goes_unnoticed(server, client, link, processes):
    handle = start_and_pause(client, link, processes)
    server.admin.script_flush()
    processes.go()
    assert "".join(handle.stream()) == TEXT
    assert client.generate("again").text == "again"


def test_dropped_replies_lose_nothing_and_double_nothing(server, queue, link, tmp_path):
    with (
        closing(LossyProxy(server.port, every=5)) as proxy,
        Processes(proxy.url, queue, tmp_path) as processes,
        Client(proxy.url, queue) as client,
    ):
        processes.aggregator("--block-size", "4")
        processes.worker(lease_seconds=30)
        handles = [client.submit(f"{number} b c", stream=True) for number in range(60)]
        assert ["".join(each.stream()) for each in handles] == [f"{n} b c" for n in range(60)]
    assert proxy.dropped > 10
    assert link.call("HMGET", link.keys["stats"], "sealed", "done") == [b"60", b"60"]


def test_reply_to_a_first_call_may_be_lost_too(server, queue, link):
    with closing(LossyProxy(server.port, every=2)) as proxy:
        for name in "abc":
            with Client(proxy.url, queue) as client:
                client.submit("x", id=name)
    assert proxy.dropped == 2
    assert link.call("XLEN", link.keys["in"]) == 3


def test_request_trimmed_off_the_inbox_gets_an_error_result(server, client, link, processes):
    client.submit("trimmed", id="r")
    client.submit("kept", id="s")
    server.admin.xtrim(link.keys["in"], maxlen=1, approximate=False)
    processes.aggregator()
    processes.worker()
    assert client.handle("s").result().text == "kept"
    eventually(lambda: server.admin.exists(link.keys.out("r")))
    assert client.handle("r").result().error_code == "lost"


def test_trimming_every_stream_harms_no_sealed_request(server, client, link, processes):
    processes.aggregator()
    client.submit("sealed", id="r")
    eventually(lambda: link.call("HLEN", link.keys["records"]))
    for key in server.admin.scan_iter(_type="stream"):
        server.admin.xtrim(key, maxlen=0, approximate=False)
    processes.worker()
    assert client.handle("r").result().text == "sealed"


@pytest.mark.parametrize("junk", [("SET", "junk"), ("XADD", "*", "a", "b")])
@pytest.mark.parametrize("watched", [True, False])
def test_result_key_that_holds_something_else_is_replaced(
    server, client, link, processes, junk, watched
):
    processes.aggregator()
    handles = [client.submit("a b", id=name, stream=name == "s") for name in "rst"]
    eventually(lambda: link.call("HLEN", link.keys["records"]) == 3)
    for name in "rs":
        link.call(junk[0], link.keys.out(name), *junk[1:])
    if watched:
        with pytest.raises(TimeoutError):
            handles[0].result(timeout=0.2)
    processes.worker()
    eventually(lambda: link.call("HLEN", link.keys["records"]) == 0)
    assert ["".join(handle.stream()) for handle in handles] == ["a b"] * 3


def test_at_maxmemory_producers_are_refused_and_the_queue_drains(server, client, link, processes):
    text = "word " * 200
    handles = [client.submit(text, max_tokens=2, stream=True) for _ in range(300)]
    server.admin.config_set("maxmemory", 1)
    with pytest.raises(QueueFull, match="maxmemory"):
        client.submit("one too many")
    assert handles.pop().cancel()
    processes.aggregator()
    processes.worker()
    assert {handle.result().text for handle in handles} == {"word word"}
    server.admin.config_set("maxmemory", 0)
    assert client.generate("room again").text == "room again"
