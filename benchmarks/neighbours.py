"""One tenant sends the heaviest legal calls, while another keeps making a short one.

Each part starts a pipeline of its own. `--scale` changes how many calls come at once.
"""

import base64
import io
import time
from functools import partial

from benchmarks.common.beside import CHAT, SHORT_CHAT, encoded, neighbours
from benchmarks.common.harness import run_parts
from blockq import Client, QueueFull
from blockq.protocol import limits
from blockq.settings.engine import ECHO_MODEL

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
COMPLETIONS, RESPONSES, EMBEDDINGS = "/v1/completions", "/v1/responses", "/v1/embeddings"
MB = 1 << 20


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}


def turns(count):
    return [{"role": "user", "content": f"turn {number}"} for number in range(count)]


def batch_file(url, bodies):
    rows = ({"custom_id": str(at), "url": url, "body": body} for at, body in enumerate(bodies))
    return b"".join(encoded(row) + b"\n" for row in rows)


def images(bench):
    from PIL import Image

    def part(shade, mode="RGB"):
        Image.new(mode, (7000, 7000), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    body = encoded(chat([*map(part, range(4)), {"type": "text", "text": "What is this?"}]))
    with neighbours(SEEING_MODEL) as pair:
        load = partial(pair.heavy.many, 1, CHAT, body, leave_after=2)
        yield from pair.beside("four PNGs of 7,000 x 7,000, cancelled", load, settle=10)
        most = encoded(chat([part(0, "RGBA")] * limits.IMAGES))
        load = partial(pair.heavy.many, bench.scaled(16), CHAT, most, leave_after=5)
        yield from pair.beside("calls of 32 such PNGs with alpha, cancelled", load, settle=10)


def spaces(bench):
    body = encoded({"query": "a", "documents": [" " * 15_000_000]})
    short = "/v1/rerank", {"query": "a city", "documents": ["Paris", "cheese"]}
    with neighbours(RERANKER) as pair:
        yield from pair.refusal("15 million spaces", "/v1/rerank", body)
        load = partial(pair.heavy.many, 1, "/v1/rerank", body)
        yield from pair.beside("a document of 15 million spaces", load, short)
        taken = {"1 million spaces": " " * 1_000_000 + "a"}
        taken["4 million spaces with a few words"] = ("a" + " " * 59) * 69_000
        for case, text in taken.items():
            body = {"query": "a", "documents": [text], "max_chunks_per_doc": 200}
            load = partial(pair.heavy.many, bench.scaled(4), "/v1/rerank", body, leave_after=10)
            yield from pair.beside(f"documents of {case}, cancelled", load, short)
        prose = {"query": "a", "documents": ["So it goes. " * 330_000]}
        prose["max_chunks_per_doc"] = limits.CHUNKS
        load = partial(pair.heavy.many, bench.scaled(16), "/v1/rerank", prose, leave_after=10)
        yield from pair.beside("documents of 4 MB in 1,000 parts, cancelled", load, short)


def tools(bench):
    def offering(size, count=limits.TOOLS):
        text = {"type": "string", "description": "one of its many parameters"}
        names = range(size // count // len(encoded({"p000": text})) - 2)
        schema = {"type": "object", "properties": {f"p{at:03}": text for at in names}}
        listed = [{"name": f"f{at}", "parameters": schema} for at in range(count)]
        listed = [{"type": "function", "function": function} for function in listed]
        return encoded(chat("Hi", tools=listed, tool_choice="required"))

    with neighbours(bench.model) as pair:
        yield from pair.refusal("6 MB of tools", CHAT, offering(6_000_000))
        load = partial(pair.heavy.many, bench.scaled(4), CHAT, offering(limits.TOOLS_BYTES))
        yield from pair.beside("tools at their limit", load)
        load = partial(pair.heavy.many, bench.scaled(16), CHAT, offering(24_000, 8), leave_after=5)
        yield from pair.beside("tools that nearly fill the context, cancelled", load)


def generation(bench):
    long, words = "So it goes. " * 1000, [f"w{number}" for number in range(80_000)]
    texts = ({"type": "string", "maxLength": 50 + at} for at in range(300))
    slow = {"anyOf": [{"type": "array", "items": text} for text in texts]}
    many = {"n": limits.VARIANTS, "max_tokens": 20, "ignore_eos": True}
    shapes = {
        "128 variants with slow masks": chat(
            "Hi", json_schema=slow, n=limits.VARIANTS, max_tokens=20
        ),
        "schemas of 80,000 choices": chat("Hi", json_schema={"enum": words}),
        "1,024 labels after 4,000 tokens": chat(long, labels=words[: limits.LABELS]),
        "128 variants with 64 long stops": chat(
            "Hi", stop=[word.ljust(1024, "a") for word in words[: limits.STOPS]], **many
        ),
        "20 alternatives for 8,000 prompt tokens": chat(long * 2, prompt_logprobs=20),
    }
    with neighbours(bench.model) as pair:
        yield from pair.refusal("20,000 messages", CHAT, {"messages": turns(limits.MESSAGES)})
        yield from pair.refusal("a prompt of 16 MB", CHAT, chat("So it goes. " * 1_390_000))
        for case, body in shapes.items():
            load = partial(pair.heavy.many, bench.scaled(16), CHAT, encoded(body), leave_after=10)
            yield from pair.beside(f"{case}, cancelled", load)


def batch_lines(bench):
    copies = {"prompt": "a" * 100_000, "n": limits.VARIANTS, "seed": 1}
    files = {
        "a batch of 100 MB of newlines": b"\n" * 100 * MB,
        "a batch with a line of 17 MB": batch_file(COMPLETIONS, [{"prompt": "a" * 17 * MB}]),
        "a batch of rows of 15 MB": batch_file(
            COMPLETIONS, ({"prompt": str(at) + "a" * 15_000_000} for at in range(6))
        ),
        "a batch of results of 13 MB": batch_file(
            COMPLETIONS, (copies | {"seed": at} for at in range(bench.scaled(40)))
        ),
        "a batch of copies with results of 13 MB": batch_file(
            COMPLETIONS, [copies] * bench.scaled(100)
        ),
    }
    with neighbours(ECHO_MODEL) as pair:
        heavy, other = pair.heavy, pair.other
        small_id = other.upload(batch_file(CHAT, [SHORT_CHAT[1]]))

        def run(content):
            return heavy.await_batch(heavy.start_batch(heavy.upload(content), COMPLETIONS))[
                "status"
            ]

        def short():
            other.await_batch(other.start_batch(small_id, CHAT))

        for case, content in files.items():
            yield from pair.beside(f"{case}, and a short batch", partial(run, content), short)


def batch_output(bench):
    with neighbours(ECHO_MODEL, {"max_stored_mb": 32}) as pair:
        pair.limit_redis(96)

        def run(content):
            batch = pair.heavy.start_batch(pair.heavy.upload(content), EMBEDDINGS)
            ended = pair.heavy.await_batch(batch)
            return f"{ended['status']} with {ended['request_counts']}"

        for rows in (30, 1):  # the output of the second fits the quota
            content = batch_file(EMBEDDINGS, [{"input": ["a"] * 2048}] * rows)
            case = f"an embeddings batch of {len(content) // 1000} KB"
            yield from pair.beside(case, partial(run, content))


def batches(bench):
    rows = bench.scaled(30_000)
    large = batch_file(CHAT, (chat(f"row {number}") for number in range(rows)))
    with neighbours(ECHO_MODEL) as pair:
        heavy, other = pair.heavy, pair.other
        large_id, small_id = heavy.upload(large), other.upload(batch_file(CHAT, [SHORT_CHAT[1]]))

        def load():
            started = [heavy.start_batch(large_id, CHAT) for _ in range(4)]
            for batch in started:
                heavy.await_batch(batch, ["validating"])
            return "validated"

        def short():
            other.await_batch(other.start_batch(small_id, CHAT))

        yield from pair.beside(f"four batches of {rows:,} rows, and a short batch", load, short, 10)


def conversations(bench):
    with neighbours(ECHO_MODEL) as pair:
        yield from pair.refusal("100,000 items", RESPONSES, {"input": turns(100_000)})
        first = pair.heavy.get(RESPONSES, {"input": turns(limits.MESSAGES - 2)})["id"]
        body = {"previous_response_id": first, "input": "And then?"}
        load = partial(pair.heavy.many, bench.scaled(40), RESPONSES, body)
        yield from pair.beside("calls that follow the longest conversation", load)


def bodies(bench):
    wide = [{"role": "user", "content": "😀" + "a" * (16 * MB - 999)}, *turns(1)]
    lists = [{"role": "user", "content": "Hi", "name": [[[]]] * (limits.VALUES // 2 - 10)}]
    with neighbours(ECHO_MODEL) as pair:
        yield from pair.refusal("5 million lists", CHAT, chat("Hi", metadata=[[]] * 5_000_000))
        for case, messages in {"bodies of 16 MB": wide, "bodies of 500,000 lists": lists}.items():
            load = partial(pair.heavy.many, bench.scaled(32), CHAT, encoded({"messages": messages}))
            yield from pair.beside(case, load)
        small = chat("Hi", metadata=[[]] * 3000)
        load = partial(pair.heavy.many, bench.scaled(500), CHAT, small)
        yield from pair.beside("a flood of the costliest small calls", load)


def expansions(bench):
    shapes = {
        "calls of 1,024 prompts": (COMPLETIONS, {"prompt": ["a b"] * 1024, "n": 4}),
        "streams of 1,024 prompts": (COMPLETIONS, {"prompt": ["a b"] * 1024, "stream": True}),
        "calls of 2,048 texts to embed": (EMBEDDINGS, {"input": ["a b"] * 2048}),
        "results of 50 MB": (COMPLETIONS, {"prompt": "a" * 400_000, "n": limits.VARIANTS}),
    }
    with neighbours(ECHO_MODEL) as pair:
        for case, (path, body) in shapes.items():
            load = partial(pair.heavy.many, bench.scaled(16), path, encoded(body))
            yield from pair.beside(case, load)


def stored_results(bench):
    with neighbours(ECHO_MODEL) as pair, Client(pair.pipeline.url) as client:
        pair.limit_redis(256)

        def load():
            for sent in range(1000):
                try:
                    client.submit("a" * 100_000, n=16, tenant="heavy")
                except QueueFull:
                    return f"refused after {sent} requests"
                time.sleep(0.01)
            return "never refused"

        yield from pair.beside("results of 1.6 MB that nobody deletes", load)


if __name__ == "__main__":
    cases = images, spaces, batch_output, conversations, batches, tools
    run_parts(__doc__, *cases, generation, batch_lines, bodies, expansions, stored_results)
