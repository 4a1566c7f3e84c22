"""The traits of published embedders and rerankers: each is honoured, or refuses the model."""

import json
import math
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from blockq.protocol.errors import SetupError
from blockq.worker.engine.contract import Failed
from blockq.worker.model.cpu.encoder import FusedEncoder
from blockq.worker.model.pooling import load_pooling_model
from blockq.worker.model.source.sentence_transformers.modules import pools
from tests.pooling.driving import outcomes
from tests.support.tiny_encoders import tiny_encoder, write_modules

LONG = "long " * 40
LONGEST, START, END = 160, 0, 2
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}</s>!"
PARTS = (
    "{{ task }}{% for m in messages %}[{{ m.role }}]{{ m.content[0].text }}{% endfor %}"
    "</s>{{ '!' if add_generation_prompt }}"
)
PAIR = "{% for m in messages if m.role != 'user' %}[{{ m.role }}]{{ m.content }}{% endfor %}</s>!"


@pytest.fixture
def copy_of(models, tmp_path):
    return lambda name, **more: Path(
        shutil.copytree(tiny_encoder(name, models, **more), tmp_path / "model")
    )


def change(path, **keys):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def with_messages(folder, template, output="last_hidden_state", **message):
    (folder / "chat_template.jinja").write_text(template)
    way = {"method": "forward", "method_output_name": output}
    modalities = {"text": way, "message": way | message}
    change(folder / "sentence_bert_config.json", modality_config=modalities)


def ids_of(folder, text, ending=0):
    """If they are too many, the last `ending` stay."""
    ids = AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    return ids if len(ids) <= LONGEST else ids[: LONGEST - ending] + ids[len(ids) - ending :]


def states(folder, ids):
    return AutoModel.from_pretrained(folder)(torch.tensor([ids]))[0][0].detach()


def about(expected):
    return pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("template", "task"), [(TURNS, ""), (PARTS, "query")], ids=["", "parts"])
def test_texts_go_through_the_chat_template_whose_end_outlives_a_cut(
    engine_of, copy_of, template, task
):
    with_messages(folder := copy_of("qwen3"), template)
    options = {"chat_template": {"add_generation_prompt": True}}
    change(folder / "sentence_bert_config.json", processing_kwargs=options)
    change(folder / "config_sentence_transformers.json", prompts={"query": "Find"})
    requests = [{"embed": "One", "prompt_name": "query"}, {"embed": LONG}]
    requests += [{"embed": "abcdef", "truncate_prompt_tokens": 10, "truncate": "start"}]
    texts = [f"{task}[system]Find[user]One</s>!", f"[user]{LONG}</s>!", "[user]ef</s>!"]
    events = outcomes(engine_of(folder), *requests)
    for event, text in zip(events, texts, strict=True):
        assert list(event.vector) == about(states(folder, ids_of(folder, text, 2))[-1])
    assert [event.truncated for event in events] == [False, True, True]


def test_template_that_the_files_do_not_ask_for_is_not_used(engine_of, copy_of):
    ((folder := copy_of("qwen3")) / "chat_template.jinja").write_text(TURNS)
    assert outcomes(engine_of(folder), {"embed": "One"})[0].prompt_tokens == 5


@pytest.mark.parametrize("omitted", [True, False])
def test_last_token_is_the_one_end_token_that_the_config_asks_for(engine_of, copy_of, omitted):
    change((folder := copy_of("mistral")) / "tokenizer_config.json", add_eos_token=True)
    adding = json.loads((folder / "tokenizer.json").read_text())["post_processor"]
    single = adding["single"][:-1] if omitted else adding["single"]
    change(folder / "tokenizer.json", post_processor=adding | {"single": single})
    events = outcomes(engine_of(folder), {"embed": "One"}, {"embed": LONG})
    for event, text in zip(events, ["One", LONG], strict=True):
        ids = [START, *ids_of(folder, text)[: LONGEST - 2], END]
        assert list(event.vector) == about(states(folder, ids)[-1])


@pytest.mark.parametrize(("name", "path"), [("qwen3", "fused"), ("granite", "general, padded")])
def test_language_model_with_a_logit_score_reranks(engine_of, copy_of, name, path):
    folder = copy_of(name)
    scaled = {"logits_scaling": 3.0} if name == "granite" else {}
    model = AutoModelForCausalLM.from_pretrained(folder, tie_word_embeddings=True, **scaled)
    model.save_pretrained(folder)
    with_messages(folder, PAIR, "logits", format="flat")
    change(folder / "sentence_bert_config.json", transformer_task="text-generation")
    change(folder / "1_LogitScore/config.json", true_token_id=40, false_token_id=50)
    whole = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    whole |= {"prompts": {"query": "Judge"}, "default_prompt_name": "query"}
    change(folder / "config_sentence_transformers.json", **whole)
    modules = [("", "base.modules.transformer.Transformer")]
    modules += [("1_LogitScore", "cross_encoder.modules.logit_score.LogitScore")]
    listed = [{"path": at, "type": f"sentence_transformers.{kind}"} for at, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))

    engine, documents = engine_of(folder), ["Bees", "", "Wasps", LONG]
    assert engine.info.kinds == ("rerank",) and engine.info.path.startswith(path)
    events = outcomes(engine, *({"query": "Who?", "document": text} for text in documents))
    for event, text in zip(events, documents, strict=True):
        ids = ids_of(folder, f"[system]Judge[query]Who?[document]{text}</s>!", 2)
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        assert event.score == about(logits[40] - logits[50])
    one, two = outcomes(engine, *({"query": LONG, "document": text} for text in "ab"))
    assert one.score != two.score  # a long query does not push the document out


def test_dense_layer_that_gives_scores_makes_a_reranker(engine_of, copy_of):
    dense = {"out_features": 1, "activation_function": None, "module_output_name": "scores"}
    folder, weight = copy_of("bert"), torch.randn(1, 96) / 10
    write_modules(folder, {"pooling_mode": "cls"}, "Dense", **{"2_Dense/config": dense})
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    pair = AutoTokenizer.from_pretrained(folder)("a", "b", return_tensors="pt")
    state = AutoModel.from_pretrained(folder)(**pair)[0][0, 0].detach()
    (event,) = outcomes(engine_of(folder), {"query": "a", "document": "b"})
    assert event.score == about((weight @ state).sigmoid()[0])


def test_files_own_shortening_and_lengths_are_those_of_sentence_transformers(engine_of, copy_of):
    files = {"config_sentence_transformers": {"truncate_dim": 8}}
    files["sentence_bert_config"] = {"query_length": 5}
    write_modules(folder := copy_of("bert"), {"pooling_mode": "cls"}, "Normalize", **files)
    (event,) = outcomes(engine_of(folder), {"embed": "abcdef", "prompt_name": "query"})
    state = states(folder, [START, *ids_of(folder, "abc"), END])[0]
    assert list(event.vector) == about((state / state.norm())[:8])


def test_infinite_logit_is_no_score(engine_of, models, monkeypatch):
    engine = engine_of(tiny_encoder("bert", models, labels=1))

    def run(_, texts):
        return torch.tensor([[math.inf if len(text.ids) == 3 else 0.0] for text in texts])

    monkeypatch.setattr(FusedEncoder, "run", run)
    broken, fine = outcomes(engine, {"classify": "a"}, {"classify": "bc"})
    assert isinstance(broken, Failed) and "not finite" in broken.error and fine.score == 0.5


OWN = "sentence_bert_config.json"


@pytest.mark.parametrize(
    ("file", "keys", "words"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code|auto_map"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("adapter_config.json", {"r": 8}, "adapter_config.json"),
        ("config_sentence_transformers.json", {"model_type": "ColBERT"}, "ColBERT"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", {"gate": True}, "'gate'"),
        (OWN, {"query_expansion": {"length": 32}}, "query_expansion"),
        (OWN, {"transformer_task": "fill-mask"}, "fill-mask"),
        (OWN, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (OWN, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "'padding'"),
        (OWN, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_"),
        (OWN, {"modality_config": {"message": {}}}, "chat template"),
        ("model.safetensors", ["projection.weight"], "projection.weight"),
        ("2_Dense/model.safetensors", ["linear.weight_scale"], "linear.weight_scale"),
    ],
)
def test_what_would_be_ignored_refuses_the_model_by_name(copy_of, file, keys, words):
    folder, dense = copy_of("bert"), {"2_Dense/config": {"out_features": 4}}
    write_modules(folder, {"pooling_mode": "mean"}, "Dense", **dense)
    save_file({"linear.weight": torch.ones(4, 96)}, folder / "2_Dense/model.safetensors")
    if isinstance(keys, dict):
        change(folder / file, **keys)
    else:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
        save_file(tensors | {keys[0]: torch.ones(4, 96)}, folder / file)
    with pytest.raises(SetupError, match=f": .*({words})"):
        load_pooling_model(str(folder), torch.device("cpu"))


def test_modules_that_never_pool_and_a_template_that_drops_the_text_are_refused(copy_of):
    with_messages(folder := copy_of("qwen3"), PAIR)
    with pytest.raises(SetupError, match="leaves out the text of a 'user' message"):
        load_pooling_model(str(folder), torch.device("cpu"))
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:1]))
    with pytest.raises(SetupError, match="gives token_embeddings"):
        load_pooling_model(str(folder), torch.device("cpu"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a folder as a mirror would, and caches of it what transformers alone fetches."""
    commit, served = "a" * 40, {}

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = served["folder"] / self.path.partition(f"/resolve/{commit}/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            if content:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", f"{abs(hash(content)):x}")
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    def cache(folder):
        served["folder"], root = folder, tmp_path / "cache/models--maker--model"
        others = shutil.ignore_patterns("modules.json", "1_Pooling")
        shutil.copytree(folder, root / "snapshots" / commit, ignore=others)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(commit)
        return "maker/model"

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield cache
        server.shutdown()


@pytest.mark.parametrize(("name", "modes"), [("qwen3", ("lasttoken",)), ("bert", ("mean",))])
def test_file_that_is_only_not_cached_is_not_taken_to_be_absent(
    hub, copy_of, monkeypatch, name, modes
):
    model = hub(copy_of(name))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"modules\.json is not in the cache"):
        load_pooling_model(model, torch.device("cpu"))
    for offline in (False, True):  # what the hub has said once is remembered
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert pools(model) and load_pooling_model(model, torch.device("cpu")).setup.modes == modes
