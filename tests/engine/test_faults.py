import pytest

from blockq.protocol.errors import InvalidRequest
from blockq.worker.engine.local.padded_model import PaddedModel
from blockq.worker.engine.local.variant import Variant
from tests.engine.driving import DEVICE, add, build, build_tight, finish, one, run, step, task
from tests.support.tiny_models import tiny_model

ROWS = [{"prompt": f"request {name} " * 4, "max_tokens": 6, "ignore_eos": True} for name in "abcd"]
POISON = 200


@pytest.mark.parametrize(
    ("fields", "code", "field"),
    [
        ({"prompt": "x" * 2048}, "context_length_exceeded", "prompt"),
        ({"prompt_token_ids": [5] * 3000}, "context_length_exceeded", "prompt_token_ids"),
        ({"prompt": "x", "prefix_text": "y" * 3000}, "context_length_exceeded", "prompt"),
        ({"prompt": "x" * 2000, "labels": ["y" * 100]}, "context_length_exceeded", "labels"),
        ({"prompt_token_ids": [5, 259]}, "invalid_token", "prompt_token_ids"),
        ({"prompt": "", "prefix_text": ""}, "empty_prompt", "prompt"),
        ({"prompt": "x", "json_schema": {"type": "nonsense"}}, "invalid_schema", "json_schema"),
        ({"prompt": "x", "json_schema": {"$ref": "#/gone"}}, "invalid_schema", "json_schema"),
        ({"prompt": "x", "json_schema": {"pattern": "(("}}, "invalid_schema", "json_schema"),
    ],
)
def test_bad_input_is_refused_with_its_code_and_field(engine, fields, code, field):
    with pytest.raises(InvalidRequest, match=f"field '{field}'") as refusal:
        engine.prepare(task(**fields))
    assert refusal.value.error_code == code


def test_huge_prompt_is_refused_without_tokenizing_all_of_it(engine):
    with pytest.raises(InvalidRequest, match="has over 2047 tokens"):
        engine.prepare(task(prompt="word " * 3_000_000))


def test_messages_need_a_chat_template_that_accepts_them(tmp_path):
    model, chat = tiny_model("llama", tmp_path), task(messages=[{"role": "x", "content": "y"}])
    template = tmp_path / "llama" / "chat_template.jinja"
    template.write_text("{{ raise_exception('unknown role') }}")
    with pytest.raises(InvalidRequest, match=r"field 'messages'.*unknown role"):
        build(model).prepare(chat)
    template.unlink()
    with pytest.raises(InvalidRequest) as refusal:
        build(model).prepare(chat)
    assert refusal.value.error_code == "no_chat_template"


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
def test_output_ends_with_length_at_the_context(tmp_path, batching):
    engine = build(tiny_model("gpt2", tmp_path, max_position_embeddings=128), batching=batching)
    rows = [
        {"prompt": "x" * size, "max_tokens": 999, "ignore_eos": True} for size in (127, 120, 90)
    ]
    choices = [outcome.end.choices[0] for outcome in run(engine, *rows)]
    assert [choice["completion_tokens"] for choice in choices] == [1, 8, 38]
    assert {choice["finish_reason"] for choice in choices} == {"length"}
    assert choices[2]["text"] == one(engine, **rows[2]).text


def test_first_chat_ends_a_step_that_cannot_pause_and_changes_no_answer(models, monkeypatch):
    given = {"step_tokens": 50, "threads": 2, "prefix_reuse": False}
    engine = build(tiny_model("gpt2", models), "cpu", **given)  # a GPU's steps are not interrupted
    rows = [row | {"priority": "bulk"} for row in ROWS]
    expected = [outcome.text for outcome in run(engine, *rows)]
    outcomes, forward = add(engine, *rows), engine._runner.forward
    step(engine, outcomes)

    def forward_as_a_chat_comes(chunks):
        engine.prepare(task(prompt="hi", priority="interactive"))
        return forward(chunks)

    monkeypatch.setattr(engine._runner, "forward", forward_as_a_chat_comes)
    computed = engine.load().computed_tokens
    step(engine, outcomes)
    assert engine.load().computed_tokens == computed
    step(engine, outcomes)  # it is short, and left to end
    assert engine.load().computed_tokens > computed
    assert [outcome.text for outcome in finish(engine, outcomes)] == expected


