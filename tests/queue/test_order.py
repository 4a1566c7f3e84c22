"""What reaches the engine, in which blocks and in which order."""

import dataclasses
import threading

import msgspec
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from blockq import InvalidRequest
from blockq.protocol import codec
from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import Room
from blockq.worker.engine.echo import EchoEngine
from tests.support.servers import eventually


class Recorder(EchoEngine):
    """Takes one block at a time, and finishes nothing while `open` is clear."""

    def __init__(self, **info):
        super().__init__(EngineSettings())
        self.info = dataclasses.replace(self.info, **info)
        self.blocks, self.tasks, self.open = [], [], threading.Event()
        self.open.set()

    def add(self, block):
        self.blocks.append([echo.task.request.id for echo in block])
        self.tasks += [echo.task for echo in block]
        super().add(block)

    def step(self):
        return super().step() if self.open.wait(0.01) else []

    def room(self, priority):
        return Room(1 - self._line.waiting(priority).requests, 1 << 20)

    def order(self):
        return [request_id for block in self.blocks for request_id in block]


def sealed(link, count):
    eventually(lambda: link.call("HLEN", link.keys["records"]) == count)


def test_blocks_are_sorted_by_the_workers_tokens_not_by_characters(client, roles):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    engine = Recorder(tokenizer=tokenizer.to_str())
    roles.worker(engine)
    rows = {"3": "a a a", "1": "incomprehensibilities", "2": "a something"}
    handles = [client.submit(text, id=name) for name, text in rows.items()]
    handles.append(client.submit(messages=[{"role": "user", "content": "a a a a"}], id="4"))
    roles.aggregator(block_size=2)
    assert all(handle.result().status == "done" for handle in handles)
    assert engine.blocks == [["1", "2"], ["3", "4"]]
    assert [task.token_ids for task in engine.tasks] == [[0], [1, 0], [1, 1, 1], None]


def test_long_prompt_is_overtaken_by_less_than_one_buffer(client, link, roles):
    client.submit("long " * 100, id="long")
    for number in range(40):
        client.submit("short", id=str(number))
    roles.aggregator(buffer_size=8, block_size=2)
    sealed(link, 41)
    roles.worker(engine := Recorder())
    client.handle("long").result()
    assert engine.order().index("long") == 7


def test_requests_that_already_wait_are_sorted_together_whatever_the_window(client, link, roles):
    for number in range(600):
        client.submit("word" * (600 - number), id=str(number))
    roles.aggregator(window_ms=0)
    sealed(link, 600)
    roles.worker(engine := Recorder())
    client.handle("0").result()
    assert engine.order() == [str(number) for number in reversed(range(600))]


def test_lone_request_does_not_wait_for_the_window_when_a_worker_is_idle(client, roles):
    roles.aggregator(window_ms=3_600_000)
    roles.worker()
    assert [client.generate(text).text for text in "abc"] == list("abc")


def test_interactive_requests_pass_a_backlog_and_the_window(client, link, roles):
    roles.worker(engine := Recorder())
    engine.open.clear()
    for number in range(20):
        client.submit("x", id=f"bulk{number}", priority="bulk")
    roles.aggregator(window_ms=3_600_000, buffer_size=20, block_size=2)
    eventually(lambda: engine.blocks)
    link.call("XADD", link.keys["in"], "*", "id", "chat", "prompt", "x", "priority", "interactive")
    eventually(lambda: "chat" in engine.order())
    assert engine.order() == ["bulk0", "bulk1", "chat"]


def test_tenants_share_tokens_however_much_each_has_sent(client, link, roles):
    for number in range(40):
        client.submit("word " * 20, id=f"big{number}", tenant="big", max_tokens=20)
    roles.aggregator(block_size=1)
    sealed(link, 40)
    for number in range(12):
        client.submit("word " * 5, id=f"small{number}", tenant="small guy", max_tokens=5)
    sealed(link, 52)
    roles.worker(engine := Recorder())
    client.handle("small11").result()
    assert 2 <= engine.order().index("small11") - 11 <= 5


