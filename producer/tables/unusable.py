"""Answers that the model has finished, but that are of no use in a table."""

import msgspec

from blockq.protocol.errors import Code
from blockq.protocol.request import Request
from blockq.protocol.result import Choice, Result, variants

UNUSABLE = (Code.CUT_OFF, Code.EMPTY_ANSWER, Code.REPETITION, Code.CHECK_FAILED)


def judged(request: Request | None, result: Result) -> Result:
    """A failure if any variant is unusable. Its `text` is then what that variant has."""
    if request is None or result.status != "done" or request.kind != "generate":
        return result
    for variant in variants(result):
        if fault := fault_of(request, variant):
            return rejected(result, variant, *fault)
    return result


def rejected(result: Result, variant: Choice, code: str, error: str) -> Result:
    if result.choices:
        error = f"variant {variant['index']}: {error}"
    return msgspec.structs.replace(
        result, status="error", error_code=str(code), error=error, text=variant["text"]
    )


def as_made(result: Result) -> Result:
    """One that was `rejected`, as the model gave it."""
    if result.error_code not in UNUSABLE:
        return result
    text = result.choices[0]["text"] if result.choices else result.text
    return msgspec.structs.replace(
        result, status="done", error_code=None, error=None, error_field=None, text=text
    )


def is_cut_off(result: Result) -> bool:
    if result.choices and any(choice["finish_reason"] == "length" for choice in result.choices):
        return True
    return result.finish_reason == "length"


def fault_of(request: Request, variant: Choice) -> tuple[Code, str] | None:
    text, calls = variant["text"], variant.get("tool_calls")
    cut = variant["finish_reason"] == "length"
    cause = "the model's context ran out" if request.open_ended else "max_tokens cut it off"
    if variant["finish_reason"] == "repetition":
        return Code.REPETITION, "the model fell into a loop; try sampling, or a repetition_penalty"
    if request.labels:
        return None
    if not (text.strip() or calls):
        if variant.get("reasoning") or variant.get("reasoning_tokens"):
            ending = cause if cut else "then it ended"
            return Code.EMPTY_ANSWER, f"the model gave only thoughts, and {ending}"
        asked_to_cut = cut and (request.max_tokens is not None or request.ignore_eos)
        if not asked_to_cut and request.prompt_logprobs is None:
            return Code.EMPTY_ANSWER, "the model wrote only white space" if cut else _ended(request)
    if cut and (calls or request.must_call):
        return Code.CUT_OFF, f"a call is incomplete: {cause}"
    if request.json_schema is not None and not calls and (cut or request.stop):
        if not _is_whole_json(text, cut):
            cause = cause if cut else "a stop string cut it off"
            return Code.CUT_OFF, f"the JSON is incomplete: {cause}"
    elif cut and request.open_ended and not request.ignore_eos:
        return Code.CUT_OFF, f"the answer is incomplete: {cause}"
    return None


def _ended(request: Request) -> str:
    problem = "the model ended at once" + (", or began with a stop string" if request.stop else "")
    if request.messages is None:
        return f"{problem}; a raw prompt is only continued, so give --chat to have it answered"
    return problem


def _is_whole_json(text: str, cut: bool) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return not (cut and text[-1].isdigit())  # a number may have had more digits
