"""Real engines behind a queue, against what transformers gives for the same files."""

import math
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from blockq import RequestFailed
from blockq.protocol.errors import SetupError
from blockq.protocol.request import parse_request
from blockq.worker.engine.contract import Embedded, Failed, Task
from blockq.worker.engine.counting import token_counter
from blockq.worker.engine.pooling.tokenizer import InputTokenizer
from blockq.worker.model import paths
from blockq.worker.model.cpu.encoder import FusedEncoder
from blockq.worker.model.source.sentence_transformers.modules import Setup, pools
from tests.pooling.driving import add, drain
from tests.support.tiny_encoders import tiny_encoder, write_modules
from tests.support.tiny_models import tiny_model

TEXTS = ["One", "Two words, and Ünïcode", "long " * 40]


@pytest.fixture
def serve(roles, engine_of):
    def serve(model, **settings):
        roles.aggregator()
        roles.worker(engine := engine_of(model, **settings))
        return engine

    yield serve
    roles.close()


def states(folder, text, longest=160):
    inputs = AutoTokenizer.from_pretrained(folder)(
        text, truncation=True, max_length=longest, return_tensors="pt"
    )
    model = AutoModel.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return (model.encoder if model.config.is_encoder_decoder else model)(**inputs)[0][0]


def close(vector, expected):
    return torch.allclose(torch.tensor(vector), expected, atol=1e-4)


def test_files_give_the_pooling_the_dense_layer_the_prompts_and_the_length(
    serve, client, models, tmp_path
):
    folder = shutil.copytree(tiny_encoder("bert", models), tmp_path / "model")
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    files = {
        "2_Dense/config": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config": {"max_seq_length": 32, "do_lower_case": True},
        "config_sentence_transformers": {
            "prompts": {"query": "q: ", "passage": "text: "},
            "default_prompt_name": "passage",
        },
    }
    write_modules(folder, flags | {"include_prompt": False}, "Dense", "Normalize", **files)
    weight = torch.randn(24, 192) / 14
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    assert serve(str(folder), threads=2).info.path.startswith("fused")

    def expected(prompt, text, dimensions=24):
        rows = states(folder, prompt + text.lower(), 32)[len(prompt) + 1 if prompt else 0 :]
        vector = torch.tanh(weight @ torch.cat([rows[0], rows.mean(0)]))[:dimensions]
        return vector / vector.norm()

    for text, result in zip(TEXTS, client.map({"embed": text} for text in TEXTS), strict=True):
        assert close(result.embedding, expected("text: ", text))
        assert result.truncated == (text == TEXTS[2])  # the second fills the room exactly
        assert result.prompt_tokens == (11 if text == "One" else 32)
    for name, prompt in [("query", "q: "), ("document", "text: "), ("", "")]:
        (vector,) = client.embed(["One"], prompt_name=name, dimensions=5)
        assert close(vector, expected(prompt, "One", 5))
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXTS[2])
    assert close(client.generate(embed=ids).embedding, expected("", TEXTS[2]))
    for fields, words in [
        ({"prompt": "a"}, "cannot generate text.*give 'embed'"),
        ({"query": "a", "document": "b"}, "cannot score documents"),
        ({"embed": "a", "prompt_name": "nope"}, "'query', 'document', 'passage'"),
        ({"embed": "a", "dimensions": 25}, "the model has 24"),
        ({"embed": [259]}, "outside the vocabulary"),
    ]:
        with pytest.raises(RequestFailed, match=words):
            client.generate(**fields)


@pytest.mark.parametrize(("name", "labels"), [("bert", 1), ("roberta", 3), ("albert", 2)])
def test_classifiers_score_pairs_and_texts(serve, client, models, name, labels):
    folder = tiny_encoder(name, models, labels=labels)
    assert serve(folder).info.path.startswith("general, padded" if name == "albert" else "fused")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    cut = {"truncation": True, "max_length": 160 - 2 * (name == "roberta"), "return_tensors": "pt"}
    rows = [{"query": "Why?", "document": text} for text in TEXTS] + [{"classify": "One"}]
    for row, result in zip(rows, client.map(rows), strict=True):
        logits = model(**tokenizer(*row.values(), **cut)).logits[0]
        if labels > 1:
            assert close(list(result.scores.values()), logits.log_softmax(0))
            assert result.text == f"LABEL_{logits.argmax()}"
        score = {1: logits.sigmoid()[0].item(), 2: logits.softmax(0)[-1].item()}.get(labels)
        assert result.score == pytest.approx(score, abs=1e-4)
    if labels == 3:
        with pytest.raises(ValueError, match="scores 3 labels"):
            client.rerank("a", ["b"])


