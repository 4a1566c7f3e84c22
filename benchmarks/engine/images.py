"""Images: four questions about each of eight, against transformers' batched `generate`."""

import io
import random
import sys
from functools import partial

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts, seconds
from blockq import Client
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from blockq.worker.model.load import default_threads

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = (
    "Describe this image.",
    "Which word is written in it?",
    "Which shapes do you see?",
    "What colour is the background?",
)
COLOURS = ("red", "green", "blue", "orange", "purple", "brown")
WORDS = ("HARBOUR", "TICKET", "WINTER", "MARKET", "ISLAND", "ENGINE", "KIOSK", "FERRY")
MAX_TOKENS = 32


def own_flags(parser):
    parser.set_defaults(model=MODEL)


def drawing(seed):
    """A PNG of three shapes and a word."""
    chance = random.Random(seed)
    image = Image.new("RGB", (800, 600), chance.choice(("white", "yellow", "pink", "lightblue")))
    pen = ImageDraw.Draw(image)
    for left in (40, 300, 560):
        top, draw = chance.randrange(40, 180), chance.choice((pen.ellipse, pen.rectangle))
        draw((left, top, left + 200, top + 200), fill=chance.choice(COLOURS))
    pen.text((120, 430), WORDS[seed % len(WORDS)], fill="black", font_size=110)
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def chat(image_part, question):
    return [{"role": "user", "content": [image_part, {"type": "text", "text": question}]}]


def with_blockq(client, detail, pairs):
    """A new salt, so that nothing is left of an earlier round."""
    parts = ({"type": "image_url", "image_url": {"url": png, "detail": detail}} for png, _ in pairs)
    rows = [{"messages": chat(part, pair[1])} for part, pair in zip(parts, pairs, strict=True)]
    fields = {"max_tokens": MAX_TOKENS, "temperature": 0, "cache_salt": str(random.random())}
    results = list(client.map(rows, **fields))
    if failed := [result.error for result in results if result.status != "done"]:
        sys.exit(f"a request failed: {failed[0]}")
    return [result.text.strip() for result in results]


def with_transformers(module, processor, detail, pairs):
    chats = [chat({"type": "image"}, question) for _, question in pairs]
    inputs = processor(
        text=processor.apply_chat_template(chats, add_generation_prompt=True),
        images=[[Image.open(io.BytesIO(png))] for png, _ in pairs],
        do_image_splitting=detail != "low",
        padding=True,
        return_tensors="pt",
    )
    tokens = module.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
    replies = tokens[:, inputs["input_ids"].shape[1] :]
    return [text.strip() for text in processor.batch_decode(replies, skip_special_tokens=True)]


def compare(bench, detail):
    """Both in float32, on all cores, and from the bytes of the files to the texts."""
    pairs = [(drawing(seed), each) for each in QUESTIONS for seed in range(bench.scaled(8))]
    torch.set_num_threads(default_threads())
    module = AutoModelForImageTextToText.from_pretrained(bench.model, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(bench.model, backend="pil", padding_side="left")
    plan, texts = Plan.of(model=bench.model, dtype="float32", device="cpu"), {}

    def timed(answer):
        return seconds(lambda: texts.update({answer: answer(detail, pairs)}))

    with Pipeline(plan) as pipeline, Client(pipeline.url) as client:
        sides = partial(with_blockq, client), partial(with_transformers, module, processor)
        for answer in sides:
            answer("low", [(drawing(99), "Is it red? Say yes or no.")])
        ours, theirs = bench.in_turns(*(partial(timed, answer) for answer in sides))
    print(texts[sides[0]][:: bench.scaled(8)], file=sys.stderr)
    same = sum(one == other for one, other in zip(*texts.values(), strict=True))
    yield Figure.ratio(f"{detail} detail: transformers / blockq", theirs, ours)
    basis = f"of {len(pairs)}; greedy, float32"
    yield Figure(f"{detail} detail: equal texts", same, basis, failed=same < len(pairs))


def one_tile(bench):
    return compare(bench, "low")


def all_tiles(bench):
    """Each image is 13 tiles, so this takes about 13 times as long."""
    return compare(bench, "high")


if __name__ == "__main__":
    run_parts(__doc__, one_tile, all_tiles, own_flags=own_flags)
