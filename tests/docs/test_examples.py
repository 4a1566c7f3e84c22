"""The examples in the README and the docs, run against one `blockq up` with the default model."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from blockq import cli
from blockq.protocol.errors import Code
from blockq.protocol.request import FIELDS
from blockq.protocol.result import Result
from blockq.settings.engine import ECHO_MODEL
from tests.support.pictures import picture
from tests.support.programs import require
from tests.support.servers import RedisServer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

# A shell example runs if it has only these commands. Those of servers and installers are parsed.
RUNNABLE = re.compile(
    r"(\w+=\$\()?(redis-cli|curl|blockq (run|submit|result|cancel|prompt|dead|status))\b"
    r"(?!.*--watch)"
)
INPUTS = {
    "prompts.jsonl": '{"prompt": "One, two,", "max_tokens": 4}\n',
    "questions.jsonl": '{"prompt": "One, two,", "max_tokens": 4}\n',
    "questions.csv": "prompt,max_tokens\nWhat is a queue?,32\n",
    "reviews.csv": "text\nI loved it.\n",
    "gold.csv": "text,labels\nI loved it.,positive\n",
    "scans.csv": "file\nreceipt.png\n",
    "letter.txt": "Say yes.",
}


def examples(language):
    for page in PAGES:
        blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        for number, text in enumerate(blocks, 1):
            yield pytest.param(text, id=f"{page.name}-{number}")


def commands(script):
    return [line for line in script.replace("\\\n", " ").splitlines() if line[:1].isalpha()]


def is_runnable(example):
    return all(map(RUNNABLE.match, commands(example.values[0])))


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    """Starts `blockq up` once for any flags, and returns Redis's port and the gateway's."""

    @cache
    def deploy(*flags):
        server = stack.enter_context(RedisServer(tmp_path_factory.mktemp("up") / "redis"))
        command = [sys.executable, "-m", "blockq", "up", "--redis", server.url, "--port", "0"]
        up = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True)
        stack.callback(stack.enter_context(up).terminate)
        return server.port, up.stdout.readline().split()[1].rpartition(":")[2]

    with ExitStack() as stack:
        yield deploy


@pytest.fixture
def deployment(deploy, request):
    """The default model neither embeds, reranks nor sees."""
    echoes = any(page in request.node.name for page in ("embeddings.md", "images.md"))
    return deploy("--model", ECHO_MODEL, "--alias", "*") if echoes else deploy()


@pytest.fixture
def run(deployment, tmp_path):
    redis_port, http_port = deployment
    for name, content in INPUTS.items():
        (tmp_path / name).write_text(content)
    picture(0).save(tmp_path / "receipt.png")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "XDG_STATE_HOME": str(tmp_path),
        "BLOCKQ_REDIS": f"redis://127.0.0.1:{redis_port}",
    }

    def run(interpreter, text):
        text = re.sub(r"(localhost|127.0.0.1):6379", f"127.0.0.1:{redis_port}", text)
        text = re.sub(r"(localhost|127.0.0.1):8000", f"127.0.0.1:{http_port}", text)
        hosts = set(re.findall(r"://([\w.:-]+)", text))
        assert hosts <= {f"127.0.0.1:{port}" for port in deployment}, "it would call another server"
        command = [*interpreter, "-c", text]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("text", list(examples("python")))
def test_python_example_runs(run, text):
    assert run([sys.executable], text).strip() or "print(" not in text


@pytest.mark.parametrize("text", list(filter(is_runnable, examples("sh"))))
def test_shell_example_runs(run, deployment, text):
    helpers = (
        f'redis-cli() {{ {require("redis-cli")} -e -p {deployment[0]} "$@"; }}\n'
        f'curl() {{ {require("curl")} --fail-with-body "$@"; }}\n'
        'blockq() { command blockq "$@" || [ "$1$?" = cancel1 ]; }\n'  # it may have finished
    )
    assert "error_code" not in run(["bash", "-e"], helpers + text)


def test_every_command_in_an_example_parses():
    lines = [line for example in examples("sh") for line in commands(example.values[0])]
    calls = [shlex.split(line, comments=True) for line in lines if line.startswith("blockq ")]
    assert calls
    for _, name, *words in calls:
        end = next((at for at, word in enumerate(words) if word in "<>|"), len(words))
        parser = cli.load(name)[1]
        arguments = parser.parse(words[:end])
        for group in parser.settings:
            arguments.given(group)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_field_and_error_code_is_documented():
    page = (ROOT / "docs" / "requests.md").read_text()
    assert not [
        name for name in (*FIELDS, *Result.__struct_fields__, *Code) if f"`{name}`" not in page
    ]
