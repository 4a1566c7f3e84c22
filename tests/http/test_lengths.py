"""Where an answer ends that has no `max_tokens`, and what OpenAI's formats call that."""

import pytest

from tests.http.services import answers, await_batch, lines, row, start_batch, user

LONG = " ".join(map(str, range(300)))
LOOP = "again " * 3000


@pytest.mark.parametrize(("limit", "chat", "raw"), [(None, 300, 256), (7, 7, 7)])
def test_only_an_operator_limits_a_chat(services, echo_pipeline, limit, chat, raw):
    api = services.gateway(default_max_tokens=limit).api()
    services.jobs()
    batch = start_batch(api, [row("1", LONG)])
    reply = api.chat.completions.create(model="any", messages=user(LONG))
    assert reply.usage.completion_tokens == chat
    assert api.responses.create(model="any", input=LONG).usage.output_tokens == chat
    assert api.completions.create(model="any", prompt=LONG).usage.completion_tokens == raw
    ((_, text),) = answers(api, await_batch(api, batch))
    assert len(text.split()) == chat


def test_a_loop_is_an_answer_that_was_cut(api, services, echo_pipeline):
    services.jobs()
    batch = start_batch(api, [row("1", LOOP)])
    (choice,) = api.chat.completions.create(model="any", messages=user(LOOP)).choices
    assert choice.finish_reason == "length" and len(choice.message.content) < len(LOOP) / 2
    *_, last = api.chat.completions.create(model="any", messages=user(LOOP), stream=True)
    assert last.choices[0].finish_reason == "length"
    response = api.responses.create(model="any", input=LOOP)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    (line,) = lines(api, await_batch(api, batch).output_file_id)
    assert line["response"]["body"]["choices"][0]["finish_reason"] == "length"
