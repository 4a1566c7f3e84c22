import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.engine import equality
from tests.engine.driving import build
from tests.support.tiny_models import tiny_model

ROOT = Path(__file__).parents[2]


def test_example_routes_commands_to_their_devices():
    script = ROOT / "examples" / "route_commands.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    routes = re.findall(r"-> (\w+) \(\d+%\), (\w+)", output.stdout)
    assert routes == [("lights", "off"), ("music", "on"), ("heating", "on")]


def test_equality_check_passes_the_same_weights_and_fails_others(llama, tmp_path):
    rows = [
        {"prompt": "Hello", "max_tokens": 9, "ignore_eos": True},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    requests = equality.read(tmp_path / "rows.jsonl", None)
    for model, wrong in ((llama, 0), (tiny_model("llama", tmp_path, seed=1), 2)):
        reference = equality.Reference(llama, tmp_path / "answers.json")
        assert equality.compare(build(model), reference, requests, "rows") == wrong