def test_static_worker_waits_for_a_full_batch_or_a_flush(client, link, roles):
    roles.aggregator(block_size=3, window_ms=0)
    engine = Recorder()
    roles.worker(engine, batching="static")
    handles = []
    for name in "abcd":
        handles.append(client.submit("x", id=name))
        eventually(lambda: link.call("HGET", link.keys["stats"], "blocks") == b"%d" % len(handles))
    handles[2].result()
    with pytest.raises(TimeoutError):
        handles[3].result(timeout=0.3)
    client.flush()
    handles[3].result()
    assert engine.blocks == [["a", "b", "c"], ["d"]]
    assert [result.text for result in client.map("wxyz"[at] for at in range(4))] == list("wxyz")


def test_request_past_its_timeout_expires_without_the_model(client, roles):
    roles.aggregator()
    result = client.submit("x", timeout=0.05, metadata="m").result()
    assert (result.status, result.error_code, result.metadata) == ("expired", "expired", "m")
    roles.worker(engine := Recorder())
    client.generate("y", id="later")
    assert engine.order() == ["later"]


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_request_that_ends_in_the_engine_is_taken_out_of_it(client, link, roles, status):
    roles.aggregator()
    roles.worker(engine := Recorder())
    engine.open.clear()
    handle = client.submit("x", timeout=2 if status == "expired" else None)
    if status == "cancelled":
        eventually(engine.busy)
        handle.cancel()
    assert handle.result().status == status
    eventually(lambda: not engine.busy() and not link.call("EXISTS", link.keys["holders"]))


def test_accepted_requests_keep_the_named_prompt_that_they_had(client, link, roles):
    client.add_prompt("p", "old ")
    client.submit("1", id="sent", prefix="p")
    link.call("XADD", link.keys["in"], "*", "id", "raw", "prompt", "2", "prefix", "p")
    client.add_prompt("p", "new ")
    client.submit("3", id="later", prefix="p")
    assert client.list_prompts() == {"p": "new "}
    assert client.remove_prompt("p")
    assert not client.remove_prompt("p")
    with pytest.raises(InvalidRequest, match="no such named prompt"):
        client.submit("4", prefix="p")
    link.call("XADD", link.keys["in"], "*", "id", "late", "prompt", "5", "prefix", "p")
    roles.aggregator()
    roles.worker()
    results = [client.handle(name).result() for name in ("sent", "raw", "later", "late")]
    assert [result.text for result in results] == ["old 1", "old 2", "new 3", ""]
    assert results[3].error_code == "unknown_prefix"
    eventually(lambda: not link.call("EXISTS", link.keys["prompt_texts"]))


def test_worker_with_another_model_is_refused_while_the_queue_is_in_use(client, roles):
    stop = roles.worker()
    with pytest.raises(SetupError, match=r"serves the model 'blockq:echo'.*stop its workers"):
        roles.worker(Recorder(model="other", identity="other"))
    stop()
    handle = client.submit("meant for the first")
    with pytest.raises(SetupError, match="--replace-model"):
        roles.worker(Recorder(model="other", identity="other"))
    handle.cancel()
    roles.worker(Recorder(model="other", identity="other"))


def test_slow_preparation_holds_up_no_other_priority(client, roles):
    reached, go = threading.Event(), threading.Event()

    class Slow(EchoEngine):
        def prepare(self, task):
            if task.request.priority == "bulk":
                reached.set()
                go.wait()
            return super().prepare(task)

    roles.aggregator()
    roles.worker(Slow(EngineSettings()))
    heavy = client.submit("heavy", priority="bulk")
    assert reached.wait(60)
    for priority in ("interactive", "normal"):
        assert client.generate("quick", priority=priority).text == "quick"
    go.set()
    assert heavy.result().text == "heavy"


def test_worker_refuses_a_field_of_a_later_release(client, link, roles):
    roles.aggregator()
    handle = client.submit("x", id="new", metadata=7)
    payload = eventually(lambda: link.call("HGET", link.keys["requests"], "new"))
    sealed = msgspec.msgpack.decode(payload)
    sealed[1]["colour"] = "red"
    link.call("HSET", link.keys["requests"], "new", codec.encode_sealed(sealed))
    roles.worker()
    result = handle.result()
    assert (result.error_code, result.metadata) == ("unknown_field", 7)
    assert "'colour'" in result.error and "upgrade" in result.error
