"""The dashboard, in Chromium."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from blockq.store.queue.dead import dead_letters
from tests.cli.shell import child
from tests.http.services import GatedEngine, Services, await_batch, row, start_batch
from tests.kept.staff import WatchedEcho, prompts
from tests.monitor.states import await_sealed, bury, frozen, full_disk, survive_a_full_disk
from tests.support.programs import require
from tests.support.roles import Roles
from tests.support.servers import RedisServer, eventually
from tests.upstream.mock_server import MockServer

MARKUP = "<img src=x onerror=alert(1)><i>`&amp;"
LAPTOP = {"width": 1024, "height": 768}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc or prlimit")

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a gateway's page. No script may fail, and nothing may come from elsewhere."""
    faults = []

    def visit(gateway, **options):
        page = browser.new_page(**{"viewport": LAPTOP} | options)
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith(gateway.url) or faults.append(r.url))
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        page.goto(gateway.url)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert faults == []


def test_page_follows_a_batch_through_the_pipeline(visit, services, roles):
    gateway = services.gateway()
    page = visit(gateway)
    counts = page.locator("#pipeline strong")
    expect(page.locator("#problems")).to_contain_text("No aggregator is running")

    services.jobs()
    start_batch(gateway.api(), [row(str(n), "hold " + "word " * 10 * n) for n in (3, 1, 2)])
    expect(counts).to_have_text(["3", "0", "0", "0"])
    roles.aggregator()
    expect(counts).to_have_text(["0", "3", "0", "0"])
    expect(page.locator("#jobs")).to_contain_text("0 / 3")
    bars = page.locator("#blocks rect.prompt")
    expect(bars).to_have_count(3)
    short, middle, long = (bar.bounding_box()["height"] for bar in bars.all())
    assert 0 < short < middle < long

    roles.worker(engine := GatedEngine())
    expect(counts).to_have_text(["0", "0", "3", "0"])
    expect(page.locator("#workers")).to_contain_text("blockq:echo")
    engine.open.set()
    expect(counts).to_have_text(["0", "0", "0", "3"])
    expect(page.locator("#jobs")).to_contain_text("3 / 3")
    expect(page.locator("#latency .curve")).to_have_class(["curve blue"])
    expect(page.locator("#percentiles .dot")).to_have_text(["bulk"])
    expect(page.locator("#throughput .legend")).to_contain_text(re.compile(r"output [0.]*[1-9]"))
    page.hover("#backlog")
    expect(page.locator("#backlog .cursor")).to_be_attached()


def test_prompt_box_streams_fails_in_words_and_stops(visit, services, roles, link):
    roles.aggregator()
    roles.worker(GatedEngine())
    page = visit(services.gateway())

    def send(prompt):
        page.get_by_label("Try a prompt").fill(prompt)
        page.get_by_role("button", name="Send").click()

    send(f"{MARKUP} é")
    expect(page.locator("#timing")).to_contain_text("4 tokens in")
    expect(page.locator("#answer")).to_have_text(f"{MARKUP} é")

    page.get_by_label("Chat").uncheck()
    send("so far hold back")
    expect(page.locator("#answer")).to_have_text("so far")
    page.get_by_role("button", name="Stop").click()
    eventually(lambda: link.call("HGET", link.keys["stats"], "cancelled"))

    page.get_by_label("Max tokens").fill("999999999999")
    send("hi")
    expect(page.locator("#timing")).to_contain_text("max_tokens")


def test_prompt_box_says_why_it_waits_for_a_failing_upstream(visit, services, roles):
    roles.aggregator()
    with ExitStack() as cleanup:
        (server := MockServer()).start()
        cleanup.callback(server.stop)
        with ThreadPoolExecutor() as pool:  # the browser's event loop has this thread
            pool.submit(roles.worker, upstream=server.url, model="m").result()
        server.script = lambda exchange: exchange.reply(500, {})
        page = visit(services.gateway())
        page.fill("#prompt", "hello")
        page.click("#send")
        expect(page.locator("#timing")).to_contain_text(re.compile("Waiting for.*paused.*500"))
        server.script = lambda exchange: False
        expect(page.locator("#timing")).to_contain_text("tokens in")


