"""Other ways to lay out the same conversation, for templates that drop or refuse a part of it.

Each function keeps every word, and leaves alone a conversation that has nothing for it to change.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from blockq.protocol.chat import Json, earlier_thoughts

Content = str | list[Json]  # a list only if it has images
THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking")  # each family reads one of them


def joined(*contents: Content, between: str = "\n\n") -> Content:
    if all(isinstance(each, str) for each in contents):
        return between.join(str(each) for each in contents if each)
    parts: list[Json] = []
    for part in (part for each in contents if each for part in as_parts(each)):
        if parts and parts[-1]["type"] == part["type"] == "text":
            part = {"type": "text", "text": parts.pop()["text"] + between + part["text"]}
        parts.append(part)
    return parts


def as_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def one_leading_system(messages: Sequence[Json]) -> list[Json]:
    """The system messages at the start become one."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    return [_merged(leading), *messages[len(leading) :]] if leading else list(messages)


def no_later_system(messages: Sequence[Json]) -> list[Json]:
    """Also, a later one becomes the user's where it stands, since it may say "from now on"."""
    first, *rest = one_leading_system(messages)
    return [first, *no_system(rest)] if first["role"] == "system" else no_system(messages)


def no_system(messages: Sequence[Json]) -> list[Json]:
    """Each system message becomes a part of the user's message beside it."""
    turns = []
    for _, run in _runs(messages, lambda message: message["role"] in ("system", "user")):
        if any(message["role"] == "system" for message in run):
            run = [_merged(run) | {"role": "user"}]
        turns += run
    return turns


def alternating(messages: Sequence[Json]) -> list[Json]:
    """Neighbours of one role become one message, unless they are calls or results."""
    turns = []
    for role, run in _runs(messages, lambda each: not each.get("tool_calls") and each["role"]):
        turns += [_merged(run)] if role in ("user", "assistant") else run
    return turns


def results_in_order(messages: Sequence[Json]) -> list[Json]:
    """That of their calls, which is all that pairs them in a prompt without ids."""
    turns = []
    for message, results in _exchanges(messages):
        places = {call["id"]: at for at, call in enumerate(message.get("tool_calls", ()))}
        if all(result.get("tool_call_id") in places for result in results):
            results.sort(key=lambda result: places[result["tool_call_id"]])
        turns += [message, *results]
    return turns


def images_after_results(messages: Sequence[Json]) -> list[Json]:
    """The images in tools' results follow those, in a message from the user."""
    turns = []
    for role, run in _runs(messages, lambda message: message["role"]):
        images: list[Json] = []
        for message in run:
            if role == "tool" and isinstance(parts := message["content"], list):
                images += [part for part in parts if part["type"] != "text"]
                texts = (part.get("text", "(The image follows.)") for part in parts)
                message = message | {"content": "\n".join(texts)}
            turns.append(message)
        turns += [{"role": "user", "content": images}] if images else []
    return turns


def one_call_each(messages: Sequence[Json]) -> list[Json]:
    """Parallel calls become calls in a row, each followed by its result."""
    turns = []
    for message, results in _exchanges(results_in_order(messages)):
        calls = message.get("tool_calls", ())
        ids = {call["id"] for call in calls}
        for call in calls[:-1]:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": "", "tool_calls": calls[-1:]}
            # A result that names none of the calls belongs to the one whose turn it is.
            if results and results[0].get("tool_call_id") not in ids - {call["id"]}:
                turns.append(results.pop(0))
        turns += [message, *results]
    return turns


def text_in_thoughts(messages: Sequence[Json]) -> list[Json]:
    """The text beside calls ends the thoughts that led to them."""
    turns = []
    for message in messages:
        if _has_both(message) and (thoughts := earlier_thoughts(message)):
            thoughts = f"{thoughts}\n\n{message['content']}"
            message = message | {"content": ""} | dict.fromkeys(THOUGHT_KEYS, thoughts)
        turns.append(message)
    return turns


def text_before_calls(messages: Sequence[Json]) -> list[Json]:
    """The text beside calls gets a message of its own."""
    turns = []
    for message in messages:
        if _has_both(message):
            turns.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return turns


def text_once_a_turn(messages: Sequence[Json]) -> list[Json]:
    """All that the assistant says between two of the user's messages goes into its last text."""
    turns = []
    apart = text_before_calls(messages)
    for _, run in _runs(apart, lambda message: message["role"] in ("assistant", "tool")):
        said = [each for each in run if each["role"] == "assistant" and "tool_calls" not in each]
        for message in run:
            if said and message is said[-1]:
                turns.append(_merged(said))
            elif message["role"] != "assistant" or "tool_calls" in message:
                turns.append(message)
    return turns


def _has_both(message: Json) -> bool:
    return bool(message.get("tool_calls") and message["content"])


def _merged(run: Sequence[Json]) -> Json:
    return run[-1] | {"content": joined(*(message["content"] for message in run))}


def _runs(
    messages: Sequence[Json], key: Callable[[Json], object]
) -> Iterator[tuple[object, list[Json]]]:
    return ((value, list(run)) for value, run in itertools.groupby(messages, key))


def _exchanges(messages: Sequence[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message, with the results that follow it."""
    exchanges: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges
