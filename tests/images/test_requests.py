"""The ways in which images come: the SDK, files and HTTP, and how they go on to a server."""

import base64
import io
import os
from pathlib import Path

import openai
import pytest
from PIL import Image

from blockq.aggregator.measure import PromptSizer
from blockq.producer.job.sorting.likeness import shared_bytes, start_of
from blockq.producer.sdk.image_files import with_image_data
from blockq.protocol import limits
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.images import images_of
from blockq.protocol.request import parse_request
from blockq.worker.engine.images.pixels import decode
from tests.cli.conftest import blockq, command, on_queue, own_surroundings  # noqa: F401
from tests.cli.shell import json_lines
from tests.engine.driving import build, one
from tests.http.conftest import api, gateway, services  # noqa: F401
from tests.http.services import CHAT, GatedEngine, answers, await_batch, jsonl, lines, start_batch
from tests.support.pictures import asking, image_part, picture, saved, url_of
from tests.support.seeing_models import seeing_model
from tests.upstream.conftest import connect, server  # noqa: F401

# ruff: noqa: F811

PNG, OTHER = saved(picture(1)), saved(picture(2))
URL = url_of(PNG)


@pytest.fixture
def engine(roles):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    return engine


@pytest.fixture
def path(tmp_path):
    (file := tmp_path / "a ü.png").write_bytes(PNG)
    return file


def contents(engine):
    return [image.content() for request in engine.seen for image in images_of(request.messages)]


@pytest.mark.parametrize(
    ("messages", "code", "words"),
    [
        (asking(image_part("https://example.invalid/a.png")), "unsupported", "fetches no URL"),
        (asking(image_part("a.png")), "unsupported", "must be a data URL"),
        (asking(image_part("data:image/png;base64,é")), "malformed", "base64"),
        (asking(image_part(URL[:-3])), "malformed", "base64"),
        (asking(image_part(url_of(b"<svg/>"))), "unsupported", "not a PNG, JPEG"),
        (asking(image_part(url_of(b""))), "unsupported", "not a PNG, JPEG"),
        (asking(image_part(URL, detail="fine")), "invalid_request", r"detail.*'fine'"),
        (asking(image_part(7)), "invalid_request", r"image_url\.url"),
        (asking({"type": "image_url"}), "invalid_request", "must be an object"),
        (asking(*[image_part(URL)] * 33), "too_large", "more than 32 images"),
        ([asking(image_part(URL))[0] | {"role": "system"}], "unsupported", "from the user"),
    ],
)
def test_a_bad_image_is_refused_as_it_is_sent(messages, code, words):
    with pytest.raises(InvalidRequest, match=words) as raised:
        parse_request({"messages": messages})
    assert raised.value.error_code == code


def test_the_limit_on_bytes_is_exact(client, path):
    largest = PNG.ljust(limits.IMAGE_BYTES)
    parse_request({"messages": asking(image_part(url_of(largest)))})
    path.write_bytes(largest + b" ")
    for source in (url_of(largest + b" "), path):
        with pytest.raises(InvalidRequest, match="10485761 bytes; the limit is 10485760"):
            client.submit(messages=asking(image_part(source)))


def test_the_sdk_sends_the_content_of_a_file(engine, client, path):
    wrapped = "data:;base64," + base64.encodebytes(PNG).decode()
    sources = [path, Path(path.name), PNG, bytearray(PNG), URL, wrapped]
    for source in sources:
        messages = asking({"type": "image_url", "image_url": source}, "What?")
        assert client.generate(messages=messages).text == "[image]\nWhat?"
        assert messages[0]["content"][0]["image_url"] is source
    assert contents(engine) == [PNG] * len(sources)


def test_a_text_opens_no_file(engine, client, path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    texts = [str(path), path.name, path.as_uri(), f"~/{path.name}"]
    for text in texts:
        with pytest.raises(InvalidRequest, match=r"pathlib\.Path"):
            client.submit(messages=asking(image_part(text)))
    rows = [{"messages": asking({"type": "image_url", "image_url": text})} for text in texts]
    assert ["pathlib.Path" in result.error for result in client.map(rows)] == [True] * 4
    assert not engine.seen


def seen_of(image):
    messages = asking({"type": "image_url", "image_url": image})
    (sent,) = images_of(parse_request(with_image_data({"messages": messages})).messages)
    return decode(sent)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "CMYK"])
def test_a_pillow_image_arrives_with_its_pixels(mode):
    image = picture(1).convert(mode)
    assert seen_of(image).tobytes() == image.convert("RGB").tobytes()


