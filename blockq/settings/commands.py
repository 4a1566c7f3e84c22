"""Settings of the command line and of the local supervisor."""

from typing import Literal

from blockq.protocol.errors import SetupError
from blockq.protocol.fields import FIELDS, Field
from blockq.settings.declare import Settings, setting
from blockq.settings.formats import INPUT_FORMATS, OUTPUT_FORMATS


class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "the least important messages to show"
    )
    log_format: Literal["text", "json"] = setting("text", "`json` writes one object a line")


class PipelineSettings(Settings):
    workers: int | None = setting(
        None, "workers to start; by default one for each visible GPU, or else one", minimum=0
    )


class StorageSettings(Settings):
    data_dir: str | None = setting(
        None, "folder that keeps the queue; for `up` by default `~/.local/state/blockq/up`"
    )


class EncodingSettings(Settings):
    encoding: str | None = setting(None, "of the input, as in `cp1251`; by default it is detected")


class InputSettings(EncodingSettings):
    image: str | None = setting(
        None, "an image for each row's prompt, as a template such as `scans/{file}`"
    )
    template: str | None = setting(
        None, "builds prompts from columns: `Summarise: {text}`; `@FILE` reads it from a file"
    )
    data: str | None = setting(None, "columns that are data whatever their names, as `A,B`")
    fields: str | None = setting(None, "columns that set request fields, as `A,B`")
    limit: int | None = setting(None, "take only this many rows, from the start", minimum=1)
    input_format: str = setting(
        "auto",
        "`auto` goes by the name of the file and by its content",
        choices=("auto", *INPUT_FORMATS),
    )
    sheet: str | None = setting(None, "of a workbook; by default the one that has the columns")
    rows_key: str | None = setting(None, "key of a JSON object under which the rows are")
    header: str | None = setting(
        None, "names the columns of a file that has no header, or whose rows are lists, as `A,B`"
    )
    delimiter: str | None = setting(None, "between CSV cells; by default it is detected")
    quotes: Literal["auto", "cells", "text"] = setting(
        "auto", "whether quotes in a TSV or CSV file enclose cells or are text"
    )


class OutputSettings(Settings):
    output: str | None = setting(
        None, "file, URL, or `FOLDER/` of shards to write; by default standard output"
    )
    shard_rows: int = setting(100_000, "rows in each file, where `-o` is a folder", minimum=1)
    output_format: str = setting(
        "auto",
        "`auto` goes by the name of the output, and is `jsonl` otherwise",
        choices=("auto", *OUTPUT_FORMATS),
    )
    overwrite: bool = setting(
        False, "replace an output that is finished or another's, with fresh answers"
    )
    column: str | None = setting(None, "name of the answer's column; by default `text`")
    spread: bool = setting(False, "give each field of `--json-schema` a column of its own")
    dry_run: bool = setting(False, "write no output: check the rows, count tokens, time a sample")


class JobSettings(Settings):
    detach: bool = setting(False, "hand the rows over as a kept job, print its name, and return")
    name: str | None = setting(None, "of the job, for `blockq job`; by default after its file")
    deadline: str | None = setting(None, "when the job should be done, as in `07:00` or `90m`")


class ChatSettings(Settings):
    chat: bool | None = setting(
        None, "send a prompt as a user's message; a `--template` is, if the model can chat"
    )
    system: str | None = setting(None, "system message, or `@FILE`; implies `--chat`")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat is False and self.system is not None:
            raise SetupError("a system message needs a chat, and cannot go with a raw prompt")


class SubmitSettings(Settings):
    wait: bool = setting(False, "wait, and print the result instead of the id")


class ResultSettings(Settings):
    timeout: float | None = setting(None, "seconds to wait; by default no limit", minimum=0)
    stream: bool = setting(False, "print the text as it is made, instead of the result")


class StatusSettings(Settings):
    json: bool = setting(False, "print one line of JSON instead of tables")
    watch: bool = setting(False, "go on, and show it afresh until Ctrl-C")
    interval: float = setting(1.0, "seconds between readings, with `--watch`", minimum=0.05)


class DeadSettings(Settings):
    all: bool = setting(False, "act on every dead letter")


def _as_flags(fields: list[Field]) -> type[Settings]:
    types, settings = {}, {}
    for field in fields:
        # What is neither a number nor a switch is given as text, and read like a table's cell.
        types[field.name] = field.type if field.type in (int, float, bool) else str
        help = field.help + ("; or a file that holds it" if field.flag == "file" else "")
        if default := field.unset or field.default:
            help += f" (default: {'on' if default is True else default})"
        settings[field.name] = setting(None, help, choices=field.choices)
    return type("RequestSettings", (Settings,), {"__annotations__": types, **settings})


# A request's fields as flags. Only those that are given count, and `parse_request` checks them.
RequestSettings = _as_flags([field for field in FIELDS.values() if field.flag != "none"])
