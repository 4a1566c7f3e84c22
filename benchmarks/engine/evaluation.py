"""lm-evaluation-harness through blockq, against its own `hf` back end: four choices, five shots.

Both sides run in float32, with the harness's defaults otherwise. It needs the harness:
after `make test-clients`, run it with .venv/clients/bin/python.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts, seconds
from blockq.settings.http import GatewaySettings

SHOTS, QUESTIONS, LETTERS = 5, 40, "ABCD"


def letters(bench):
    """As in MMLU: all questions have the same shots, and the choices are letters."""
    lines = [f"{letter}. {{{{choices[{at}]}}}}" for at, letter in enumerate(LETTERS)]
    task = {
        "doc_to_text": "\n".join(["{{question}}", *lines, "Answer:"]),
        "doc_to_choice": list(LETTERS),
        "fewshot_config": {"sampler": "first_n"},
    }
    yield compare(bench, "choices that are letters, after the same five shots", task)


def phrases(bench):
    """As in ARC: each question has its own shots, and the choices are several words long."""
    task = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"}
    yield compare(bench, "choices that are phrases, after five drawn shots", task)


def compare(bench, what, task):
    import lm_eval  # late, so that the tests can import this script without it
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    count, gateway = bench.scaled(QUESTIONS), GatewaySettings(port=0)
    own = get_model("hf")(pretrained=bench.model, dtype="float32", device=bench.subject.device)
    with bench.pipeline(gateway, dtype="float32") as (pipeline, _):
        url = f"{pipeline.http}/v1/completions"
        served = get_model("local-completions")(model=bench.model, base_url=url)

        def timed(model):
            with tempfile.TemporaryDirectory() as folder:
                write_task(bench, Path(folder), task, count)
                tasks = TaskManager(include_path=folder, include_defaults=False).load(["choices"])
                return seconds(lambda: lm_eval.evaluate(model, tasks, bootstrap_iters=0))

        theirs, ours = bench.in_turns(lambda: timed(own), lambda: timed(served))
    basis = f"{count} questions: {theirs:.1f} s with `hf`, {ours:.1f} s through blockq"
    return Figure(f"{what}: time of `hf` / blockq", theirs / ours, basis)


def write_task(bench, folder, own, count):
    """With new words each time, so that no round finds another's in the cache."""
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    for split, rows in (("train", 100), ("test", count)):
        with open(files[split], "w") as file:
            for number in range(rows):
                choices = [bench.words(3 + (number + at) % 4).strip() for at in range(4)]
                row = {"question": bench.words(25).strip(), "choices": choices, "gold": number % 4}
                print(json.dumps(row), file=file)
    task = {
        "task": "choices",
        "output_type": "multiple_choice",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder)},
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": SHOTS,
        "doc_to_target": "gold",
    }
    (folder / "choices.yaml").write_text(json.dumps(task | own))


if __name__ == "__main__":
    run_parts(__doc__, letters, phrases)
