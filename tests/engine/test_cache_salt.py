"""KV is reused only among requests with equal salts, named prompts aside."""

from blockq.worker.scheduling.memory.namespace import SHARED
from tests.engine.driving import build, one, run
from tests.support.tiny_models import tiny_model

NAMED = "Answer each question with yes or no, and with nothing more. " * 2
SECRET = {"prompt": "The code of the safe is 4711, and the key is under the mat.", "max_tokens": 4}
SALTS = ["a", "b", None]


def salted(row):
    return [{**row, "cache_salt": salt} for salt in SALTS]


def cached(outcomes):
    return [outcome.end.cached_tokens for outcome in outcomes]


def test_requests_reuse_only_what_their_own_salt_computed(llama):
    engine = build(llama)
    first, again = run(engine, *salted(SECRET)), run(engine, *salted(SECRET))
    assert cached(first) == [0] * 3
    assert cached(again) == [len(SECRET["prompt"]) - 1] * 3
    assert len({outcome.text for outcome in first + again}) == 1
    assert one(engine, **SECRET, cache_salt="c").end.cached_tokens == 0


def test_named_prompt_is_shared_and_what_follows_it_is_not(llama):
    engine, row = build(llama), {**SECRET, "prefix_text": NAMED}
    outcomes = [one(engine, **each) for each in salted(row) * 2]
    whole = outcomes[0].end.prompt_tokens
    assert cached(outcomes) == [0, *[len(NAMED) - 1] * 2, *[whole - 1] * 3]
    assert engine._scheduler.pool.pinned == len(NAMED) // 16


def test_turns_that_a_template_puts_before_the_named_prompt_are_not_shared(tmp_path):
    model = tiny_model("llama", tmp_path)
    (tmp_path / "llama" / "chat_template.jinja").write_text(
        "{% for m in messages[1:] %}{% if loop.last %}{{ messages[0].content }}{% endif %}"
        "{{ m.content }}{% endfor %}"
    )
    turns = [{"role": "user", "content": text} for text in (SECRET["prompt"], "And the door?")]
    engine, row = build(model), {"messages": turns, "prefix_text": NAMED, "max_tokens": 1}
    assert cached(one(engine, **each) for each in salted(row)) == [0] * 3


def test_conversations_on_disk_stay_with_their_salt(llama, tmp_path):
    def restart():
        return build(llama, prompt_cache_dir=str(tmp_path), prompt_cache_all=True)

    cold = one(restart(), **SECRET, cache_salt="a")
    warm = run(restart(), *salted(SECRET))
    assert cached(warm) == [len(SECRET["prompt"]) - 1, 0, 0]
    assert warm[0].text == cold.text


def test_marks_at_one_position_all_count():
    adapter, tokens = SHARED.marked(0, "adapter", "a"), [1, 2, 3]
    spaces = [SHARED, adapter, SHARED.marked(0, "salt", "a"), adapter.marked(0, "salt", "a")]
    assert len({space.keys(tokens)[0] for space in spaces}) == 4
    assert adapter.marked(2, "image", "digest").keys(tokens)[:2] == adapter.keys(tokens)[:2]
    assert tokens == [1, 2, 3]
