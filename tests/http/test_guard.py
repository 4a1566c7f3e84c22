import socket
import threading

import openai
import pytest

from blockq.producer.gateway.guard import Guard, parse_keys
from blockq.producer.gateway.server import run_gateway
from blockq.protocol.errors import SetupError
from blockq.settings.http import GatewaySettings
from blockq.settings.queue import QueueSettings
from tests.cli.conftest import command  # noqa: F401
from tests.http.services import CHAT, await_batch, row, start_batch, user

KEYS = "ann:key-a, bob:key-b"


def test_keys_guard_all_but_health(services):
    http = services.gateway(api_keys=KEYS).http
    assert http.get("/health").status_code == 200
    for path in ("/", "/metrics", "/v1/models", "/v1/files", "/v1/batches", "/health/", "/other"):
        for headers in ({}, {"authorization": "Bearer ann"}, {"authorization": "Basic !"}):
            reply = http.get(path, headers=headers)
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert http.get("/").headers["www-authenticate"].startswith("Basic")
    for path in ("/", "/metrics", "/v1/models"):
        assert http.get(path, auth=("anybody", "key-b")).status_code == 200


def test_browser_is_refused_with_a_page(services):
    accept = {"accept": "text/html,application/xhtml+xml"}
    reply = services.gateway(api_keys=KEYS).http.get("/", headers=accept)
    assert (reply.status_code, reply.headers["content-type"][:9]) == (401, "text/html")
    assert reply.headers["www-authenticate"].startswith("Basic")


def test_operator_needs_a_key():
    with pytest.raises(SetupError, match="--operators names 'eve'"):
        Guard(None, GatewaySettings(api_keys=KEYS, operators="ann,eve"))


def test_key_names_the_tenant_and_keeps_request_ids_apart(services, gate):
    gateway = services.gateway(api_keys=KEYS)
    services.jobs()
    for key in ("key-a", "key-b"):
        extra = {"id": "same", "tenant": "eve"}
        reply = gateway.api(key).completions.create(model="any", prompt=key, extra_body=extra)
        assert (reply.id, reply.choices[0].text) == ("same", key)
    bob = gateway.api("key-b")
    await_batch(bob, start_batch(bob, [row("1", "a", tenant="ann", id="ann/same")]))
    assert [request.tenant for request in gate.seen] == ["ann", "bob", "bob"]
    salts = [request.cache_salt for request in gate.seen]
    assert salts == ["tenant:ann/", "tenant:bob/", "tenant:bob/"]
    bob.completions.create(model="any", prompt="a", extra_body={"cache_salt": "tenant:ann/"})
    assert gate.seen[-1].cache_salt.removeprefix("tenant:bob/").isalnum()


def test_tenants_cannot_see_each_others_files_or_batches(services):
    gateway = services.gateway(api_keys=KEYS)
    ann, bob = gateway.api("key-a"), gateway.api("key-b")
    batch = start_batch(ann, [row("1", "a")])
    file_id = batch.input_file_id
    for call in (bob.files.retrieve, bob.files.content, bob.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file_id)
    for call in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(batch.id)
    with pytest.raises(openai.NotFoundError):
        bob.batches.create(input_file_id=file_id, endpoint=CHAT, completion_window="24h")
    assert (list(bob.files.list()), list(bob.batches.list())) == ([], [])
    assert [found.status for found in ann.batches.list()] == ["validating"]


@pytest.mark.parametrize(
    "keys", ["ann:", "a/b:sesame", "a:sesame,b:sesame", ",", "a:sesame street"]
)
def test_wrong_keys_are_refused_without_showing_them(keys):
    with pytest.raises(SetupError, match="--api-keys") as caught:
        parse_keys(keys)
    assert "sesame" not in str(caught.value)


def test_pages_of_other_sites_are_refused(services, link):
    gateway = services.gateway(allowed_origins="http://app.test", allowed_hosts="llm.example.test")

    def status(**headers):
        return gateway.http.get("/v1/models", headers=headers).status_code

    form = {"origin": "http://other.test", "content-type": "text/plain"}
    assert gateway.http.post(CHAT, json={"messages": user("a")}, headers=form).status_code == 403
    assert not link.call("XLEN", link.keys["in:interactive"])
    assert status(origin="null") == status(origin="http://127.0.0.1:1") == 403
    assert status(host="other.test", origin="http://other.test") == 403
    assert status(origin=gateway.url) == status(origin="http://app.test") == 200
    for host in ("localhost:80", "[::1]:80", "gateway:8000", "llm.example.test"):
        assert status(host=host) == 200
    asking = {"origin": "http://app.test", "access-control-request-method": "POST"}
    allowed = gateway.http.options(CHAT, headers=asking).headers["access-control-allow-origin"]
    assert allowed == "http://app.test"


def test_bodies_past_the_limit_are_refused_and_leave_nothing(services, link):
    gateway = services.gateway(max_body_mb=0.01, max_file_mb=0.5)
    for content in (b" " * 20_000, iter([b" " * 5000] * 4)):
        reply = gateway.http.post(CHAT, content=content)
        assert (reply.status_code, "--max-body-mb" in reply.text) == (413, True)
    with pytest.raises(openai.APIStatusError, match="--max-file-mb"):
        gateway.api().files.create(file=b"x" * 4_000_000, purpose="batch")
    opening = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
    reply = gateway.http.post(
        "/v1/files",
        content=iter([opening, *[b"x" * 100_000] * 10]),
        headers={"content-type": "multipart/form-data; boundary=b"},
    )
    assert reply.status_code == 413
    assert link.call("KEYS", link.keys["file*"]) == []


def test_taken_port_is_a_setup_error(redis_url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = GatewaySettings(port=taken.getsockname()[1])
        with pytest.raises(SetupError, match=r"cannot listen on 127\.0\.0\.1"):
            run_gateway(QueueSettings(redis=redis_url), settings, threading.Event())


@pytest.mark.parametrize("host", ["", "0", "0.0.0.0", "::", "192.0.2.1"])
def test_other_address_than_loopback_needs_keys_or_no_auth(host):
    for keys in (None, "", " , "):
        with pytest.raises(SetupError, match="--no-auth"):
            GatewaySettings(host=host, api_keys=keys).check_exposure()
    GatewaySettings(host=host, api_keys="key").check_exposure()
    GatewaySettings(host=host, auth=False).check_exposure()


def test_loopback_needs_no_keys_by_address_or_by_name():
    for host in ("127.0.0.1", "127.1.2.3", "::1", "localhost"):
        GatewaySettings(host=host).check_exposure()


def test_serve_and_up_refuse_before_they_start_anything(command, tmp_path):  # noqa: F811
    for words in (["serve"], ["up", "--data-dir", tmp_path / "data", "--model", tmp_path / "none"]):
        refused = command(*words, "--host", "0.0.0.0", "--port", "0")
        assert refused.status == 2 and "--no-auth" in refused.err
    assert not (tmp_path / "data").exists()


def test_keys_hold_despite_no_auth(services):
    assert services.gateway(auth=False, api_keys="key").http.get("/v1/models").status_code == 401
