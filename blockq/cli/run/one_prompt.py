"""`blockq run --prompt TEXT`: the answer is printed as text."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from blockq.cli.commands.requests import print_stream
from blockq.cli.output import print_json, print_text
from blockq.producer.sdk.client import Client
from blockq.producer.sdk.core import succeeded
from blockq.producer.tables.unusable import judged
from blockq.protocol.errors import BlockqError
from blockq.protocol.request import parse_request
from blockq.protocol.result import variants


def answer_prompt(fields: dict[str, Any], connect: Callable[[], Client]) -> int:
    if "labels" in fields:
        fields.setdefault("scores", False)
    request = parse_request(fields)  # before a model is loaded
    live = request.n == 1 and not request.labels and fields.get("stream", sys.stdout.isatty())
    # These have more to show than a text.
    as_json = (
        request.kind != "generate"
        or request.callable_tools
        or request.uses("prompt_logprobs")
        or (request.labels and request.scores)
    )
    live = live and not as_json
    client = connect()
    fields["stream"] = bool(live)
    handle = client.submit(**fields)
    client.flush()
    try:
        result = succeeded(judged(request, print_stream(handle) if live else handle.result()))
        if as_json:
            print_json(result.to_dict())
        elif not live:
            for variant in variants(result):
                print_text(variant["text"])
    except (KeyboardInterrupt, BrokenPipeError):
        with suppress(BlockqError):
            handle.cancel()
        raise
    return 0
