"""The manifests, as far as they can be checked with no cluster."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from blockq import cli
from blockq.protocol.errors import SetupError
from blockq.settings.engine import ECHO_MODEL
from blockq.settings.http import GatewaySettings
from blockq.settings.variables import variable
from blockq.store.keys import Keys
from blockq.store.queue.roster import live_workers
from tests.support.servers import eventually

FOLDER = Path(__file__).parents[2] / "deploy" / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
CONFIG = dict(pair.split("=", 1) for pair in KUSTOMIZATION["configMapGenerator"][0]["literals"])
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for name in KUSTOMIZATION["resources"]
    for each in yaml.safe_load_all((FOLDER / name).read_text())
}
ROLES = {
    name: each["spec"]["template"]["spec"]["containers"][0]
    for (kind, name), each in OBJECTS.items()
    if kind == "Deployment"
}
SCALING = OBJECTS["ScaledObject", "worker"]["spec"]


def parse(words):
    _, parser = cli.load(words[0])
    arguments = parser.parse(words[1:])
    for group in parser.settings:
        arguments.read(group)
    return {variable(each.name) for group in parser.settings for each in fields(group)}


def test_objects_follow_the_schemas_of_kubernetes():
    assert {path.name for path in FOLDER.iterdir()} == {
        "kustomization.yaml",
        *KUSTOMIZATION["resources"],
    }
    for each in OBJECTS.values():
        if not each["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(each, "1.34", strict=True)


@pytest.mark.parametrize("role", ["aggregator", "worker", "gateway", "jobs"])
def test_command_line_accepts_the_arguments_variables_and_probe(role, monkeypatch):
    container = ROLES[role]
    own = {each["name"]: each["value"] for each in container.get("env", ())}
    for name, text in (CONFIG | own).items():
        monkeypatch.setenv(name, text)
    taken = parse(container["args"])
    assert set(own) <= taken | {"XDG_STATE_HOME"}  # which names the state folder
    assert set(CONFIG) <= parse(["worker"]) | parse(["jobs"])
    if probe := container["readinessProbe"].get("exec"):
        assert probe["command"] == ["blockq", "health", container["args"][0]]
        parse(probe["command"][1:])


def test_gateway_starts_with_the_keys_of_its_secret_and_not_without(monkeypatch):
    container = ROLES["gateway"]
    assert {"secretRef": {"name": "blockq-gateway"}} in container["envFrom"]
    for name, text in (CONFIG | {each["name"]: each["value"] for each in container["env"]}).items():
        monkeypatch.setenv(name, text)
    arguments = cli.load("serve")[1].parse(container["args"][1:])
    monkeypatch.setenv("BLOCKQ_API_KEYS", "")
    with pytest.raises(SetupError, match="BLOCKQ_API_KEYS"):
        arguments.read(GatewaySettings).check_exposure()
    monkeypatch.setenv("BLOCKQ_API_KEYS", "key")
    arguments.read(GatewaySettings).check_exposure()


def test_runners_share_one_volume_that_holds_the_job_store():
    template = OBJECTS["Deployment", "jobs"]["spec"]["template"]
    (mount,), (volume,) = ROLES["jobs"]["volumeMounts"], template["spec"]["volumes"]
    assert Path(CONFIG["BLOCKQ_JOB_STORE"]).is_relative_to(mount["mountPath"])
    assert mount["name"] == volume["name"]
    assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in OBJECTS
    ((together,),) = template["spec"]["affinity"]["podAffinity"].values()
    assert together["labelSelector"]["matchLabels"] == template["metadata"]["labels"]


def test_services_and_the_scaler_point_at_what_there_is():
    for name, kind in (("gateway", "Deployment"), ("redis", "StatefulSet")):
        service, pod = OBJECTS["Service", name]["spec"], OBJECTS[kind, name]["spec"]["template"]
        assert service["selector"] == pod["metadata"]["labels"]
        (port,) = pod["spec"]["containers"][0]["ports"]
        assert service["ports"][0]["port"] == port["containerPort"]
    assert "replicas" not in OBJECTS["Deployment", SCALING["scaleTargetRef"]["name"]]["spec"]
    (trigger,) = SCALING["triggers"]
    assert ("TriggerAuthentication", trigger["authenticationRef"]["name"]) in OBJECTS
    assert trigger["metadata"]["address"] == f"redis.{KUSTOMIZATION['namespace']}.svc:6379"


def test_scaler_sees_work_with_no_worker_and_none_once_it_is_done(client, link, monkeypatch):
    @contextmanager
    def pod(role):
        command = [sys.executable, "-m", "blockq", *ROLES[role]["args"]]
        with subprocess.Popen(command) as process:
            try:
                yield
            finally:
                process.terminate()
        assert process.returncode == 0

    here = {"BLOCKQ_REDIS": link.address.shown, "BLOCKQ_QUEUE": link.keys.queue}
    for name, text in (CONFIG | here | {"BLOCKQ_MODEL": ECHO_MODEL}).items():
        monkeypatch.setenv(name, text)
    watched = SCALING["triggers"][0]["metadata"]["listName"]
    key = watched.replace(Keys(CONFIG["BLOCKQ_QUEUE"]).prefix, link.keys.prefix)
    handles = [client.submit("hi", priority=each) for each in ("interactive", "normal", "bulk")]
    with pod("aggregator"):
        eventually(lambda: link.call("HLEN", key) == 3)
        with pod("worker"):
            assert [handle.result(60).text for handle in handles] == ["hi"] * 3
            assert link.call("HLEN", key) == 0
    assert live_workers(link) == []
