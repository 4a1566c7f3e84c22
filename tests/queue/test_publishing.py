"""Beside a GPU, a child process writes a worker's pieces and results."""

from dataclasses import replace

from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.worker.engine.factory import build_engine
from tests.support.servers import eventually


def test_child_process_publishes_and_ends_the_claims(client, link, roles, caplog):
    engine = build_engine(EngineSettings(model=ECHO_MODEL))
    engine.info = replace(engine.info, device="cuda:0")
    roles.aggregator()
    roles.worker(engine)
    assert "falling back" not in caplog.text
    assert list(client.submit("a b", stream=True).stream(60)) == ["a", " b"]
    results = client.map({"prompt": f"row {n}", "metadata": n} for n in range(40))
    assert [(r.text, r.metadata) for r in results] == [(f"row {n}", n) for n in range(40)]
    eventually(lambda: not link.call("EXISTS", link.keys["holders"]))