@pytest.mark.parametrize(
    ("name", "dtype", "path"),
    [
        ("qwen3", torch.bfloat16, "fused"),
        ("bert", torch.float16, "fused"),
        ("t5", torch.float32, "general"),
    ],
)
def test_decoders_half_weights_and_other_architectures_embed(engine_of, models, name, dtype, path):
    folder = tiny_encoder(name, models, dtype=dtype)
    engine = engine_of(folder)
    assert engine.info.path.startswith(path)
    add(engine, [{"embed": text} for text in TEXTS[:2]])
    for event in drain(engine):
        rows = states(folder, TEXTS[event.key])
        assert close(event.vector, rows[-1] if name == "qwen3" else rows.mean(0))


@pytest.mark.parametrize(
    ("model", "request_of"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", lambda text: {"embed": text}),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", lambda text: {"query": "Who?", "document": text}),
    ],
)
def test_real_models_from_the_hub(engine_of, model, request_of):
    engine = engine_of(model)
    add(engine, [request_of(TEXTS[1]), request_of("bee " * 600)])
    short, long = sorted(drain(engine), key=lambda event: event.key)
    assert engine.info.path.startswith("fused") and long.truncated and not short.truncated
    assert (
        token_counter(model, lambda _: None)
        .text(parse_request(request_of("A")))
        .endswith("a [SEP]")
    )
    if isinstance(short, Embedded):
        mean = states(model, TEXTS[1]).mean(0)
        assert close(short.vector, mean / mean.norm()) and long.prompt_tokens == 256
    else:  # its files ask for no sigmoid
        inputs = AutoTokenizer.from_pretrained(model)("Who?", TEXTS[1], return_tensors="pt")
        logits = AutoModelForSequenceClassification.from_pretrained(model)(**inputs).logits
        assert short.score == pytest.approx(logits.item(), abs=1e-3) and long.prompt_tokens == 512


def test_text_is_cut_exactly_as_its_tokenizer_cuts_it(models):
    tokenizer = AutoTokenizer.from_pretrained(tiny_encoder("bert", models))
    for side, longest in [("right", 12), ("right", 13), ("left", 12)]:
        tokenizer.truncation_side = side
        reader = InputTokenizer(tokenizer, Setup(), longest, 259)
        texts = [("abcdefghijklm" * 200)[:length] for length in (1, 4, 5, 6, 9, 30, 2000)]
        for given in [[one] for one in texts] + [[a, b] for a in texts for b in texts[:-1]]:
            text, cut = reader.tokenize(given)
            expected = tokenizer(*given, truncation=True, max_length=longest)
            assert (text.ids, text.types) == (expected.input_ids, expected.token_type_ids)
            assert cut == (len(tokenizer(*given).input_ids) > longest)


def test_path_that_fails_its_check_gives_way(engine_of, models, monkeypatch, caplog):
    describe = paths.describe_encoder

    def wrongly(*given):
        (encoder := describe(*given)).layers.reverse()
        return encoder

    monkeypatch.setattr(paths, "describe_encoder", wrongly)
    assert engine_of(tiny_encoder("bert", models)).info.path == "general, padded"
    assert "differ from those of plain transformers" in caplog.text


def test_priorities_aborts_and_a_text_that_breaks_its_step(engine_of, models, monkeypatch):
    engine, run = engine_of(tiny_encoder("bert", models), threads=1), FusedEncoder.run
    started, go = threading.Event(), threading.Event()

    def held(self, texts):
        started.set()
        go.wait(30)
        if any(len(text.ids) == 5 for text in texts):
            raise MemoryError
        return run(self, texts) * (math.nan if len(texts[0].ids) == 6 else 1)

    monkeypatch.setattr(FusedEncoder, "run", held)
    engine.add([engine.prepare(Task(9, parse_request({"embed": "running"})))])
    started.wait(30)
    texts = ["a", "bad", "b", "none"]
    add(engine, [*({"embed": text} for text in texts), {"embed": "c", "priority": "interactive"}])
    engine.abort(9)
    engine.abort(2)
    go.set()
    outcomes = [(event.key, type(event)) for event in drain(engine)]
    assert outcomes == [(4, Embedded), (0, Embedded), (1, Failed), (3, Failed)]


def test_only_models_that_pool_are_taken_for_such(engine_of, models, tmp_path):
    assert not pools(tiny_model("llama", models)) and not pools(str(tmp_path / "absent"))
    folder = shutil.copytree(tiny_encoder("bert", models), tmp_path / "model")
    write_modules(folder, {"pooling_mode": "mean"}, "Router")
    with pytest.raises(SetupError, match="Router is not supported"):
        engine_of(str(folder))
    write_modules(folder, {"pooling_mode": "mean"})
    Path(folder, "1_Pooling/config.json").unlink()
    with pytest.raises(SetupError, match="how to pool"):
        engine_of(str(folder))