def test_double_click_sends_or_stops_once_and_the_answer_is_followed(visit, services, roles):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    page = visit(services.gateway())
    button, answer = page.locator("#send"), page.locator("#answer")
    page.get_by_label("Max tokens").fill("999")
    page.get_by_label("Try a prompt").fill("line\n" * 80 + "last hold back")
    button.dblclick(delay=50)
    expect(answer).to_contain_text("last")
    expect(button).to_have_text("Stop")
    expect(button).to_be_focused()
    above, below = answer.evaluate(
        "b => [b.scrollTop, b.scrollHeight - b.scrollTop - b.clientHeight]"
    )
    assert above > 500 and below < 2
    assert answer.bounding_box()["height"] <= LAPTOP["height"] / 2

    button.dblclick(delay=50)
    expect(page.locator("#timing")).to_have_text("Stopped.")
    expect(button).to_have_text("Send")
    expect(button).to_be_focused()
    assert len(engine.seen) == 1

    page.keyboard.press("Enter")
    eventually(lambda: len(engine.seen) == 2)
    expect(answer).to_contain_text("last")
    answer.evaluate("box => box.scrollTop = 0")
    engine.open.set()
    expect(answer).to_contain_text("back")
    assert answer.evaluate("box => box.scrollTop") == 0


def test_long_names_can_be_read_and_retry_is_in_view_and_keeps_the_focus(
    visit, services, roles, client, link
):
    tenant, ids = "t" * 64, [f"{'r' * 100}-{n}" for n in range(3)]
    roles.aggregator()
    client.submit("x", tenant=tenant)
    for request_id in ids:
        bury(link, id=request_id, tenant=tenant, prompt="p" * 300)
    gateway = services.gateway(api_keys=f"{tenant}:key")
    start_batch(gateway.api("key"), [row("1", "hi")])
    page = visit(gateway, http_credentials={"username": "", "password": "key"})
    buttons = page.get_by_role("button", name="Retry")
    expect(buttons).to_have_count(3)
    expect(page.locator("#tenants")).to_contain_text(tenant)
    expect(page.locator("#jobs")).to_contain_text(tenant)
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.outerHTML)"
    for width in (1400, 1100, 920, 1024):
        page.set_viewport_size({"width": width, "height": 768})
        parts = page.locator("html, .scrolls, .wrapped")
        eventually(lambda parts=parts: parts.evaluate_all(cut) == [])

    _, second, third = (button.get_attribute("value") for button in buttons.all())
    buttons.first.dblclick(delay=50)
    expect(page.locator("#retried")).to_have_text("Sent again.")
    expect(buttons).to_have_count(2)
    expect(page.locator("#retried")).to_have_text("Sent again.")
    expect(page.locator("#dead")).to_be_focused()
    assert {letter.request.id for letter in dead_letters(link)} == {second, third}

    buttons.last.focus()
    link.call("HDEL", link.keys["dead"], second)
    expect(buttons).to_have_count(1)
    expect(buttons).to_be_focused()
    expect(page.locator("#retried")).to_be_empty()


def test_large_batch_stays_in_sight_when_it_ends_and_misses_its_job_runner(visit, services, roles):
    roles.aggregator()
    roles.worker(GatedEngine())
    gateway, stop_jobs = services.gateway(), services.jobs()
    api, page = gateway.api(), visit(gateway)
    large = start_batch(api, [row(str(n), "hold") for n in range(600)])
    await_batch(api, start_batch(api, [row("twice", "hi")] * 2))
    expect(page.locator("#jobs .note", has_text="line 2: ")).to_be_visible()
    for _ in range(21):
        start_batch(api, [row("1", "hold")])
    expect(page.locator("#summary")).to_contain_text("621 requests to go")

    api.batches.cancel(large.id)
    line = page.locator("#jobs tr", has_text=large.id)
    await_batch(api, large)
    expect(line.locator(".tag")).to_have_text("cancelled")
    expect(line).to_contain_text("0 / 600")
    stop_jobs()
    expect(page.locator("#health")).to_have_text("Not healthy")
    expect(page.locator("#problems")).to_contain_text("21 batches cannot go on: start blockq jobs")


