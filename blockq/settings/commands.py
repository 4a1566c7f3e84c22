"""Settings of the command line and of the local supervisor."""

from dataclasses import dataclass
from typing import Literal

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "the least important messages to show"
    )
    log_format: Literal["text", "json"] = setting("text", "`json` writes one object a line")


@dataclass(frozen=True, kw_only=True)
class PipelineSettings(Settings):
    workers: int | None = setting(
        None, "workers to start; by default one for each visible GPU, or else one", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class StorageSettings(Settings):
    data_dir: str | None = setting(
        None, "folder that keeps the queue; for `up` by default `~/.local/state/blockq/up`"
    )


@dataclass(frozen=True, kw_only=True)
class EncodingSettings(Settings):
    encoding: str | None = setting(None, "of the input, as in `cp1251`; by default it is detected")


@dataclass(frozen=True, kw_only=True)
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
    input_format: Literal[
        "auto", "jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "xlsx"
    ] = setting("auto", "`auto` goes by the name of the file and by its content")
    sheet: str | None = setting(None, "of a workbook; by default the one that has the columns")
    rows_key: str | None = setting(None, "key of a JSON object under which the rows are")
    header: str | None = setting(
        None, "names the columns of a file that has no header, or whose rows are lists, as `A,B`"
    )
    delimiter: str | None = setting(None, "between CSV cells; by default it is detected")
    quotes: Literal["auto", "cells", "text"] = setting(
        "auto", "whether quotes in a TSV or CSV file enclose cells or are text"
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    output: str | None = setting(None, "file to write; by default standard output")
    output_format: Literal["auto", "jsonl", "json", "csv", "tsv", "parquet", "xlsx", "npy"] = (
        setting("auto", "`auto` goes by the name of the output, and is `jsonl` otherwise")
    )
    overwrite: bool = setting(False, "replace an output that is finished, or is another's")
    column: str | None = setting(None, "name of the answer's column; by default `text`")
    spread: bool = setting(False, "give each field of `--json-schema` a column of its own")
    dry_run: bool = setting(False, "write no output: check the rows, count tokens, time a sample")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Settings):
    chat: bool | None = setting(
        None, "send a prompt as a user's message; a `--template` is, if the model can chat"
    )
    system: str | None = setting(None, "system message, or `@FILE`; implies `--chat`")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat is False and self.system is not None:
            raise SetupError("a system message needs a chat, and cannot go with a raw prompt")


@dataclass(frozen=True, kw_only=True)
class SubmitSettings(Settings):
    wait: bool = setting(False, "wait, and print the result instead of the id")


@dataclass(frozen=True, kw_only=True)
class ResultSettings(Settings):
    timeout: float | None = setting(None, "seconds to wait; by default no limit", minimum=0)
    stream: bool = setting(False, "print the text as it is made, instead of the result")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    json: bool = setting(False, "print one line of JSON instead of tables")
    watch: bool = setting(False, "go on, and show it afresh until Ctrl-C")
    interval: float = setting(1.0, "seconds between readings, with `--watch`", minimum=0.05)


@dataclass(frozen=True, kw_only=True)
class DeadSettings(Settings):
    all: bool = setting(False, "act on every dead letter")


@dataclass(frozen=True, kw_only=True)
class RequestSettings(Settings):
    """A request's fields as flags. `Request` has their defaults and checks their values."""

    model: str | None = setting(None, "the served model that answers; only as a flag")
    prompt: str | None = setting(None, "text to continue, used as it is")
    messages: str | None = setting(None, "a conversation, as a JSON list")
    prompt_token_ids: str | None = setting(None, "token ids, as a JSON list")
    embed: str | None = setting(None, "text to embed; with a file, a template such as `{text}`")
    query: str | None = setting(None, "what a reranker scores for; with a file, also a template")
    document: str | None = setting(None, "what a reranker scores; with a file, a template")
    classify: str | None = setting(None, "text for a classifier; with a file, a template")
    dimensions: int | None = setting(None, "keep only this many numbers of an embedding")
    prompt_name: str | None = setting(None, "which of an embedder's prompts to use, as `query`")
    truncate: str | None = setting(
        None, "what a long text to embed or score loses: `end`, `start`, or `none` to fail"
    )
    truncate_prompt_tokens: int | None = setting(None, "cut what is embedded or scored to this")
    max_tokens_per_query: int | None = setting(None, "cut a reranker's query to this many tokens")
    max_tokens_per_doc: int | None = setting(None, "the same for its document")
    max_chunks_per_doc: int | None = setting(None, "score a document by its best of so many parts")
    id: str | None = setting(None, "the same id and content again is the same request")
    prefix: str | None = setting(None, "named prompt to put first")
    max_tokens: int | None = setting(
        None, "tokens to make at most; by default a chat runs to its end, and a raw prompt gets 256"
    )
    min_tokens: int | None = setting(None, "tokens to make before the answer may end")
    stop: str | None = setting(None, "text that ends the answer, or a JSON list; may be repeated")
    ignore_eos: bool | None = setting(None, "go on past the model's end tokens")
    temperature: float | None = setting(None, "0 is greedy; by default the model's own")
    top_p: float | None = setting(None, "sample from the likeliest tokens that add up to this")
    top_k: int | None = setting(None, "sample from this many of the likeliest tokens")
    min_p: float | None = setting(None, "drop tokens below this share of the likeliest")
    seed: int | None = setting(None, "makes sampling repeatable")
    repetition_penalty: float | None = setting(None, "above 1, tokens seen before are less likely")
    presence_penalty: float | None = setting(None, "taken off the logits of tokens already made")
    frequency_penalty: float | None = setting(None, "the same, once for each time they were made")
    logit_bias: str | None = setting(None, "added to the logits of token ids, as a JSON object")
    stream: bool | None = setting(None, "publish text as it is made")
    n: int | None = setting(None, "variants to make")
    logprobs: int | None = setting(None, "give token probabilities, with this many alternatives")
    prompt_logprobs: int | None = setting(None, "the same for the tokens of the prompt")
    labels: str | None = setting(None, "answers to score, as `yes,no` or as a JSON list")
    whole_labels: bool | None = setting(None, "a label's score includes that the answer ends there")
    json_schema: str | None = setting(None, "schema that the answer follows: JSON, or a file")
    tools: str | None = setting(None, "functions that the model may call: a JSON list, or a file")
    tool_choice: str | None = setting(None, "`auto`, `none`, `required` or a function's name")
    parallel_tool_calls: bool | None = setting(None, "allow several calls in one answer")
    prefer_strict: bool | None = setting(None, "hold tools to their schemas unless they opt out")
    reasoning_effort: str | None = setting(None, "how much to think: `none`, `low`, `high`, ...")
    max_reasoning_tokens: int | None = setting(None, "tokens to think for at most")
    chat_template_kwargs: str | None = setting(None, "the chat template's variables, as JSON")
    continue_final_message: bool | None = setting(None, "go on with the last message")
    priority: Literal["interactive", "normal", "bulk"] | None = setting(
        None, "who goes first; `bulk` for a file and `normal` otherwise"
    )
    tenant: str | None = setting(None, "tenants of one priority get equal shares")
    cache_salt: str | None = setting(None, "only requests with the same salt reuse each other's KV")
    timeout: float | None = setting(None, "seconds after which the request expires")
    ttl: float | None = setting(None, "seconds for which the result stays; 7 days unless given")
    metadata: str | None = setting(None, "text or JSON that comes back with the result")
    webhook: str | None = setting(None, "URL to call with the result")
