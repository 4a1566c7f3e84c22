import subprocess
from contextlib import ExitStack

import pytest

from blockq import Client
from blockq.protocol.errors import SetupError
from tests.support.processes import Processes
from tests.support.programs import require
from tests.support.servers import RedisServer, eventually, free_port

PROMPTS = [f"prompt {number}" for number in range(2000)]


def start_roles(stack, url, queue, folder):
    processes = stack.enter_context(Processes(url, queue, folder))
    for _ in range(2):
        processes.aggregator()
    for _ in range(3):
        processes.worker(lease_seconds=5)
    return processes


def test_cluster_serves_a_queue_from_any_node_and_while_its_slot_moves(tmp_path):
    with ExitStack() as stack:
        nodes = []
        for number, slots in enumerate([(0, 5000), (11001, 16383), (5001, 11000)]):
            bus = free_port()
            options = ("--cluster-enabled", "yes", "--cluster-port", str(bus))
            nodes.append(stack.enter_context(RedisServer(tmp_path / str(number), *options)))
            nodes[-1].admin.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            nodes[-1].admin.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            nodes[0].admin.execute_command("CLUSTER MEET", "127.0.0.1", nodes[-1].port, bus)
        eventually(lambda: all(n.admin.cluster("info")["cluster_state"] == "ok" for n in nodes))
        slot = nodes[0].admin.execute_command("CLUSTER KEYSLOT", "default")
        assert 5000 < slot <= 11000  # so nobody below is given the right node
        processes = start_roles(stack, nodes[0].url, "default", tmp_path)
        client = stack.enter_context(Client(nodes[1].url))
        assert [result.text for result in client.map(PROMPTS)] == PROMPTS

        handle = client.submit("one pause two", stream=True)
        reader = handle.stream()
        assert next(reader) == "one"
        source, target = nodes[2].admin, nodes[0].admin
        source_id, target_id = (node.execute_command("CLUSTER MYID") for node in (source, target))
        target.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
        source.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.execute_command("CLUSTER GETKEYSINSLOT", slot, 500):
            source.migrate("127.0.0.1", nodes[0].port, keys, 0, 5000)
        for node in nodes:
            node.admin.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
        processes.go()
        assert "".join(reader) == " pause two"
        assert [result.text for result in client.map(PROMPTS)] == PROMPTS
        assert "Traceback" not in processes.log.read_text()


def test_sentinel_failover_loses_no_replicated_request(tmp_path):
    with ExitStack() as stack:
        no_delay = ("--repl-diskless-sync-delay", "0")
        master = stack.enter_context(RedisServer(tmp_path / "master", *no_delay))
        follow = ("--replicaof", "127.0.0.1", str(master.port))
        replica = stack.enter_context(RedisServer(tmp_path / "replica", *follow))
        eventually(lambda: replica.admin.info()["master_link_status"] == "up")
        config = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
        )
        sentinel = stack.enter_context(RedisServer(tmp_path / "s", "--sentinel", config=config))
        eventually(lambda: sentinel.admin.sentinel_slaves("main"))
        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main"
        processes = start_roles(stack, url, "default", tmp_path)
        careful = stack.enter_context(Client(url, replicas=1))
        ids = [careful.submit(f"{n} pause end", stream=True).id for n in range(30)]

        def rows():
            yield from PROMPTS[:1500]
            master.kill()
            yield from PROMPTS[1500:]

        client = stack.enter_context(Client(url))
        assert [result.text for result in client.map(rows())] == PROMPTS
        processes.go()
        texts = ["".join(client.handle(each).stream()) for each in ids]
        assert texts == [f"{number} pause end" for number in range(30)]
        assert replica.admin.info()["role"] == "master"
        assert "Traceback" not in processes.log.read_text()


def test_tls_and_an_acl_user_work_and_the_password_stays_out_of_logs(tmp_path):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    command = [require("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    config = (
        f"tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no\n"
        "requirepass other\nuser app on >hunter2/@ ~blockq:* +@all -@dangerous\n"
    )
    with RedisServer(tmp_path / "redis", config=config) as server:
        url = f"rediss://app:hunter2%2F%40@127.0.0.1:{port}"
        trusting = f"{url}?ssl_ca_certs={certificate}"
        with Processes(trusting, "default", tmp_path) as processes, Client(trusting) as client:
            processes.aggregator()
            processes.worker()
            assert client.generate("safe").text == "safe"
            server.restart()
            assert client.generate("again").text == "again"
        assert "cannot reach Redis" in processes.log.read_text()
        assert "hunter2" not in processes.log.read_text()
        with Client(f"redis://:other@127.0.0.1:{server.port}") as client:
            assert client.list_prompts() == {}
        wrong = {url: "cannot trust", trusting.replace("%2F", ""): "refused", server.url: "refused"}
        for each, cause in wrong.items():
            with pytest.raises(SetupError, match=cause) as failure:
                Client(each).submit("x")
            assert "hunter2" not in str(failure.value)
