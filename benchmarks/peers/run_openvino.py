"""OpenVINO GenAI's continuous batching, on a folder that `optimum-cli export openvino` wrote."""

import gc
import json

import numpy
import openvino
import openvino_genai as genai
from exchange import Clock, held_to, one_of, serve, warm_up_row

SCHEDULER = {"enable_prefix_caching": True, "max_num_batched_tokens": 1024, "cache_size": 4}


class OpenVino:
    def __init__(self, config):
        """Upper-case options are properties of the CPU device; the others are the scheduler's."""
        options = {"INFERENCE_NUM_THREADS": config["threads"], **SCHEDULER, **config["options"]}
        self._config, self._options, self._pipeline = config, options, None

    def describe(self):
        return {"versions": {"openvino-genai": genai.__version__}, "settings": self._options}

    def prepare(self, rows):
        """Only a new pipeline has an empty prefix cache."""
        self._pipeline = None
        gc.collect()
        scheduler = genai.SchedulerConfig()
        for name, value in self._options.items():
            if not name.isupper():
                setattr(scheduler, name, value)
        properties = {name: value for name, value in self._options.items() if name.isupper()}
        self._pipeline = genai.ContinuousBatchingPipeline(
            self._config["folder"], scheduler, "CPU", properties
        )
        self.run([warm_up_row(rows)])

    def run(self, rows):
        clock, handles = Clock(rows), {}
        firsts, counts, timings = {}, [0] * len(rows), [None] * len(rows)
        while clock.coming or handles:
            for index, row in clock.arrivals(wait=not handles):
                handles[index] = self._add(index, row)
            self._pipeline.step()
            now = clock.now()
            for index, handle in list(handles.items()):
                while handle.can_read():
                    counts[index] += sum(len(o.generated_ids) for o in handle.read().values())
                if counts[index]:
                    firsts.setdefault(index, now)
                if (status := handle.get_status()) == genai.GenerationStatus.FINISHED:
                    timings[index] = (firsts.get(index, now), now, counts[index])
                    del handles[index]
                elif status != genai.GenerationStatus.RUNNING:
                    raise RuntimeError(f"OpenVINO ended a request with {status}")
        return timings

    def _add(self, index, row):
        settings = genai.GenerationConfig(
            max_new_tokens=row["max_tokens"],
            ignore_eos=row["ignore_eos"],
            stop_token_ids=set(self._config["end_tokens"]),
        )
        labels, schema = held_to(row)
        if labels or schema:
            held = {"grammar": one_of(labels)} if labels else {"json_schema": json.dumps(schema)}
            settings.structured_output_config = genai.StructuredOutputConfig(**held)
        tokens = openvino.Tensor(numpy.array([row["tokens"]], dtype=numpy.int64))
        return self._pipeline.add_request(index, tokens, settings)


if __name__ == "__main__":
    serve(OpenVino)
