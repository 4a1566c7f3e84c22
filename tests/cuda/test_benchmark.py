"""The script that users run on their GPU, at a size that the interpreter can run."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_trial_passes_its_checks_and_measures_each_target(tmp_path):
    command = [sys.executable, SCRIPT, "--shapes", "tiny", "--out", tmp_path]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Triton's interpreter" in done.stdout, done.stderr[-3000:]
    figures = json.loads((tmp_path / "gpu.json").read_text())["figures"]
    checks, targets = figures[:3], figures[3:]
    assert all(check["met"] for check in checks), checks
    assert len(targets) == 4 and all(target["value"] > 0 for target in targets), targets
    assert done.returncode == (not all(target["met"] for target in targets))
