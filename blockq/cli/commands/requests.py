"""One request from the shell: `submit`, `result` and `cancel`."""

import logging
import sys
from typing import Any

from blockq.cli.connect import open_client
from blockq.cli.output import print_json, print_text
from blockq.cli.parser import Arguments, Positional, command
from blockq.producer.sdk.client import Handle
from blockq.producer.tables.prompts.chats import with_chat
from blockq.producer.tables.prompts.fields import cell_value
from blockq.producer.tables.read.source import Source, read_text, text_or_file
from blockq.protocol import limits
from blockq.protocol.errors import Code, SetupError
from blockq.protocol.fields import FIELDS, INPUT_FIELDS, POOLED_FIELDS
from blockq.protocol.result import Result
from blockq.settings.commands import ChatSettings, RequestSettings, ResultSettings, SubmitSettings

log = logging.getLogger(__name__)


def request_fields(arguments: Arguments) -> dict[str, Any]:
    fields = arguments.given(RequestSettings)
    if not arguments.typed("model"):  # the variable is there for the workers
        fields.pop("model", None)
    for name, value in fields.items():
        if FIELDS[name].flag == "file" and not value.lstrip().startswith(("{", "[")):
            fields[name] = read_text(value.removeprefix("@"))
    return {
        name: cell_value(name, value) if isinstance(value, str) else value
        for name, value in fields.items()
    }


def chat_settings(arguments: Arguments) -> ChatSettings:
    given = arguments.read(ChatSettings)
    return ChatSettings(chat=given.chat, system=text_or_file("--system", given.system))


@command(
    Positional("text", "PROMPT", "?", "`-` reads standard input"),
    SubmitSettings,
    RequestSettings,
    ChatSettings,
)
def submit_command(arguments: Arguments) -> int:
    fields = request_fields(arguments)
    if arguments.text is not None:
        if not fields.keys().isdisjoint(("prompt", *POOLED_FIELDS)):
            raise SetupError("give the prompt once: as an argument, or with --prompt")
        fields["prompt"] = _standard_input() if arguments.text == "-" else arguments.text
    if fields.keys().isdisjoint(INPUT_FIELDS):
        raise SetupError("give a prompt: blockq submit 'The capital of France is'")
    with open_client(arguments) as client:
        handle = client.submit(**with_chat(fields, chat_settings(arguments)))
        if arguments.read(SubmitSettings).wait:
            return _show(handle, ResultSettings(stream=bool(fields.get("stream"))))
        print_text(handle.id)
    return 0


def _standard_input() -> str:
    content = sys.stdin.buffer.read(limits.REQUEST_BYTES + 4)
    with Source(content) as source, source.open(keep_line_ends=True) as file:
        return file.read()


@command(Positional("id", "ID"), ResultSettings)
def result_command(arguments: Arguments) -> int:
    with open_client(arguments) as client:
        return _show(client.handle(arguments.id), arguments.read(ResultSettings))


def _show(handle: Handle, settings: ResultSettings) -> int:
    if settings.stream:
        print_stream(handle, settings.timeout)
        return 0
    result = handle.result(settings.timeout)
    print_json(result.to_dict())
    return 0 if result.status == "done" else 1


def print_stream(handle: Handle, timeout: float | None = None) -> Result:
    """Raises RequestFailed at the end of a failure."""
    begun = False
    try:
        for piece in handle.stream(timeout):
            print_text(piece, end="")
            begun = True
    except BrokenPipeError:
        raise
    except BaseException:
        print_text("", end="\n" if begun else "")
        raise
    print_text("")
    return handle.result()


@command(Positional("ids", "ID", "+"))
def cancel_command(arguments: Arguments) -> int:
    status = 0
    with open_client(arguments) as client:
        for handle in map(client.handle, arguments.ids):
            if handle.cancel():
                log.info("cancelled", extra={"request_id": handle.id})
                continue
            try:
                ended = handle.result(timeout=0)
            except TimeoutError:
                ended = None
            if ended is None or ended.error_code == Code.NOT_FOUND:
                log.error("there is no such request", extra={"request_id": handle.id})
            else:
                log.warning(
                    "it has ended already: %s", ended.status, extra={"request_id": handle.id}
                )
            if not (ended and ended.status == "cancelled"):
                status = 1
    return status
