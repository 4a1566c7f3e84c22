"""sentence-transformers, ONNX Runtime and OpenVINO on texts or pairs, for the embedding benchmark.

It runs in the peers' own environment, and answers each line of JSON on its input with another.
Every peer tokenizes within its time, and runs batches of texts that are sorted by length.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

os.environ["CI"] = "true"  # which keeps OpenVINO from sending telemetry

import numpy as np
import onnxruntime
import openvino
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification

CORES = len(os.sched_getaffinity(0))


class Plain(torch.nn.Module):
    """With tensors in and out, as an export needs."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class Peers:
    def __init__(self, name, inputs, folder):
        self.name, self.ranks = name, isinstance(inputs[0], list)
        self.calibration = inputs[:64]
        self.folder = Path(folder) / name.replace("/", "--")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.library, self.session = cache(self._library), cache(self._session)
        self.compiled = cache(self._compiled)
        self.tokenizer = self.library("float32").tokenizer

    def _library(self, precision):
        kind = CrossEncoder if self.ranks else SentenceTransformer
        return kind(self.name, device="cpu", model_kwargs={"dtype": getattr(torch, precision)})

    def batches(self, inputs, size):
        columns = list(map(list, zip(*inputs, strict=True))) if self.ranks else [inputs]
        tokens = self.tokenizer(*columns, truncation=True)
        order = np.argsort([-len(ids) for ids in tokens["input_ids"]], kind="stable")
        batches = []
        for start in range(0, len(order), size):
            chosen = order[start : start + size]
            width = len(tokens["input_ids"][chosen[0]])
            batch = {}
            for name, rows in tokens.items():
                filler = self.tokenizer.pad_token_id if name == "input_ids" else 0
                batch[name] = np.array(
                    [rows[i] + [filler] * (width - len(rows[i])) for i in chosen]
                )
            batches.append(batch)
        return order, batches

    def traced(self, attention):
        kind = AutoModelForSequenceClassification if self.ranks else AutoModel
        try:
            model = kind.from_pretrained(self.name, attn_implementation=attention)
        except ValueError:  # MPNet has only its own
            model = kind.from_pretrained(self.name)
        batch = self.batches(self.calibration, 64)[1][0]
        example = {name: torch.tensor(rows[[0, -1]]) for name, rows in batch.items()}
        return Plain(model, list(example)).eval(), example

    def onnx_file(self, precision):
        path = self.folder / f"{precision}.onnx"
        if path.exists():
            return path
        if precision == "int8":
            from onnxruntime.quantization import quantize_dynamic

            options = {"DefaultTensorType": 1}
            quantize_dynamic(
                self.onnx_file("float32"), path, per_channel=True, extra_options=options
            )
            return path
        from onnxruntime.transformers.optimizer import optimize_model

        module, example = self.traced("eager")
        axes = {name: {0: "batch", 1: "length"} for name in example}
        options = {"input_names": list(example), "dynamic_axes": axes, "opset_version": 17}
        plain = str(self.folder / "plain.onnx")
        torch.onnx.export(module, tuple(example.values()), plain, dynamo=False, **options)
        config = module.model.config
        fused = optimize_model(plain, "bert", config.num_attention_heads, config.hidden_size)
        print("fused by ONNX Runtime:", fused.get_fused_operator_statistics(), file=sys.stderr)
        fused.save_model_to_file(str(path))
        return path

    def openvino_file(self, precision):
        path = self.folder / f"{'int8' if precision == 'int8' else 'float32'}.xml"
        if path.exists():
            return path
        if precision == "int8":
            import nncf

            samples = nncf.Dataset([list(b.values()) for b in self.batches(self.calibration, 1)[1]])
            model = openvino.Core().read_model(self.openvino_file("float32"))
            model = nncf.quantize(
                model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=16
            )
        else:
            module, example = self.traced("sdpa")
            model = openvino.convert_model(module, example_input=tuple(example.values()))
        openvino.save_model(model, path, compress_to_fp16=False)
        return path

    def _session(self, precision, streams):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES // streams
        return onnxruntime.InferenceSession(self.onnx_file(precision), options)

    def _compiled(self, precision, streams):
        config = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": CORES}
        config |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
        model = openvino.Core().compile_model(self.openvino_file(precision), "CPU", config)
        return openvino.AsyncInferQueue(model, 2 * streams)

    def run(self, peer, precision, inputs, batch, streams):
        if peer == "sentence-transformers":
            model = self.library(precision)
            return (model.predict if self.ranks else model.encode)(inputs, batch_size=batch)
        order, batches = self.batches(inputs, batch)
        outputs = [None] * len(batches)

        def keep(index, output):
            if not self.ranks:  # these models take the mean, and normalize it
                output = np.einsum(
                    "bt,btd->bd", batches[index]["attention_mask"].astype("f"), output
                )
                output /= np.linalg.norm(output, axis=1, keepdims=True)
            outputs[index] = output.copy()

        if peer == "ONNX Runtime":
            session = self.session(precision, streams)
            with ThreadPoolExecutor(streams) as pool:
                for index, found in enumerate(pool.map(lambda b: session.run(None, b), batches)):
                    keep(index, found[0])
        else:
            queue = self.compiled(precision, streams)
            queue.set_callback(lambda done, index: keep(index, done.get_output_tensor().data))
            for index, each in enumerate(batches):
                queue.start_async(list(each.values()), index)
            queue.wait_all()
        return np.concatenate(outputs)[np.argsort(order)]


def main():
    answers, sys.stdout = sys.stdout, sys.stderr  # the libraries print
    peers = Peers(**json.loads(input()))
    for line in sys.stdin:
        started = time.perf_counter()
        outputs = peers.run(**json.loads(line))
        answer = {"seconds": time.perf_counter() - started, "outputs": outputs.tolist()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
