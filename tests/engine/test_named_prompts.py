import random
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from transformers import AutoTokenizer

from blockq.protocol.errors import SetupError
from blockq.worker.engine.prompt_cache.folder import PromptFolder
from blockq.worker.engine.text.encoder import PromptEncoder
from blockq.worker.scheduling.memory.namespace import SHARED
from tests.engine.driving import SMOL, build, build_tight, one, task
from tests.engine.tokenizing import sentencepiece_model
from tests.support.tiny_models import tiny_model

NAMED = "Answer each question with yes or no, and with nothing more. " * 2
KEPT = 112  # the whole pages of NAMED's 120 tokens
ASK = {"prefix_text": NAMED, "prompt": "Is it a secret?", "max_tokens": 8, "ignore_eos": True}
SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize("model", [SMOL, "google/flan-t5-small", "sentencepiece"])
def test_named_prompt_gives_the_tokens_of_the_joined_text(model, tmp_path):
    model = sentencepiece_model(tmp_path) if model == "sentencepiece" else model
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    encoder = PromptEncoder(tokenizer, 10**6, 10**5, "")
    words = [
        "inter",
        "national",
        " the",
        " ",
        "  ",
        "\n",
        "12345",
        "é",
        "文",
        "'s",
        "a" * 200,
        "</s>",
    ]
    for _ in range(60):
        text = "".join(rng.choices(words, [9] * 10 + [1, 1], k=500)).strip()
        cut = rng.choice([3, len(text) - 20, len(text) - 1, len(text)])
        head, own = text[:cut], text[cut:]
        prompt = encoder.encode(task(prefix_text=head, prompt=own))
        assert prompt.tokens == tokenizer.encode(text, verbose=False)
        alone = tokenizer.encode(head, verbose=False)
        assert prompt.tokens[: prompt.named] == alone[: prompt.named]
        assert prompt.named >= len(alone) - 16
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": own}]
            whole = encoder.encode(task(messages=[{"role": "system", "content": head}, *messages]))
            prompt = encoder.encode(task(prefix_text=head, messages=messages))
            assert prompt.tokens == whole.tokens
            assert prompt.named >= len(alone) - 16


def test_long_named_prompt_is_tokenized_once(monkeypatch):
    tokenizer, lengths = AutoTokenizer.from_pretrained(SMOL), []
    encoder, encode = PromptEncoder(tokenizer, 10**6, 10**5, ""), tokenizer.encode
    encoder.encode(task(prefix_text=NAMED * 60, prompt="one"))
    monkeypatch.setattr(
        tokenizer, "encode", lambda t, **k: lengths.append(len(t)) or encode(t, **k)
    )
    encoder.encode(task(prefix_text=NAMED * 60, prompt="two"))
    assert 0 < sum(lengths) < 600


def test_named_prompt_stays_resident_while_others_are_evicted(llama):
    engine, plain = build_tight(llama, 25), {"prompt": NAMED[::-1], "max_tokens": 1}
    one(engine, **ASK)
    one(engine, **plain)
    for index in range(9):
        one(engine, prompt=str(index) * 100, max_tokens=1)
    assert one(engine, **plain).end.cached_tokens == 0
    assert one(engine, **ASK).end.cached_tokens == KEPT


@pytest.fixture
def restart(llama, tmp_path):
    def start(model=llama, **settings):
        return build(model, prompt_cache_dir=str(tmp_path / "cache"), **settings)

    return start


def files(tmp_path):
    return {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()}


