"""A model that sees images writes what transformers writes, and encodes each image once."""

import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from blockq.protocol import images
from blockq.protocol.errors import InvalidRequest, Unavailable
from blockq.protocol.images import images_of
from blockq.worker.engine import turns
from blockq.worker.engine.images import encoder, pixels
from blockq.worker.engine.images.pixels import decode
from blockq.worker.engine.images.support import CannotSee, vision_family
from blockq.worker.engine.work import Stopped, Work
from blockq.worker.model.describe import read_decoder
from blockq.worker.model.families import VISION
from blockq.worker.model.images.processor import load_processor
from blockq.worker.model.images.sizes import least_tokens, shrinking
from tests.engine.driving import add, build, build_tight, finish, one, run, step, task
from tests.support.pictures import asking, image_part, picture, saved, url_of
from tests.support.seeing_models import KINDS, seeing_model
from tests.support.tiny_models import tiny_model

GREEDY = {"max_tokens": 6, "temperature": 0, "logprobs": 0}
WIDE, TALL, TWIN = picture(1), picture(2, (24, 50)), picture(3)
# The third differs from the first only in its pixels, and the fourth only in its question.
CHATS = [
    [WIDE, "What is it?"],
    ["Compare ", TALL, " with ", WIDE, "."],
    [TWIN, "What is it?"],
    [WIDE, "And why?"],
    ["No image here."],
]


def rows(chats):
    return [{"messages": asking(*chat), **GREEDY} for chat in chats]


