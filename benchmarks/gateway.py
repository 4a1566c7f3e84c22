"""Calls a second through one gateway, with the echo model behind it, against an earlier release."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.common.checkouts import CHECKOUT, add_earlier_flag, blockq_of
from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts
from benchmarks.common.http_load import calls_a_second
from blockq.settings.engine import ECHO_MODEL

CONNECTIONS, SECONDS, KEY = 64, 3.0, "secret"
TEXT = "The capital of France is"
CHAT = {"messages": [{"role": "user", "content": TEXT}]}
# The path, the body, and what a right reply holds.
CALLS = {
    "chat": ("/v1/chat/completions", CHAT, TEXT),
    "streamed chat": ("/v1/chat/completions", CHAT | {"stream": True}, '"finish_reason":"stop"'),
    "completions": ("/v1/completions", {"prompt": TEXT}, TEXT),
    "embeddings": ("/v1/embeddings", {"input": TEXT}, '"embedding":['),
    "responses": ("/v1/responses", {"input": TEXT}, TEXT),
}


@contextmanager
def served(checkout, *flags):
    """Gives the URL of that checkout's `blockq up`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = ["--model", ECHO_MODEL, "--port", 0, "--data-dir", folder, *flags]
        words = blockq_of(checkout, "up", "--log-level", "error", *settings)
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as up:
            try:
                ready = up.stdout.readline() or sys.exit(f"`up` of {checkout} did not start")
                yield ready.split()[1]
            finally:
                up.terminate()


def rate(url, name, connections, seconds):
    path, body, expected = CALLS[name]
    body = body | {"model": ECHO_MODEL}
    return calls_a_second(url + path, body, expected, KEY, connections, seconds)


def _figures(bench, words, connections, *flags):
    earlier, seconds = bench.arguments.earlier, SECONDS * bench.arguments.scale
    with ExitStack() as stack:
        checkouts = [CHECKOUT, earlier] if earlier else [CHECKOUT]
        urls = [stack.enter_context(served(checkout, *flags)) for checkout in checkouts]
        for name in CALLS:
            for url in urls:
                rate(url, name, connections, seconds / 10)
            rates = bench.in_turns(*(partial(rate, u, name, connections, seconds) for u in urls))
            what = f"{name}, {words}: calls a second"
            if earlier:
                yield Figure.ratio(f"{what} / the earlier release's", *rates, "a second")
            else:
                yield Figure(what, rates[0], f"{seconds:g} s a round")


def busy(bench):
    return _figures(bench, f"{CONNECTIONS} callers", CONNECTIONS)


def keys(bench):
    flags = "--api-keys", f"ann:{KEY}"
    return _figures(bench, f"{CONNECTIONS} callers with a key", CONNECTIONS, *flags)


def lone(bench):
    return _figures(bench, "one caller", 1)


if __name__ == "__main__":
    run_parts(__doc__, busy, keys, lone, own_flags=add_earlier_flag)
