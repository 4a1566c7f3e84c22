"""Declares one more field before the rest of blockq is loaded, and follows it everywhere."""

import runpy
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import pytest

DECLARATION = """\
    typical_p: Annotated[
        _Share | None,
        Field("sampling", "keep typical tokens", upstream=_at("llamacpp", ollama="typical")),
    ] = None
"""


def declare():
    spec = find_spec("blockq.protocol.fields")
    source = Path(spec.origin).read_text().replace("    top_p: ", DECLARATION + "    top_p: ")
    sys.modules[spec.name] = module = module_from_spec(spec)
    exec(source, vars(module))


def follow(folder):
    from blockq import InvalidRequest
    from blockq.cli import load
    from blockq.cli.commands.requests import request_fields
    from blockq.producer.openai.calls import COMPLETIONS, parse_call
    from blockq.protocol import codec
    from blockq.protocol.request import parse_request
    from blockq.worker.engine.contract import Task
    from blockq.worker.engine.upstream import bodies, dialects, ollama
    from tests.files.reading import read

    request = parse_request({"prompt": "a", "typical_p": 0.5, "priority": "bulk"})
    assert codec.fingerprint(request) != codec.fingerprint(
        parse_request({"prompt": "a", "priority": "bulk"})
    )
    for wrong in ({"prompt": "a", "typical_p": 2}, {"embed": "a", "typical_p": 0.5}):
        with pytest.raises(InvalidRequest, match="field 'typical_p'"):
            parse_request(wrong)

    flags = load("submit")[1].parse(["--prompt=a", "--typical-p=.5", "--priority=bulk"])
    assert parse_request(request_fields(flags)) == request
    (row,) = read(folder, "a.csv", "prompt;Typical P\na;0,5\n")
    assert row.request == request
    assert codec.decode_entry(b"prompt a typical_p 0.5 priority bulk".split()) == request
    assert parse_request(parse_call(COMPLETIONS, request.fields()).requests[0]) == request

    task = Task(0, request)
    assert bodies.generation_body(dialects.LLAMA_CPP, task, None)["typical_p"] == 0.5
    body = bodies.generation_body(dialects.OLLAMA, task, None) | {"model": "m"}
    assert ollama.native_call(body, stream=False)[1]["options"]["typical"] == 0.5
    with pytest.raises(InvalidRequest, match="'typical_p' is not supported by the upstream"):
        bodies.generation_body(dialects.VLLM, task, None)

    table = runpy.run_path("scripts/requests_page.py")["table"]("sampling")
    assert "| `typical_p` | 0 to 1 |  | keep typical tokens | llama.cpp, Ollama |" in table


if __name__ == "__main__":
    declare()
    follow(Path(sys.argv[1]))
    print("it goes everywhere")