def expected(model, chats, **options):
    """The tokens, and their log-probabilities."""
    module = AutoModelForImageTextToText.from_pretrained(model, attn_implementation="eager")
    if module.config.model_type == "idefics3":
        processor = AutoProcessor.from_pretrained(model)
    else:  # some of these cannot load as a whole without torchvision
        family = VISION[module.config.model_type]
        processor = load_processor(model, Path(model), family, AutoTokenizer.from_pretrained(model))
    mark = "<boi><image><eoi>" if "qwen" in module.config.model_type else "<image>"
    found = []
    for chat in chats:
        said = "".join(piece if isinstance(piece, str) else mark for piece in chat)
        inputs = processor(
            text=[f"<s>user\n{said}<|endoftext|><s>assistant\n"],
            images=[piece for piece in chat if not isinstance(piece, str)] or None,
            return_tensors="pt",
            **options,
        )
        module.model.rope_deltas = None
        reply = module.generate(
            **inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        scores, tokens = torch.cat(reply.logits).log_softmax(1).max(1)
        found.append((tokens.tolist(), pytest.approx(scores.tolist(), abs=2e-3)))
    return found


def written(outcomes):
    for outcome in outcomes:
        assert not hasattr(outcome.end, "error"), outcome.end
    return [(o.tokens, [e["logprob"] for e in o.end.choices[0]["logprobs"]]) for o in outcomes]


@pytest.fixture(scope="module")
def smol(models):
    return seeing_model("idefics3", models)


@pytest.fixture(scope="module")
def answers(smol):
    return expected(smol, CHATS)


@pytest.fixture
def engine(smol):
    return build(smol, "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_output_equals_transformers(kind, models):
    model = seeing_model(kind, models)
    engine = build(model, "cpu", step_tokens=13)  # so that chunks cut through images
    assert engine.info.path.startswith("general" if kind == "qwen2_vl" else "fused")
    assert written(run(engine, *rows(CHATS))) == expected(model, CHATS)
    assert engine.images.encoded == 3


def test_every_family_is_compared():
    assert KINDS.keys() == VISION.keys()


@pytest.mark.parametrize("device", ["cpu", "like-cuda"])
def test_the_general_path_sees_too(device, smol, answers, monkeypatch):
    monkeypatch.delitem(read_decoder.DECODERS, "llama")
    engine = build(smol, device, step_tokens=13)
    assert engine.info.path.startswith("general")
    assert written(run(engine, *rows(CHATS))) == answers


def test_a_preempted_sequence_gets_its_images_again(smol, engine):
    tight = build_tight(smol, 24, device="cpu", prefix_reuse=False)
    long = [row | {"max_tokens": 90, "ignore_eos": True} for row in rows(CHATS)]
    roomy = [outcome.tokens for outcome in run(engine, *long)]
    assert [outcome.tokens for outcome in run(tight, *long)] == roomy
    assert tight.load().preemptions


def test_kv_is_reused_for_the_same_pixels_only(engine):
    first, twin, again = (one(engine, **row).end for row in rows([CHATS[0], CHATS[2], CHATS[3]]))
    assert again.cached_tokens == first.prompt_tokens - len("What is it?..assistant\n")
    assert twin.cached_tokens == len(".user\n.<row_1_col_1>")


def test_a_salt_shares_no_encoded_image(engine):
    for salt in ("ann", "bob", "ann"):
        one(engine, messages=asking(WIDE), cache_salt=salt, max_tokens=1)
    assert engine.images.encoded == 2


def test_low_detail_is_one_tile(engine, smol):
    one(engine, **rows(CHATS)[0])
    low = rows([[image_part(WIDE, detail="low"), "What is it?"]])
    assert written(run(engine, *low)) == expected(smol, CHATS[:1], do_image_splitting=False)


@pytest.mark.parametrize("kind", ["gemma4", "qwen2_5_vl"])
def test_low_detail_bounds_the_tokens(kind, models):
    model = seeing_model(kind, models)
    processor = load_processor(
        model, Path(model), VISION[kind], AutoTokenizer.from_pretrained(model)
    )
    large = Image.new("RGB", (900, 900))
    inputs = processor(images=[large], text=["<image>"], **VISION[kind].low)
    assert 50 < len(inputs["input_ids"][0]) <= 64 * 64  # a token covers 8 x 8 pixels here


def test_labels_variants_and_named_prompts_go_with_images(engine, answers):
    many = one(engine, **rows(CHATS)[0], n=2)
    assert many.tokens == answers[0][0] and many.texts[0] == many.texts[1]
    scores = [one(engine, messages=asking(each), labels=["a", "b"]).end for each in (WIDE, TWIN)]
    assert scores[0].scores != pytest.approx(scores[1].scores, abs=1e-3)
    system = [{"role": "system", "content": "Be brief, please."}]
    named = one(engine, messages=asking(WIDE), prefix_text=system[0]["content"], **GREEDY)
    assert named.tokens == one(engine, messages=system + asking(WIDE), **GREEDY).tokens


def test_questions_that_come_together_encode_their_image_once(engine, answers):
    with ThreadPoolExecutor(4) as pool:
        prepared = list(pool.map(engine.prepare, [task(**rows(CHATS)[0]) for _ in range(8)]))
    assert engine.images.encoded == 1
    assert len({id(each.prompt.image_inputs.images[0].values) for each in prepared}) == 1


def test_the_least_recently_used_image_is_forgotten(engine, monkeypatch):
    monkeypatch.setattr(encoder, "_KEPT_BYTES", 2 * 20 * 64 * 4)
    for image in (WIDE, TWIN, WIDE, picture(9), WIDE, TWIN):
        engine.prepare(task(messages=asking(image)))
    assert engine.images.encoded == 4


def test_steps_go_on_within_the_tower(engine, monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    outcomes = add(engine, {"prompt": "a", "max_tokens": 2000, "ignore_eos": True})
    work, seen = Work("tenant"), set()
    steps = Work(cores=work.cores)

    def note(*_):
        seen.add(engine.load().generated_tokens)

    for layer in engine.images.tower._module.modules():
        layer.register_forward_hook(note)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work.run, partial(engine.prepare, task(messages=asking(WIDE))))
        while not future.done():
            work.cores.keep(steps)
            outcomes |= {} if engine.busy() else add(engine, {"prompt": "a"})
            step(engine, outcomes)
        work.cores.give(steps)
    assert future.result() and len(seen) > 2


def test_a_cancel_stops_the_tower_and_frees_the_cores(engine, answers):
    work = Work("tenant")
    first = next(m for m in engine.images.tower._module.modules() if type(m) is torch.nn.Linear)
    hook = first.register_forward_hook(lambda *_: setattr(work, "cancelled", True))
    with pytest.raises(Stopped):
        work.run(partial(engine.prepare, task(messages=asking(WIDE))))
    hook.remove()
    assert engine.images.encoded == 0 and work.cores.holder is None
    assert written(run(engine, *rows(CHATS))) == answers


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_that_is_shrunk_in_strips_gives_the_same_pixels(kind, models, monkeypatch):
    model = seeing_model(kind, models)
    tokenizer = AutoTokenizer.from_pretrained(model)
    processor = load_processor(model, Path(model), VISION[kind], tokenizer)
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 50_000)
    noise = Image.frombytes("RGB", (1200, 900), random.Random(0).randbytes(3 * 1200 * 900))
    (image,) = images_of(asking(image_part(url_of(saved(noise)))))
    shrunk = decode(image, partial(shrinking, processor, options={}))
    assert shrunk.width < noise.width
    one, other = (
        processor(images=[each], text=[processor.image_token]) for each in (shrunk, noise)
    )
    assert torch.equal(*(torch.as_tensor(np.array(e["pixel_values"])) for e in (one, other)))
    tokens = list(one["input_ids"][0]).count(tokenizer.convert_tokens_to_ids(processor.image_token))
    assert least_tokens(processor, noise.size, {}) == tokens


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_are_turned_as_the_whole_would_be(orientation, monkeypatch):
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 100)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    WIDE.save(file := io.BytesIO(), "PNG", exif=exif)
    (image,) = images_of(asking(image_part(url_of(file.getvalue()))))
    assert decode(image).tobytes() == ImageOps.exif_transpose(Image.open(file)).tobytes()


