"""A result that Redis can't take is its own request's error, and holds up no other."""

import pytest

from blockq import Client, RequestFailed
from blockq.protocol import limits
from tests.support.roles import Roles
from tests.support.servers import RedisServer

WORD = "x" * 20_000


@pytest.fixture(scope="module", params=["--proto-max-bulk-len", "--client-query-buffer-limit"])
def strict(request, tmp_path_factory):
    """A client of a Redis that takes 1 MiB."""
    with RedisServer(tmp_path_factory.mktemp("strict"), request.param, "1mb") as server:
        roles = Roles(server.url, "default")
        roles.aggregator()
        roles.worker()
        with Client(server.url) as client:
            yield client
        roles.close()


def test_result_over_the_servers_limit_is_an_error(strict):
    large, small = strict.submit(WORD * 2, n=128, metadata=1), strict.submit("hi")
    result = large.result(60)
    assert (result.error_code, result.metadata) == ("too_large", 1)
    assert "proto-max-bulk-len" in result.error
    assert small.result(60).text == strict.generate("hi").text == "hi"


def test_results_that_are_too_large_only_together_all_arrive(strict):
    results = strict.map([{"prompt": WORD, "n": n} for n in [20] * 8 + [40]])
    assert [len(result.choices) for result in results] == [20] * 8 + [40]


@pytest.mark.parametrize("stream", [False, True])
def test_result_or_stream_over_blockqs_limit_is_an_error(
    client, echo_pipeline, monkeypatch, stream
):
    monkeypatch.setattr(limits, "RESULT_BYTES", 50_000)
    seen = []
    with pytest.raises(RequestFailed, match="too_large"):
        seen.extend(client.submit(f"{WORD} " * 5, stream=stream).stream(60))
    assert len(seen) == (2 if stream else 0)
    assert client.generate("hi").text == "hi"
