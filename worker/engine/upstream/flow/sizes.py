"""What a task will take behind --upstream, where no tokenizer is at hand."""

from typing import NamedTuple

import msgspec

from blockq.protocol.images import outline_of
from blockq.worker.engine.contract import Task, check_copies
from blockq.worker.engine.upstream.subtasks.generation import CHARACTERS_PER_TOKEN

_VALUE_BYTES = 100  # of text, that take as long to put into a body as one nested value does


class SizedTask(NamedTuple):
    task: Task
    tokens: int  # of its prompt, for the tenants' shares
    size: int  # of each call's body


def sized(task: Task) -> SizedTask:
    """Raises InvalidRequest."""
    request, named = task.request, task.prefix_text or ""
    texts = [
        *(text for text in request.inputs.values() if isinstance(text, str)),
        *map(outline_of, request.messages or ()),
    ]
    characters = len(named) + sum(map(len, texts))
    tokens = len(request.prompt_token_ids or ()) + characters // CHARACTERS_PER_TOKEN
    check_copies(request, tokens)
    body = msgspec.json.encode(request)
    nested = body.count(b"{") + body.count(b"[") + 8 * len(request.messages or ())
    return SizedTask(task, tokens, len(named) + len(body) + _VALUE_BYTES * nested)