def test_jobs_show_their_failures_and_obey_the_controls(visit, services, roles, client, tmp_path):
    roles.aggregator()
    roles.worker(engine := WatchedEcho())
    services.jobs(job_store=str(tmp_path))
    page = visit(services.gateway(), viewport={"width": 920, "height": 768})
    for name, rows in {"typo": prompts(2, "bad"), "mixed": prompts(1, "bad") + prompts(2)}.items():
        client.start(rows, name=name).table(timeout=60)
    expect(page.locator("#jobs tr", has_text="typo").locator(".tag")).to_have_class("tag critical")
    expect(page.locator("#jobs tr", has_text="mixed").locator(".tag")).to_have_class("tag warning")
    expect(page.locator("#jobs .failure").first).to_contain_text("it is refused")

    engine.allowed = 0
    job = client.start(prompts(50, "slow"), name=MARKUP)
    line = page.locator("#jobs tr", has_text=MARKUP)
    line.get_by_role("button", name="Pause").dblclick(delay=50)
    expect(line.locator(".tag")).to_have_text("paused")
    expect(page.locator("#steered")).to_have_text(f"Paused '{MARKUP}'.")
    line.get_by_role("combobox").select_option("normal")
    line.get_by_role("button", name="Resume").click()
    eventually(lambda: (job.status().state, job.status().priority) == ("running", "normal"))
    assert page.locator("#jobs").evaluate("list => list.scrollWidth <= list.clientWidth")

    page.once("dialog", lambda dialog: dialog.accept())
    line.get_by_role("button", name="Cancel").click()
    expect(line.locator(".tag")).to_have_text("cancelled")
    expect(line.get_by_role("button")).to_have_count(0)


def test_failing_webhook_host_is_shown(visit, services, echo_pipeline, client):
    gateway = services.gateway()  # it refuses a POST to this path
    host = f"127.0.0.1:{gateway.port}"
    services.jobs(webhook_hosts=host, webhook_secret="a secret of the right length")
    client.submit("hi", webhook=f"http://{host}/token-in-the-path")
    problems = visit(gateway).locator("#problems")
    expect(problems).to_contain_text(re.compile(f"Webhooks to {host} have failed.*404"))
    expect(problems).not_to_contain_text("token-in-the-path")


def test_refused_login_gets_a_page(visit, services):
    gateway = services.gateway(api_keys="key")
    page = visit(gateway, http_credentials={"username": "me", "password": "wrong"})
    expect(page.get_by_role("heading")).to_have_text("Login refused")
    expect(page.locator("body")).to_contain_text("the key as the password")


def test_users_text_stays_text_and_fits_a_narrow_window(visit, services, roles, client, link):
    tenant = MARKUP + "w" * 80
    roles.aggregator()
    client.submit("x", tenant=tenant)
    bury(link, id=MARKUP, tenant=tenant, prompt=MARKUP * 50)
    await_sealed(link, 1)
    page = visit(services.gateway(), viewport={"width": 360, "height": 700}, color_scheme="dark")
    expect(page.locator("#tenants")).to_contain_text(tenant)
    expect(page.locator("#dead")).to_contain_text(MARKUP * 2)
    assert page.locator("main img, main i").count() == 0
    assert page.locator("html").evaluate("page => page.scrollWidth") <= 360

    def brightness():
        colour = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
        return max(map(int, colour.strip("rgb()").split(",")))

    assert brightness() < 50
    page.emulate_media(color_scheme="light")
    assert brightness() > 200