def test_a_pillow_photo_is_upright_and_may_be_too_large_for_png(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    photo = Image.open(io.BytesIO(saved(picture(1, (80, 56)), "jpeg", exif=exif)))
    assert seen_of(photo).size == (56, 80)
    monkeypatch.setattr(limits, "IMAGE_BYTES", 8000)
    assert seen_of(photo).size == (56, 80)
    with pytest.raises(InvalidRequest, match="cannot be read"):
        seen_of(Image.open(io.BytesIO(PNG[:900])))


def test_a_file_that_cannot_be_read_fails_its_own_row(engine, client, path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "text").write_text("secret")
    names = map(Path, ["missing", "pipe", "text", "a\0", path])
    results = list(client.map([{"messages": asking(image_part(name))} for name in names]))
    wanted = ["No such file", "not a file", "not a PNG", "cannot be read"]
    assert all(words in result.error for words, result in zip(wanted, results, strict=False))
    assert results[-1].status == "done"


def test_run_reads_only_the_files_that_its_flag_names(engine, blockq, path, tmp_path):
    (tmp_path / "scans.csv").write_text("name,prompt\na ü,Why?\nmissing,How?\n")
    for more, text in [
        ([], "Why?"),
        (["--template", "All?"], "All?"),
        (["--template", "{name}?"], "a ü?"),
    ]:
        first, second = json_lines(blockq("run", "scans.csv", "--image", "{name}.png", *more).out)
        assert first["text"] == f"[image]\n{text}" and "missing.png" in second["error"]
    body = {"model": "any", "messages": asking(image_part(path.name))}
    for row in ({"messages": body["messages"]}, {"custom_id": "a", "url": CHAT, "body": body}):
        (tmp_path / "rows.jsonl").write_bytes(jsonl([row | {"method": "POST"}]))
        refused = blockq("run", "rows.jsonl")
        assert refused.status != 0 and "--image" in refused.out + refused.err
    assert contents(engine) == [PNG] * 3


def test_http_takes_data_urls_and_opens_no_path(engine, services, api, path):
    def chat(url):
        return api.chat.completions.create(model="any", messages=asking(image_part(url), "Hi"))

    def respond(url):
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hi"}]
        return api.responses.create(model="any", input=[{"role": "user", "content": parts}])

    assert chat(URL).choices[0].message.content == "[image]\nHi"
    first = respond(URL)
    assert first.output_text == "[image]\nHi"
    api.responses.create(model="any", input="And?", previous_response_id=first.id)
    urls = [str(path), path.as_uri()]
    for call in (chat, respond):
        for url in urls:
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                call(url)
    services.jobs()
    bodies = [{"model": "any", "messages": asking(image_part(url))} for url in (URL, *urls)]
    rows = [
        {"custom_id": str(at), "method": "POST", "url": CHAT, "body": body}
        for at, body in enumerate(bodies)
    ]
    batch = await_batch(api, start_batch(api, rows))
    assert len(answers(api, batch)) == 1
    errors = [line["response"]["body"]["error"] for line in lines(api, batch.error_file_id)]
    assert ["must be a data URL" in error["message"] for error in errors] == [True, True]
    assert contents(engine) == [PNG] * 4


def test_questions_about_one_image_sort_together():
    chats = [(PNG, "Who?"), (PNG, "Why?"), (OTHER, "Who?")]
    asked = [parse_request({"messages": asking(image_part(url_of(p)), q)}) for p, q in chats]
    heads = [size.head for size in PromptSizer().measure(asked, [None] * 3)]
    for first, same, other in (heads, map(start_of, asked)):
        assert shared_bytes(first, same) > 256 > 16 > shared_bytes(first, other)


def test_a_worker_answers_through_redis_as_its_engine_does(roles, client, models):
    model = seeing_model("idefics3", models)
    rows = [
        {"messages": asking(picture(seed), question), "max_tokens": 5, "temperature": 0}
        for question in ("Who?", "Why?", "How?")
        for seed in range(4)
    ]
    roles.aggregator()
    roles.worker(engine := build(model, "cpu"))
    *results, damaged = client.map([*rows, {"messages": asking(image_part(PNG[:900]))}])
    assert engine.images.encoded == 4 and damaged.error_code == "malformed"
    alone = build(model, "cpu")
    assert [result.text for result in results] == [one(alone, **row).text for row in rows]


def test_an_upstream_server_gets_the_images(server, connect):
    messages = asking("See ", image_part(URL, detail="low"), "Hi")
    engine = connect(server.url)
    assert one(engine, messages=messages, max_tokens=8).text
    assert one(engine, messages=messages, max_tokens=8, tools=[{"function": {"name": "f"}}]).text
    assert [body["messages"][-1] for body in server.bodies] == messages * 2
    failed = one(connect(server.url, upstream_kind="vllm"), messages=messages, labels=["a"]).end
    assert failed.field == "labels" and "images" in failed.error

    said = {"message": {"content": "Hi"}, "done": True, "done_reason": "stop"}
    server.script = lambda call: call.reply(200, said)
    ollama = connect(server.url, upstream_kind="ollama")
    assert one(ollama, messages=messages, max_tokens=8).text == "Hi"
    (sent,) = server.bodies[-1]["messages"]
    assert (sent["content"], sent["images"]) == ("See \nHi", [base64.b64encode(PNG).decode()])


def test_a_model_sees_the_image_in_a_tools_output(models):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "name": "look", "arguments": {}}]}
    answer = asking(picture(1), "Taken.")[0] | {"role": "tool", "tool_call_id": "1"}
    engine = build(seeing_model("idefics3", models), "cpu")
    assert one(engine, messages=[*asking("Look."), call, answer], max_tokens=2).texts
    assert engine.images.encoded == 1
