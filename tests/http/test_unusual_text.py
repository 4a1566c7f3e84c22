"""Text that is valid in JSON, and trips what comes after it."""

import json

from blockq.store.batch_api.batches import Batches
from tests.http.services import await_batch, lines, start_batch

BREAKS = "a\u2028b\u2029c\x85d\x0be\x1cf"


def test_each_row_of_a_batch_ends_as_one_line_whatever_its_text(api, services, echo_pipeline, link):
    prompts = {"breaks": BREAKS, "half": "cut \ud83d", "id \ud83d": "fine"}
    rows = [
        {"custom_id": k, "url": "/completions", "body": {"prompt": v}} for k, v in prompts.items()
    ]
    services.jobs()
    content = "\n".join(map(json.dumps, rows)).encode()
    done = await_batch(api, start_batch(api, content, endpoint="/completions"))
    output = [json.loads(line) for line in api.files.content(done.output_file_id).iter_lines()]
    assert [
        (row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in output
    ] == [
        ("breaks", BREAKS),
        ("id \ud83d", "fine"),
    ]
    (refused,) = lines(api, done.error_file_id)
    assert refused["response"]["body"]["error"]["param"] == "prompt"
    assert Batches(link).get(done.id).failures[0].error == refused["error"]["message"]


def test_each_event_of_a_stream_is_one_line(gateway, echo_pipeline):
    reply = gateway.http.post("/v1/completions", json={"prompt": BREAKS, "stream": True})
    *events, _ = filter(None, reply.text.splitlines())
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == BREAKS


def test_half_a_surrogate_pair_is_refused_with_its_field(gateway):
    for path, field, body in (
        ("/v1/completions", "prompt", {"prompt": "\ud83d"}),
        (
            "/v1/batches",
            "input_file_id",
            {"input_file_id": "\ud83d", "endpoint": "/v1/completions"},
        ),
    ):
        reply = gateway.http.post(path, content=json.dumps(body))
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
