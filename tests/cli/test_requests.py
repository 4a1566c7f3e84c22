import io
import sys
from pathlib import Path

import pytest

from blockq.protocol import codec
from blockq.protocol.request import Request


@pytest.mark.usefixtures("echo_pipeline")
class TestWithAWorker:
    def test_submit_prints_an_id_whose_result_follows(self, blockq):
        sent = blockq("submit", "a b c d", "--max-tokens", 2, "--metadata", '{"k": 1}')
        outcome = blockq("result", sent.out.strip())
        (result,) = outcome.rows
        assert (outcome.status, result["text"], result["metadata"]) == (0, "a b", {"k": 1})

    def test_stop_may_be_repeated(self, blockq):
        outcome = blockq("submit", "--prompt", "a b c", "--stop", " c", "--stop", " b", "--wait")
        assert outcome.rows[0]["text"] == "a"

    def test_text_streams_from_a_prompt_on_standard_input(self, blockq, monkeypatch):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é b c".encode())))
        assert blockq("submit", "-", "--stream", "--wait").out == "é b c\n"

    def test_id_with_other_content_is_refused(self, blockq):
        assert blockq("submit", "a", "--id", "r").status == 0
        outcome = blockq("submit", "b", "--id", "r")
        assert outcome.status == 2 and "other content" in outcome.err

    def test_unknown_id_fails(self, blockq):
        outcome = blockq("result", "nobody")
        assert (outcome.status, outcome.rows[0]["error_code"]) == (1, "not_found")
        assert blockq("cancel", "nobody").status == 1

    def test_named_prompt_is_added_used_and_removed(self, blockq):
        Path("rules.txt").write_bytes("Règles:\r\n".encode("utf-16"))
        assert blockq("prompt", "add", "rules", "rules.txt").status == 0
        assert blockq("prompt", "list").out.startswith("rules\t8 characters")
        assert blockq("prompt", "show", "rules").out == "Règles:\n"
        assert blockq("run", "--prompt", "go", "--prefix", "rules").out == "Règles:\ngo\n"
        assert [blockq("prompt", "rm", "rules").status for _ in range(2)] == [0, 2]
        assert blockq("prompt", "list").out == ""

    def test_dead_letters_are_listed_retried_and_dropped(self, blockq, link):
        for name in ("one", "two"):
            letter = codec.Sealed(codec.FORMAT, Request(id=name, prompt=f"was {name}"), 0)
            link.call("HSET", link.keys["dead"], name, codec.encode_sealed(letter))
        assert {row["id"] for row in blockq("dead", "list").rows} == {"one", "two"}
        assert blockq("dead", "drop").status == 2
        assert [blockq("dead", "drop", "two").status for _ in range(2)] == [0, 1]
        assert blockq("dead", "retry").status == 0
        assert blockq("result", "one").rows[0]["text"] == "was one"
        assert blockq("dead", "list").rows == []


def test_wait_that_times_out_says_why_and_the_request_can_be_cancelled(blockq):
    blockq("submit", "a", "--id", "r")
    waited = blockq("result", "r", "--timeout", 0.01)
    assert waited.status == 1 and "no worker" in waited.err
    assert [blockq("cancel", "r").status for _ in range(2)] == [0, 0]
    ended = blockq("result", "r")
    assert (ended.status, ended.rows[0]["status"]) == (1, "cancelled")


def test_error_reply_of_redis_is_one_line(blockq, link):
    link.call("SET", link.keys["dead"], "of the wrong type")
    outcome = blockq("dead", "list")
    assert outcome.status == 2 and "WRONGTYPE" in outcome.err


def test_shared_flags_may_stand_before_the_command(command, on_queue):
    assert command(*on_queue, "submit", "a", "--id", "r").out == "r\n"
