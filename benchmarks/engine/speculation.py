"""Speculation: requests that copy from their prompt, and requests that do not."""

import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts

PASSAGE = (
    "The ferry leaves the north pier at seven, and it reaches the island shortly before nine. "
    "Passengers who bring a bicycle should board first, because the racks are behind the engine "
    "room. In winter the crossing is often rough, and the captain may decide to wait in the "
    "harbour until the wind has dropped. Tickets can be bought on board, but they cost less at "
    "the kiosk beside the fish market. The last boat returns at half past six, and there is no "
    "hotel on the island."
)
MISTAKES = {"leaves": "leafs", "because": "becuase", "often": "ofen", "bought": "buyed"}
QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Give me some advice for a first day at work.",
    "How does a bicycle stay upright?",
)


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def timed(bench, client, requests, texts):
    """Seconds to the last result, prompts included. `texts` collects the answers of all runs."""
    results = list(client.map(request | {"cache_salt": bench.words(4)} for request in requests))
    texts.add(tuple(result.text for result in results))
    if len(texts) > 1 or any(result.status != "done" for result in results):
        sys.exit(f"the answers differ, or have failed: {texts}")
    return max(result.total_ms for result in results) / 1000


def copying(bench):
    """One worker after the other, as only a large model copies faithfully."""
    faulty = PASSAGE
    for right, wrong in MISTAKES.items():
        faulty = faulty.replace(right, wrong)
    prompts = {
        "fix a text": f"Correct the spelling. Give only the corrected text.\n\n{faulty}",
        "repeat a text": f"{PASSAGE}\n\nRepeat the text above, word for word.",
    }
    jobs = [([chat(text, max_tokens=bench.scaled(128))], set()) for text in prompts.values()]
    times = []
    for setting in ("off", "auto"):
        with bench.pipeline(speculate=setting) as (_, client):
            times.append(bench.in_turns(*(partial(timed, bench, client, *job) for job in jobs)))
    for name, (_, texts), off, on in zip(prompts, jobs, *times, strict=True):
        print(f"{name}: {texts}", file=sys.stderr)
        yield Figure.ratio(f"{name}: time off / on", off, on)


def other(bench):
    fields = {"max_tokens": bench.scaled(64), "ignore_eos": True}
    sampled = fields | {"temperature": 1.0, "seed": 0}
    jobs = {
        "one greedy answer": [chat(QUESTIONS[1], **fields)],
        "one sampled story": [chat(QUESTIONS[0], **sampled)],
        "four sampled answers": [chat(question, **sampled) for question in QUESTIONS],
    }
    with ExitStack() as stack:
        clients = [stack.enter_context(bench.pipeline(speculate=s))[1] for s in ("off", "auto")]
        for name, requests in jobs.items():
            texts = set()
            off, on = bench.in_turns(*(partial(timed, bench, c, requests, texts) for c in clients))
            yield Figure.ratio(f"{name}: time on / off", on, off)


if __name__ == "__main__":
    run_parts(__doc__, copying, other)
