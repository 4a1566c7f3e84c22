"""Most scripts take too long for a test, but none may break unseen when a module is renamed."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks.common.figures import Figure, Report

ROOT = Path(__file__).parents[2]
# The peers' drivers run in the peers' own environments, and import nothing of blockq.
SCRIPTS = sorted(
    str(path.relative_to(ROOT))
    for folder in ("benchmarks", "scripts")
    for path in (ROOT / folder).rglob("*.py")
    if path.parent.name != "peers" and '__name__ == "__main__"' in path.read_text()
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_imports_and_builds_its_parser(script, monkeypatch, capsys):
    if script.startswith("scripts/") and "argparse" not in (ROOT / script).read_text():
        runpy.run_path(str(ROOT / script))  # it would take --help for the page to write
        return
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")


def test_report_keeps_earlier_figures_of_the_same_setup_only(tmp_path):
    def saved_after(setup, figure):
        Report(tmp_path / "report.json", setup).add(figure)
        figures = json.loads((tmp_path / "report.json").read_text())["figures"]
        return {each["what"]: each["value"] for each in figures}

    assert saved_after("one", Figure.ratio("a", 3, 2)) == {"a": 1.5}
    mean = Figure.mean_ratio("b", {"squad": (2, 1), "math": (16, 2)})
    assert saved_after("one", mean) == pytest.approx({"a": 1.5, "b": 4})
    assert saved_after("another", Figure.ratio("a", 1, 2)) == {"a": 0.5}