def test_a_closed_engine_leaves_the_request_to_another_worker(engine):
    engine.close()
    with pytest.raises(Unavailable):
        engine.prepare(task(messages=asking(WIDE)))


def claiming(width, height):
    """A small PNG whose header gives another size."""
    content = saved(WIDE)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_any_image_is_decoded(engine, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for size, code, words in [
        ((8000, 6251), "too_large", "8000 x 6251 pixels; the limit is 50000000"),
        ((10_000, 10_000), "too_large", "the limit is 50000000"),
        ((60_000, 60_000), "too_large", "the limit is 50000000"),
        ((1, 201), "invalid_request", "at most 200 times"),
    ]:
        with pytest.raises(InvalidRequest, match=words) as raised:
            engine.prepare(task(messages=asking(WIDE, image_part(url_of(claiming(*size))))))
        assert raised.value.error_code == code
        assert "content[1].image_url" in str(raised.value)
    scans = saved(WIDE, "JPEG") + b"\xff\xda\x00\x08" * 100
    with pytest.raises(InvalidRequest, match="101 scans; the limit is 100"):
        engine.prepare(task(messages=asking(image_part(url_of(scans)))))
    with pytest.raises(InvalidRequest, match=r"at least \d+ tokens"):
        engine.prepare(task(messages=asking(*[WIDE] * 32, "a" * 1500)))


def test_what_the_model_cannot_read_is_refused_by_name(engine, answers):
    for fields, words in [
        ({"messages": asking(image_part(url_of(saved(WIDE)[:20])))}, "damaged header"),
        ({"messages": asking(image_part(url_of(saved(WIDE)[:900])))}, "cannot be decoded"),
        ({"messages": asking(WIDE, "<image>")}, "holds '<image>' in its text"),
        ({"messages": asking(WIDE), "prompt_logprobs": 1}, "prompt_logprobs.*images"),
        ({"messages": asking(WIDE, "a" * 2000)}, r"at least \d+ tokens, but only 2047"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            engine.prepare(task(**fields))
    assert engine.images.encoded == 0
    assert written(run(engine, *rows(CHATS))) == answers


def test_a_model_that_gets_no_images_says_why_and_still_writes(models, smol, tmp_path):
    for name in Path(smol).iterdir():
        if "processor" not in name.name:
            (tmp_path / name.name).symlink_to(name)
    for model, settings, words in [
        (tiny_model("llama", models), {}, "reads only text"),
        (smol, {"batching": "dynamic"}, "need --batching continuous"),
        (str(tmp_path), {}, "has no image processor that loads"),
    ]:
        engine = build(model, "cpu", **settings)
        with pytest.raises(InvalidRequest, match=words) as raised:
            engine.prepare(task(messages=asking(WIDE)))
        assert model in str(raised.value) and raised.value.error_code == "unsupported"
        assert finish(engine, add(engine, *rows(CHATS[-1:])))[0].tokens


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gemma3", {}, "both directions"),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "vision"}}, "both directions"),
        ("qwen3_vl", {}, "several layers"),
        ("paligemma", {}, "--upstream"),
        ("mllama", {}, "images of mllama models"),
    ],
)
def test_a_model_that_needs_more_gets_no_images(kind, changes, words):
    changes = changes | ({"vision_config": {}} if kind == "gemma4" else {})
    with pytest.raises(CannotSee, match=words):
        vision_family(AutoConfig.for_model(kind, **changes))


def test_images_are_seen_as_a_viewer_shows_them():
    def seen(image, *format, **options):
        return decode(images.Image("f", url_of(saved(image, *format, **options)), "auto"))

    turned = Image.Exif()
    turned[0x0112] = 6
    assert seen(WIDE, "jpeg", exif=turned).size == (28, 40)
    assert seen(WIDE, "webp", lossless=True).tobytes() == WIDE.tobytes()
    for image, options, colour in [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, 255),
        (Image.new("P", (4, 4), 0), {"format": "gif", "transparency": 0}, 255),
        (Image.new("I;16", (4, 4), 257 * 100), {}, 100),
        (Image.new("1", (4, 4), 1), {}, 255),
        (Image.new("CMYK", (4, 4), (0, 0, 0, 255)), {"format": "jpeg"}, 0),
    ]:
        assert seen(image, **options).getpixel((0, 0)) == (colour,) * 3
