"""No Docker engine is needed: each service's own command runs as a process."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest

from blockq.cli import load
from blockq.settings.http import GatewaySettings
from blockq.store.durability import risks, server_info
from blockq.store.link import Link
from tests.support.programs import require
from tests.support.servers import RedisServer, eventually, free_port

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    empty = tmp_path_factory.mktemp("compose")  # so that a developer's .env plays no part
    command = [require("docker-compose"), "-f", ROOT / "docker-compose.yml", "--profile", "*"]
    command += ["--project-directory", empty, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], "BLOCKQ_MODEL": "blockq:echo"}
    environment["EMBEDDER"] = "blockq:echo/embedder"
    return json.loads(subprocess.check_output(command, env=environment))["services"]


def test_every_service_has_a_health_check_and_only_loopback_ports(services):
    assert all(service["healthcheck"]["test"][0] == "CMD" for service in services.values())
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3
    assert not {"ports", "container_name"} & services["worker"].keys()  # either prevents --scale


def test_gateway_starts_without_keys_on_its_containers_address(services, monkeypatch):
    for name, value in services["gateway"]["environment"].items():
        monkeypatch.setenv(name, value)
    name, *words = services["gateway"]["command"]
    settings = load(name)[1].parse(words).read(GatewaySettings)
    assert (settings.host, settings.api_keys) == ("0.0.0.0", None)
    settings.check_exposure()


def test_services_of_every_profile_call_real_commands_in_real_stages(services):
    stages = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    ours = [service for service in services.values() if "build" in service]
    assert len(ours) == 7
    assert not any("image" in service for service in ours)  # a shared tag can't be built at once
    for service in ours:
        name, *words = service["command"]
        load(name)[1].parse(words)
        (stage,) = (
            each for each in stages if each.startswith(f"base AS {service['build']['target']}")
        )
        assert stage.split()[-2:] == ["USER", "10001"]


def test_job_store_is_a_volume_that_the_images_user_owns(services):
    (volume,), store = (
        services["jobs"]["volumes"],
        services["jobs"]["environment"]["BLOCKQ_JOB_STORE"],
    )
    assert (volume["type"], volume["source"], volume["target"]) == ("volume", "jobs", store)
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    assert any(store in line.split() for line in lines if "install -d -o blockq" in line)


def test_vllm_can_split_the_default_models_nine_heads(services):
    command = services["worker-gpu"]["command"]
    assert 9 % int(command[command.index("--tensor-parallel") + 1]) == 0


def test_services_answer_a_request_and_their_health_checks_can_fail(
    services, start, command, tmp_path, monkeypatch
):
    roles = [services[name] for name in ("aggregator", "worker", "embedder", "gateway", "jobs")]
    port = free_port()
    with RedisServer(tmp_path / "redis", *services["redis"]["command"][1:]) as server:
        # In place of the container network.
        here = {"BLOCKQ_REDIS": server.url, "BLOCKQ_HOST": "127.0.0.1", "BLOCKQ_PORT": str(port)}
        here["BLOCKQ_CORES_FILE"] = str(tmp_path / "cores")
        here["BLOCKQ_JOB_STORE"] = str(tmp_path / "jobs")

        def healthy(service):
            with monkeypatch.context() as patch:
                for name, value in (service["environment"] | here).items():
                    patch.setenv(name, value)
                return command(*service["healthcheck"]["test"][2:]).status == 0

        def redis_is_healthy():
            program, *words = services["redis"]["healthcheck"]["test"][1:]
            check = [require(program), "-p", str(server.port), *words]
            return subprocess.run(check, capture_output=True).returncode == 0

        assert redis_is_healthy() and risks(server_info(Link(server.url))) == []
        assert not any(map(healthy, roles))
        processes = [
            start(*role["command"], env=os.environ | role["environment"] | here) for role in roles
        ]
        eventually(lambda: all(map(healthy, roles)))
        address, headers = f"http://127.0.0.1:{port}", {"Host": "gateway:8000"}
        reply = httpx.post(f"{address}/v1/completions", json={"prompt": "hi"}, timeout=60)
        assert reply.json()["choices"][0]["text"] == "hi"
        body = {"input": "hi", "model": "blockq:echo/embedder"}
        eventually(lambda: len(httpx.get(f"{address}/v1/models", timeout=60).json()["data"]) == 2)
        reply = httpx.post(f"{address}/v1/embeddings", json=body, timeout=60)
        assert reply.json()["model"] == "blockq:echo/embedder"
        assert httpx.get(f"{address}/metrics", headers=headers, timeout=60).status_code == 200
        for process in processes:
            process.terminate()
        assert [process.wait() for process in processes] == [0] * 5
        eventually(lambda: not any(map(healthy, roles)))
    assert not redis_is_healthy()