def test_key_opens_the_page_and_retries_only_its_own(visit, services, echo_pipeline, client, link):
    bury(link, id="ours", tenant="a", prompt="second chance")
    bury(link, id="theirs", tenant="b", prompt="a secret")
    gateway = services.gateway(api_keys="a:key-a,b:key-b")
    theirs = start_batch(gateway.api("key-b"), [row("1", "hi")])
    for key, status in (("key-a", 400), ("key-b", 200)):
        control = {"id": theirs.id, "action": "pause"}
        reply = gateway.http.post("/dashboard/job", json=control, auth=("", key))
        assert reply.status_code == status
    for path in ("/", "/metrics", "/dashboard/state", "/dashboard/dead"):
        assert gateway.http.get(path).status_code == 401
    refused = gateway.http.post("/dashboard/retry", json={"id": "theirs"}, auth=("", "key-a"))
    assert refused.json() == {"retried": False}
    for body in (b"", b'{"id": 5}', rb'{"id": "\ud800"}', b'{"id": "\xff"}'):
        reply = gateway.http.post("/dashboard/retry", content=body, auth=("", "key-a"))
        assert reply.status_code == 400

    page = visit(gateway, http_credentials={"username": "me", "password": "key-a"})
    expect(page.locator("#jobs")).to_contain_text("None yet")
    expect(page.locator("#dead")).to_contain_text("second chance")
    assert "a secret" not in page.content()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#retried")).to_have_text("Sent again.")
    assert client.handle("ours").result(60).text == "second chance"
    assert [letter.request.id for letter in dead_letters(link)] == ["theirs"]


@on_linux
def test_page_says_what_to_do_in_each_outage_of_redis(visit, tmp_path):
    with RedisServer(tmp_path, "--appendonly", "yes") as server:
        survive_a_full_disk(server)
        with (
            Services(server.url, "default") as services,
            closing(Roles(server.url, "default")) as roles,
        ):
            roles.aggregator()
            roles.worker()
            gateway = services.gateway()
            page = visit(gateway)
            health, problems = page.locator("#health"), page.locator("#problems li")
            expect(health).to_have_text("Healthy")
            with full_disk(server):
                expect(page.locator("#pipeline")).to_contain_text("0 aggregators")
                expect(problems).to_have_text([re.compile("cannot write to its disk.*free space")])
            expect(health).to_have_text("Healthy")
            with frozen(server.process):
                expect(problems).to_contain_text("resume or restart")
            expect(health).to_have_text("Healthy")
            server.kill()
            expect(problems).to_contain_text("cannot reach Redis: start it")
            for path in ("/dashboard/state", "/dashboard/dead", "/metrics"):
                assert str(server.port) not in gateway.http.get(path).text
            server.start()
            expect(page.locator("#summary")).to_contain_text("Idle")


@on_linux
def test_page_says_when_up_or_its_gateway_is_frozen(visit, tmp_path):
    command = [sys.executable, "-m", "blockq", "up", "--model", "blockq:echo", "--port", "0"]
    with subprocess.Popen(
        [*command, "--data-dir", tmp_path], stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            page = visit(SimpleNamespace(url=up.stdout.readline().split()[1]))
            health, problems = page.locator("#health"), page.locator("#problems")
            expect(health).to_have_text("Healthy")
            with frozen(up):
                expect(problems).to_contain_text("resume it with fg")
            expect(health).to_have_text("Healthy")
            os.kill(gateway := child(up.pid, "blockq serve"), signal.SIGSTOP)
            # Sooner than the 20 seconds after which the page gives up a call.
            expect(problems).to_contain_text("resume or restart blockq up", timeout=15_000)
            expect(health).to_have_text("Waiting")  # it may only be busy
            os.kill(gateway, signal.SIGCONT)
            expect(health).to_have_text("Healthy")
        finally:
            up.terminate()
        expect(problems).to_contain_text("cannot be reached: start blockq up")
        expect(health).to_have_text("Unreachable")


def test_page_shows_each_model_and_asks_the_chosen_one(visit, services, roles, echo_pipeline):
    second, _ = roles.extra_worker(MARKUP, engine=GatedEngine())
    roles.extra_worker("embedder", ("embed",))
    page = visit(services.gateway())
    expect(page.locator("#models tbody tr")).to_have_count(3)
    expect(page.locator("#models")).to_contain_text(MARKUP)
    expect(page.locator("#model option")).to_have_text(["blockq:echo", MARKUP])
    page.select_option("#model", index=1)
    page.fill("#prompt", "hello")
    page.click("#send")
    expect(page.locator("#answer")).to_have_text("hello")
    assert len(second.seen) == 1
