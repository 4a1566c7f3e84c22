"""What follows from the declarations of a request's fields."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from blockq import InvalidRequest
from blockq.protocol import codec
from blockq.protocol.fields import FIELDS, INPUTS, with_role
from blockq.protocol.request import parse_request
from blockq.protocol.result import Result
from blockq.worker.engine.upstream.dialects import DIALECTS

ROOT = Path(__file__).parents[2]
NUMBERS = [name for name, field in FIELDS.items() if field.type in (int, float)]


def test_requests_page_is_current():
    page = runpy.run_path(str(ROOT / "scripts/requests_page.py"))["page"]
    text = (ROOT / "docs/requests.md").read_text()
    assert text == page(text), "run `make docs`"
    assert [name for name in FIELDS if f"\n| `{name}` |" not in text] == []


def test_declarations_name_only_what_exists():
    for field in FIELDS.values():
        assert {field.needs, field.not_with} <= {"", *FIELDS}, field.name
        assert field.adds in ("", *Result.__struct_fields__), field.name
        assert field.upstream.keys() <= DIALECTS.keys(), field.name


@pytest.mark.parametrize("name", NUMBERS)
def test_number_is_taken_up_to_its_declared_limit(name):
    field = FIELDS[name]
    given = dict.fromkeys(INPUTS[field.kinds[0]], "a")
    if "generate" in field.kinds:
        given = {"messages": [{"role": "user", "content": "a"}]}
    assert getattr(parse_request(given | {name: field.limit}), name) == field.limit
    with pytest.raises(InvalidRequest) as refusal:
        parse_request(given | {name: field.limit + 1})
    assert refusal.value.field == name


def test_order_of_the_declarations_keeps_stored_digests():
    request = parse_request(
        {
            "messages": [{"role": "user", "content": "a"}],
            "chat_template_kwargs": {"b": 1, "a": 2},
            "tools": [{"function": {"name": "f"}}],
            "json_schema": {"type": "object"},
            "cache_salt": "s",
        }
    )
    assert codec.fingerprint(request) == "db1b616b45c19135c09c9381.8ddd3acdbc9f8aeeebb38467"
    assert with_role("delivery") == ("priority", "tenant", "timeout", "ttl", "stream")


def test_new_sampling_field_needs_only_its_declaration(tmp_path):
    command = [sys.executable, "-m", "tests.queue.new_field", str(tmp_path)]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (outcome.returncode, outcome.stdout) == (0, "it goes everywhere\n"), outcome.stderr
