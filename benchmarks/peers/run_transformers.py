"""transformers, in length-sorted padded batches (`generate`) or with its continuous batching."""

import torch
import transformers
from exchange import Clock, serve
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig


def load(config, dtype):
    torch.set_num_threads(config["threads"])
    return AutoModelForCausalLM.from_pretrained(config["model"], dtype=dtype).eval()


def description(settings):
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    return {"versions": versions, "settings": settings}


def _end(timings):
    return max(last for _, last, _ in timings)


class Endings(transformers.StoppingCriteria):
    """Ends each row of a batch at its own limit or end token, and notes when."""

    def __init__(self, rows, end_tokens, now):
        self._rows, self._end_tokens, self._now = rows, end_tokens, now
        self._first, self._made = None, 0
        self.timings = [None] * len(rows)

    def __call__(self, input_ids, scores, **_):
        now = self._now()
        self._first = self._first or now
        self._made += 1
        for at, (row, token) in enumerate(zip(self._rows, input_ids[:, -1].tolist(), strict=True)):
            ended = token in self._end_tokens and not row["ignore_eos"]
            if self.timings[at] is None and (ended or self._made == row["max_tokens"]):
                self.timings[at] = (self._first, now, self._made)
        return torch.tensor([timing is not None for timing in self.timings])


class Padded:
    """Runs the rows at growing batch sizes while that helps, and reports the fastest run."""

    def __init__(self, config):
        options = config["options"]
        self._end_tokens = config["end_tokens"]
        self._sizes = options.get("batch_sizes", [8, 16, 32, 64])
        # Where the CPU lacks bfloat16, the benchmark's dtype is float32 and nothing else is tried.
        dtypes = options.get("dtypes", dict.fromkeys([config["dtype"], "float32"]))
        self._models = {dtype: load(config, dtype) for dtype in dtypes}
        self._settings = {}

    def describe(self):
        return description(self._settings)

    def prepare(self, rows):
        """Chooses the dtype on one small batch. There is no cache to empty."""
        sample = [row | {"max_tokens": min(row["max_tokens"], 8)} for row in rows[:4]]
        self._settings["dtype"] = min(
            self._models, key=lambda dtype: _end(self._run(sample, dtype, len(sample)))
        )

    def run(self, rows):
        runs = {}
        for size in self._sizes:
            runs[size] = self._run(rows, self._settings["dtype"], size)
            best = min(runs, key=lambda size: _end(runs[size]))
            if size >= len(rows) or size != best:
                break
        self._settings["batch_size"] = best
        return runs[best]

    def _run(self, rows, dtype, size):
        clock, timings, waiting = Clock(rows), [None] * len(rows), []
        while clock.coming or waiting:
            waiting += clock.arrivals(wait=not waiting)
            waiting.sort(key=lambda entry: len(entry[1]["tokens"]))
            batch, waiting = dict(waiting[:size]), waiting[size:]
            if batch:
                made = self._generate(self._models[dtype], list(batch.values()), clock.now)
                for index, timing in zip(batch, made, strict=True):
                    timings[index] = timing
        return timings

    def _generate(self, model, rows, now):
        width = max(len(row["tokens"]) for row in rows)
        pads = [[0] * (width - len(row["tokens"])) for row in rows]
        pairs = list(zip(pads, rows, strict=True))
        endings = Endings(rows, self._end_tokens, now)
        model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
        with torch.inference_mode():
            model.generate(
                torch.tensor([pad + row["tokens"] for pad, row in pairs]),
                attention_mask=torch.tensor([pad + [1] * len(row["tokens"]) for pad, row in pairs]),
                max_new_tokens=max(row["max_tokens"] for row in rows),
                stopping_criteria=[endings],
            )
        return endings.timings


class Continuous:
    def __init__(self, config):
        options = {"dtype": config["dtype"], "num_blocks": 256, "max_batch_tokens": 512}
        self._settings = options | config["options"]
        self._model = load(config, self._settings["dtype"])
        self._end_tokens = config["end_tokens"]
        self._manager = None

    def describe(self):
        return description(self._settings)

    def prepare(self, rows):
        """A new manager has an empty prefix cache."""
        options = {name: value for name, value in self._settings.items() if name != "dtype"}
        self._manager = self._model.init_continuous_batching(
            GenerationConfig(do_sample=False, eos_token_id=-1), ContinuousBatchingConfig(**options)
        )
        self._manager.start()
        # It allocates its cache with the first request, which should not be timed.
        self._run([{"tokens": [10, 11], "max_tokens": 2, "ignore_eos": True, "at": 0}], "warm")

    def run(self, rows):
        timings = self._run(rows, "timed")
        self._manager.stop()
        self._model.destroy_cached_continuous_batching_manager()
        return timings

    def _run(self, rows, label):
        clock = Clock(rows)
        while clock.coming:
            for index, row in clock.arrivals(wait=True):
                self._manager.add_request(
                    row["tokens"],
                    f"{label}-{index}",
                    row["max_tokens"],
                    record_timestamps=True,
                    eos_token_id=-1 if row["ignore_eos"] else self._end_tokens,
                )
        timings = [None] * len(rows)
        while None in timings:
            output = self._manager.get_result(timeout=1)
            if (output and output.error) or not self._manager.is_running():
                raise RuntimeError(output.error if output else "continuous batching stopped")
            if output and output.is_finished():
                first, last = (output.timestamps[at] - clock.started for at in (0, -1))
                index = int(output.request_id.partition("-")[2])
                timings[index] = (first, last, len(output.generated_tokens))
        return timings


if __name__ == "__main__":
    serve(lambda config: (Padded if config["peer"] == "padded" else Continuous)(config))