def test_named_prompt_is_written_once_without_the_request_and_outlives_the_worker(
    restart, tmp_path
):
    first, neighbour = restart(), restart()
    cold = one(first, **ASK)
    one(first, prompt="not named " * 10)
    written = files(tmp_path)
    for engine in (neighbour, restart()):
        warm = one(engine, **ASK)
        assert (warm.text, cold.end.cached_tokens, warm.end.cached_tokens) == (cold.text, 0, KEPT)
        one(engine, **{**ASK, "prompt": "Another?"})
    assert files(tmp_path) == written
    (path,) = written
    with safe_open(path, "pt") as file:
        assert (len(file.get_tensor("keys")), len(file.get_tensor("pages"))) == (KEPT, KEPT // 16)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'"version":"2"', b'"version":"9"'),
    ],
    ids=["empty", "cut", "bit in the pages", "last bit", "version"],
)
def test_damaged_file_is_never_used_and_is_replaced(restart, tmp_path, caplog, damage):
    cold = one(restart(), **ASK)
    (path,) = files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    again = one(restart(), **ASK)
    assert (again.text, again.end.cached_tokens) == (cold.text, 0)
    assert caplog.text.count("is damaged") == 1
    assert one(restart(), **ASK).end.cached_tokens == KEPT


def test_file_of_other_weights_or_another_dtype_is_never_used(restart, tmp_path, caplog):
    one(restart(), **ASK)
    assert one(restart(tiny_model("llama", tmp_path, seed=1)), **ASK).end.cached_tokens == 0
    assert one(restart(dtype="bfloat16"), **ASK).end.cached_tokens == 0
    assert caplog.text.count("are for other weights") == 2


def test_folder_keeps_to_its_limit_and_spares_other_files(restart, tmp_path, caplog):
    one(restart(), **ASK)
    (first,) = files(tmp_path)
    engine = restart(prompt_cache_mb=2.5 * first.stat().st_size / 2**20)
    notes = tmp_path / "cache" / "model.safetensors"
    notes.write_bytes(b"")
    for index in range(5):
        one(engine, **{**ASK, "prefix_text": f"{index}{NAMED}"})
    one(engine, **{**ASK, "prefix_text": NAMED * 5})
    assert "more than --prompt-cache-mb" in caplog.text
    assert len(files(tmp_path)) == 3
    assert notes.exists()
    assert one(restart(), **{**ASK, "prefix_text": f"4{NAMED}"}).end.cached_tokens == KEPT


def test_conversation_resumes_after_a_restart_when_all_is_kept(restart, llama):
    start = list(range(10, 45))
    reply = one(restart(prompt_cache_all=True), prompt_token_ids=start, max_tokens=9, logprobs=0)
    turn = {"prompt_token_ids": [*start, *reply.tokens, 7, 7], "max_tokens": 9}
    resumed = one(restart(prompt_cache_all=True), **turn)
    assert resumed.end.cached_tokens == len(start) + 9 - 1
    assert resumed.text == one(build(llama), **turn).text


def test_read_only_cache_reads_and_never_writes_even_when_asked_to_keep_all(
    restart, tmp_path, caplog
):
    one(restart(), **ASK)
    before = {path: path.stat().st_mtime_ns for path in files(tmp_path)}
    (tmp_path / "cache").chmod(0o555)
    engine = restart(prompt_cache_ro=True, prompt_cache_all=True, prompt_cache_mb=0)
    assert "--prompt-cache-all does nothing" in caplog.text
    assert one(engine, **ASK).end.cached_tokens == KEPT
    (tmp_path / "cache").chmod(0o755)
    one(engine, **{**ASK, "prefix_text": NAMED[::-1]})
    assert {path: path.stat().st_mtime_ns for path in files(tmp_path)} == before


def test_folder_that_cannot_be_made_is_a_setup_error(restart, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(SetupError, match="--prompt-cache-dir"):
        restart()


@pytest.mark.parametrize(
    ("version", "namespace"), [(1, SHARED), (2, SHARED.marked(1, "salt", "a"))]
)
@pytest.mark.parametrize("read_only", [False, True])
def test_stored_sample_still_opens(tmp_path, version, namespace, read_only):
    copy = shutil.copytree(SAMPLES / f"prompt-cache-v{version}", tmp_path / "copy")
    folder = PromptFolder(copy, "sample", 2**20, read_only=read_only)
    assert folder.named() == [tuple(namespace.keys([5, 6, 7, 8]))]
    assert not folder.wants(folder.named()[0], named=True)
    shared, (pages,) = folder.read(tuple(namespace.keys([5, 6, 7, 9])), at_least=1)
    assert (shared, pages.tolist()) == (3, [[0, 1, 2], [3, 4, 5]])
