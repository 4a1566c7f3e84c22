"""Checks a folder of chat templates and model configs against this code. It loads no weights.

Each template must get every part of a conversation into its prompt, and the thoughts, text and
calls that it writes for the assistant must be read back as they were given. Each config is listed
with the path that would run it, or with the reason why none would; a refusal is no failure.
The status is 1 if a template fails.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from blockq.protocol.chat import Json
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.request import Request, parse_request
from blockq.worker.engine.text.chat import ChatTemplate
from blockq.worker.engine.text.parsing.calls import CallReader
from blockq.worker.engine.text.parsing.formats import Call
from blockq.worker.engine.text.parsing.learning import TAG, units
from blockq.worker.engine.text.parsing.thoughts import ThoughtReader
from blockq.worker.engine.text.template import QUESTION, JinjaTemplate, calling, probing_tool

PROPERTIES = {
    "city": {"type": "string"},
    "zip-code": {"enum": ["007", "42"]},
    "days": {"$ref": "#/$defs/Days"},
    "level": {"enum": [1, 2]},
    "exact": {"const": True},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/Place"},
    "zone": {"type": "string"},
}
DEFINITIONS = {
    "Days": {"type": "integer", "description": "probed_definition"},
    "Place": {"type": "object", "properties": {"tags": {"type": "array"}}},
}
ARGUMENTS = {
    "city": 'K\u00f6ln\'s "old" town,\n  C:\\new',
    "zip-code": "42",
    "days": 3,
    "level": 2,
    "exact": True,
    "limit": 1.5,
    "place": {"tags": ["a", "b"]},
    "zone": "probed_first",
}
CALLS: list[Call] = [("probed_sky", ARGUMENTS), ("probed_time", {"zone": "probed_second"})]
TOOLS = [
    probing_tool("probed_sky", PROPERTIES, **{"$defs": DEFINITIONS}),
    probing_tool("probed_time", {"zone": {"type": "string", "description": "Where."}}),
]
THOUGHT, TEXT = "probed_thought", "probed_text"
ASKING = calling(*CALLS) | {"content": TEXT, "reasoning": THOUGHT}
RESULTS = [
    {"role": "tool", "tool_call_id": call["id"], "content": f"probed_result_{at}"}
    for at, call in enumerate(ASKING["tool_calls"])
]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def said(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"probed_{role}_{at}"} for at, role in enumerate(roles)]


CHATS: dict[str, Json] = {
    "two system messages": {"messages": said("system", "system", "user")},
    "a late system message": {"messages": said("user", "assistant", "system", "user")},
    "two questions in a row": {"messages": said("user", "user")},
    "tools": {"messages": said("system", "user"), "tools": TOOLS},
    "parallel calls": {"messages": [QUESTION, ASKING, *RESULTS], "tools": TOOLS},
    "the turn after calls": {
        "messages": [QUESTION, ASKING, *RESULTS, *said("assistant", "user")],
        "tools": TOOLS,
    },
    **{f"effort {each}": {"messages": [QUESTION], "reasoning_effort": each} for each in EFFORTS},
}


def check_prompts(chat: ChatTemplate) -> Iterator[str]:
    for name, fields in CHATS.items():
        try:
            prompt = chat.render(parse_request(fields), "")
        except InvalidRequest as error:
            yield f"{name}: {error}"
            continue
        # Templates leave earlier thoughts out on purpose.
        words = set(re.findall(r"probed_\w+", json.dumps(fields))) - {THOUGHT}
        if lost := sorted(word for word in words if word not in prompt):
            yield f"{name}: the prompt lacks {', '.join(lost)}"


def check_replies(chat: ChatTemplate, template: JinjaTemplate) -> Iterator[str]:
    request = parse_request({"messages": [QUESTION], "tools": TOOLS, "reasoning_effort": "high"})
    try:
        prompt = chat.render(request, "")
    except InvalidRequest:
        return  # `check_prompts` says so
    thoughts, thought = chat.thoughts(request, prompt), {"reasoning": THOUGHT}
    messages = [{"role": "assistant", "content": TEXT} | thought]
    if template.shows_calls and "probed_sky" in prompt:
        messages += [ASKING, calling(*CALLS) | thought, calling(CALLS[0])]
    for message in messages:
        reply = reply_of(template, message, chat.format.markers)
        if "probed" not in reply:
            continue  # it refuses such a message, which a prompt then has in another layout
        if thoughts and thoughts.opened and thoughts.marks.close not in reply:
            reply = THOUGHT + thoughts.marks.close + reply  # the template has no past thoughts
        # Whatever the template leaves out here, a prompt has in another message.
        calls = [call for call in CALLS if call[1]["zone"] in reply]
        wanted = THOUGHT * (THOUGHT in reply), TEXT * (TEXT in reply), calls
        for pieces in ([reply], list(reply)):
            if (found := read(chat, request, prompt, pieces)) != wanted:
                yield f"the reply {reply!r} is read as {found!r}"
                break


def reply_of(template: JinjaTemplate, message: Json, markers: frozenset[str]) -> str:
    thinking = {"enable_thinking": True, "thinking": True, "reasoning_effort": "medium"}
    reply = template.written(message, TOOLS, after_prompt=True, **thinking).rstrip()
    # A turn with calls may end in a tag of its own, at which the model stops.
    last = "".join(units(reply)[-1:])
    ends = re.fullmatch(TAG, last) and last.startswith("<|") and last not in "".join(markers)
    return reply.removesuffix(last) if ends else reply


def read(chat: ChatTemplate, request: Request, prompt: str, pieces: list[str]) -> tuple[Any, ...]:
    calls = CallReader(chat.format, request)
    parts = [("", piece) for piece in pieces]
    if thoughts := chat.thoughts(request, prompt):
        reader = ThoughtReader(thoughts.marks, thoughts.opened, calls)
        parts = [*map(reader.feed, pieces), reader.feed("", final=True)]
    text = "".join(calls.feed(answer) for _, answer in parts) + calls.feed("", final=True)
    functions = (call["function"] for call in calls.calls)
    found = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return "".join(thought for thought, _ in parts), text.strip(), found


def check_template(source: Any) -> list[str]:
    """What is wrong with it."""
    empty = Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=empty, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    chat = ChatTemplate(tokenizer)
    return [*check_prompts(chat), *check_replies(chat, JinjaTemplate(tokenizer))]


def template_in(path: Path) -> Any:
    """A Jinja file's text, or the template in a tokenizer's or a processor's JSON file."""
    if path.suffix in (".jinja", ".jinja2", ".j2"):
        return path.read_text(encoding="utf-8")
    try:
        return json.loads(path.read_bytes())["chat_template"] if path.suffix == ".json" else None
    except (ValueError, LookupError, TypeError):
        return None


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with *.jinja and *.json files, at any depth")
    folder = parser.parse_args(arguments).folder
    templates = failed = configs = refused = 0
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder)
        if source := template_in(path):
            faults = check_template(source)
            templates, failed = templates + 1, failed + bool(faults)
            print(f"{name}: {'FAILED' if faults else 'ok'}", *faults, sep="\n    ")
        elif path.suffix == ".json":
            from blockq.worker.model import preflight  # it needs torch, which takes seconds

            if preflight.is_model_config(path):
                found = preflight.preflight(path)
                configs, refused = configs + 1, refused + (found.path is None)
                print(name, found.path or "refused", *filter(None, [found.reason]), sep=": ")
    if not (templates or configs):
        parser.error(f"{folder} holds no chat template and no model's config")
    print(f"{failed} of {templates} templates fail; {refused} of {configs} configs are refused")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