def test_request_that_can_never_fit_the_kv_memory_names_the_flag(llama):
    engine = build_tight(llama, 5)
    with pytest.raises(InvalidRequest, match="--kv-memory-mb"):
        engine.prepare(task(prompt="x" * 100))
    outcome = one(engine, prompt="x" * 50, max_tokens=500, ignore_eos=True, n=3)
    assert [choice["finish_reason"] for choice in outcome.end.choices] == ["length"] * 3


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
@pytest.mark.parametrize("fields", [{"n": 3, "stream": True}, {"labels": ["a" * 20, "b" * 40]}])
def test_abort_at_any_stage_leaks_no_page_and_spares_the_neighbour(llama, batching, fields):
    engine = build(llama, batching=batching, step_tokens=16, max_sequences=4)
    expected = one(engine, **ROWS[0]).text
    for steps in range(9):
        doomed = {"prompt": f"{steps} " * 25, "max_tokens": 30, "ignore_eos": True, **fields}
        outcomes = add(engine, doomed, ROWS[0]) | add(engine, doomed)
        for _ in range(steps):
            step(engine, outcomes)
        first, kept, last = outcomes
        for key in (first, last, first):
            engine.abort(key)
        assert finish(engine, {kept: outcomes[kept]})[0].text == expected
        load = engine.load()
        assert (load.kv_used, load.running, load.waiting) == (0, 0, 0)


def break_model(monkeypatch, engine, check):
    """Calls `check` with the token lists of each prefill."""
    if engine.info.batching == "continuous":
        owner, name, lists = engine._runner, "forward", lambda chunks: [c.tokens for c in chunks]
    else:
        owner, name, lists = PaddedModel, "start", lambda _, heads, *rest: heads
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: check(lists(*args)) or original(*args))


@pytest.fixture(params=["continuous", "dynamic"])
def fresh(request, llama):
    return build(llama, batching=request.param)


@pytest.fixture(scope="module")
def healthy(llama):
    return [outcome.text for outcome in run(build(llama), *ROWS)]


def test_out_of_memory_shrinks_the_step(fresh, healthy, monkeypatch, caplog):
    def check(lists):
        if sum(map(len, lists)) > 45:
            raise MemoryError

    break_model(monkeypatch, fresh, check)
    assert [outcome.text for outcome in run(fresh, *ROWS)] == healthy
    assert "out of memory" in caplog.text


def test_request_that_breaks_the_model_fails_alone(fresh, healthy, monkeypatch):
    def check(lists):
        if any(POISON in tokens for tokens in lists):
            raise IndexError("poison")

    break_model(monkeypatch, fresh, check)
    outcomes = run(fresh, *ROWS[:2], {"prompt_token_ids": [5, POISON, 5], "n": 2}, *ROWS[2:])
    assert outcomes.pop(2).end.error_code == "engine_error"
    assert [outcome.text for outcome in outcomes] == healthy
    assert fresh.load().kv_used == 0


def test_broken_device_ends_the_worker_rather_than_every_request(fresh, monkeypatch):
    break_model(monkeypatch, fresh, lambda lists: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(fresh, *ROWS)


def test_interrupted_check_does_not_pass_a_broken_device(llama, monkeypatch):
    engine = build(llama)
    errors = iter([ZeroDivisionError, InterruptedError, ZeroDivisionError])

    def check(lists):
        raise next(errors)

    break_model(monkeypatch, engine, check)
    with pytest.raises(ZeroDivisionError):
        run(engine, ROWS[0])


def test_exception_in_one_variant_fails_only_its_request(fresh, healthy, monkeypatch):
    accept = Variant.accept
    monkeypatch.setattr(Variant, "accept", lambda v, t: 1 / 0 if v.index == 1 else accept(v, t))
    failed, *others = run(fresh, {**ROWS[0], "n": 3}, *ROWS)
    assert failed.end.error_code == "engine_error"
    assert [outcome.text for outcome in others] == healthy
    assert fresh.load().kv_used == 0


def test_room_closes_for_one_priority_and_interactive_overtakes_it(fresh):
    outcomes = {}
    for _ in range(100):
        if all(fresh.room("bulk")):
            outcomes |= add(fresh, *[{**row, "priority": "bulk"} for row in ROWS])
    assert not all(fresh.room("bulk"))
    assert all(fresh.room("interactive"))
    step(fresh, outcomes)
    chat = add(fresh, {"prompt": "Hi", "max_tokens": 1, "priority": "interactive"})
    step(fresh, chat)
    if DEVICE != "cpu":  # where that step had been launched already
        step(fresh, chat)
    assert all(outcome.end for outcome in chat.values())
    assert all(outcome.end for outcome in finish(fresh, outcomes))
    assert all(fresh.room("bulk"))


@pytest.mark.parametrize(
    "heavy",
    [{"n": 128, "ignore_eos": True}, {"labels": [f"{at} " * 40 for at in range(300)]}],
    ids=["variants", "labels"],
)
def test_chat_is_answered_beside_one_that_could_fill_every_step(engine, heavy):
    outcomes = add(engine, {"prompt": "Hi", "priority": "interactive", "tenant": "a", **heavy})
    (hog,) = outcomes
    for _ in range(3):
        step(engine, outcomes)
    outcomes |= add(engine, {**ROWS[0], "priority": "interactive", "tenant": "b"})
    for _ in range(2 * ROWS[0]["max_tokens"]):
        step(engine, outcomes)
    engine.abort(hog)
    assert [bool(outcome.end) for outcome in outcomes.values()] == [False, True]
