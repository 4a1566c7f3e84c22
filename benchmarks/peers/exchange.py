"""A driver's side of the exchange with `blockq bench`: JSON lines on standard input and output.

A driver runs in its peer's own environment, so it imports nothing from blockq.
"""

import json
import os
import sys
import time
from collections import deque


def configuration():
    """The model, thread count, dtype, longest sequence, end tokens and the user's options."""
    return json.loads(sys.argv[1])


def serve(build):
    """Answer each line of rows with their timings, until standard input ends.

    A peer has `describe()`, `prepare(rows)`, which empties its caches and may tune it, and
    `run(rows)`, which gives each row's (first token's time, last token's time, tokens).
    """
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # peers print as they please
    peer = build(configuration())
    print(json.dumps(peer.describe()), file=replies)
    for line in sys.stdin:
        rows = json.loads(line)
        peer.prepare(rows)
        timings = peer.run(rows)
        print(json.dumps({"timings": timings, **peer.describe()}), file=replies)


def held_to(row):
    """Its labels and its schema, each None if it has none."""
    extra = row.get("extra", {})
    return extra.get("labels"), extra.get("json_schema")


def warm_up_row(rows):
    """Like the first row but with other tokens, so that only its grammar is ready afterwards."""
    return rows[0] | {"tokens": list(range(10, 42)), "max_tokens": 2, "at": 0}


def one_of(labels):
    """A grammar, in the notation that llama.cpp and xgrammar share."""
    return "root ::= " + " | ".join(json.dumps(label, ensure_ascii=False) for label in labels)


class Clock:
    """Seconds since the run began, and the rows that have arrived by then."""

    def __init__(self, rows):
        self.coming = deque(enumerate(rows))
        self.started = time.perf_counter()

    def now(self):
        return time.perf_counter() - self.started

    def arrivals(self, wait):
        """Each row that is due, once, with its index. With `wait`, sleeps for the next one."""
        if wait and self.coming:
            time.sleep(max(self.coming[0][1]["at"] - self.now(), 0))
        due = []
        while self.coming and self.coming[0][1]["at"] <= self.now():
            due.append(self.coming.popleft())
        return due
