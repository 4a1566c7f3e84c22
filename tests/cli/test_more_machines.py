"""`up` for other machines, which are played by processes that know only what it prints."""

import os
import shlex
import socket
import stat
import sys
from contextlib import closing
from pathlib import Path

import pytest

from blockq import Client
from blockq.protocol.errors import SetupError
from blockq.settings.engine import ECHO_MODEL
from blockq.settings.folders import running_up_url, socket_url
from blockq.settings.queue import OpenRedisSettings
from blockq.store.link import Link
from blockq.supervisor.open_redis import join_commands
from blockq.supervisor.plan import Plan
from blockq.supervisor.redis_server import RedisServer
from tests.cli.shell import children


def test_printed_command_joins_a_worker_and_local_clients_need_no_password(start, tmp_path):
    flags = ("--model", ECHO_MODEL, "--port", 0, "--workers", 0, "--log-level", "debug")
    up = start("up", *flags, "--data-dir", "its data", "--open-redis", "127.0.0.1:0")
    ready = up.ready()
    remark, join = up.stdout.readline(), up.stdout.readline()
    elsewhere = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path)}
    start("-c", join.replace(" blockq ", " exec blockq "), program=["sh"], env=elsewhere)
    with Client() as found, Client(ready[1]) as told:
        assert [each.submit("hi").result(60).text for each in (found, told)] == ["hi", "hi"]

    folder = Path("its data/redis")
    password, url = ((folder / name).read_text().strip() for name in ("password", "redis.url"))
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.glob("[pr]*")} == {0o600}
    for wrong in (url.replace(f":{password}@", ""), url.replace(password, "guess")):
        with closing(Link(wrong)) as link, pytest.raises(SetupError, match="password"):
            link.touch()
    with closing(Link(url)) as link, pytest.raises(SetupError, match="no permissions"):
        link.call("CONFIG", "GET", "dir")
    commands = children(up.pid).values()
    up.terminate()
    assert up.wait() == 0
    assert password not in " ".join([*ready, remark, join, *commands, up.stdout.read(), up.err])


def test_password_is_kept_and_a_weak_one_is_refused():
    def url_after_start(open_on):
        with closing(RedisServer("data", open_on)) as server:
            file = server.folder / "redis.url"
            return file.read_text().rpartition(":")[0] if file.exists() else None

    first = url_after_start(("127.0.0.1", 0))
    assert len(first) == len("redis://:@127.0.0.1") + 64
    assert url_after_start(None) is None
    assert url_after_start(("127.0.0.1", 0)) == first
    Path("data/redis/password").write_text("\n")
    with pytest.raises(SetupError, match="fewer than 32 characters"):
        url_after_start(("127.0.0.1", 0))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("0.0.0.0", ("0.0.0.0", 6379)),
        ("node:7000", ("node", 7000)),
        ("::", ("::", 6379)),
        ("[::1]:0", ("::1", 0)),
    ],
)
def test_address_to_open(given, meant):
    assert OpenRedisSettings(open_redis=given).host_and_port == meant


def test_what_cannot_be_opened_is_refused(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in [
            (["6380"], "takes an address"),
            (["redis://:hunter2@127.0.0.1"], "takes an address"),
            ([f"127.0.0.1:{taken.getsockname()[1]}"], "change --open-redis"),
            (["127.0.0.1", "--redis", "unix:///none"], "cannot go with --redis"),
        ]:
            outcome = command("up", "--port", 0, "--open-redis", *words)
            assert outcome.status == 2 and message in outcome.err and "hunter2" not in outcome.err


def test_each_model_has_its_command_with_what_decides_its_answers():
    Path("my model").mkdir()
    plan = Plan.of(queue="night", dtype="float32", threads=3, lora={"a": "org/a"})
    first, second = map(shlex.split, join_commands(plan.serving(["my model", "org/b"]), "URL"))
    start = ["BLOCKQ_REDIS=URL", "blockq", "worker", "--model"]
    queue, dtype = ["--queue", "night"], ["--dtype", "float32"]
    assert first == [*start, os.path.abspath("my model"), *queue, "--lora", "a=org/a", *dtype]
    assert second == [*start, "org/b", "--extra-model", *queue, *dtype]


def test_client_finds_the_only_running_up_and_does_not_guess_among_several():
    with (
        closing(RedisServer("a")) as a,
        closing(RedisServer("b")) as b,
        socket.socket(socket.AF_UNIX) as first,
        socket.socket(socket.AF_UNIX) as second,
    ):
        a.announce()
        b.announce()
        assert running_up_url() is None
        first.bind(str(a.socket))
        first.listen()
        assert running_up_url() == socket_url(a.socket)
        second.bind(str(b.socket))
        second.listen()
        with pytest.raises(SetupError, match="several `blockq up` are running"):
            running_up_url()
