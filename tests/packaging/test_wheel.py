import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ROLES = ("aggregator", "producer", "worker")
UNSHIPPED = shutil.ignore_patterns("__pycache__", "*.so")

# What `pip install .` leaves out.
WITHOUT_EXTRAS = """
import sys
for name in ("torch", "transformers", "numpy", "safetensors", "llguidance", "fastapi", "uvicorn",
             "starlette", "prometheus_client", "matplotlib", "pyarrow", "fsspec", "pandas", "PIL"):
    sys.modules[name] = None
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel, unpacked. It is built from what .dockerignore lets through, with no compiler."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!") and (ROOT / line[1:]).is_dir():
            shutil.copytree(ROOT / line[1:], source / line[1:], symlinks=True, ignore=UNSHIPPED)
        elif line.startswith("!"):
            shutil.copy(ROOT / line[1:], source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    environment = os.environ | {"CC": "false"}
    subprocess.run([sys.executable, "-c", build], cwd=source, env=environment, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(target)
    return target


@pytest.fixture
def python(installed, tmp_path):
    """Runs Python on the wheel's code, as if only the plain dependencies were installed."""
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    paths = {"PYTHONPATH": f"{installed}:{tmp_path}", "XDG_STATE_HOME": str(tmp_path)}

    def run(*words):
        return subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env=os.environ | paths,
            capture_output=True,
            text=True,
        )

    return run


def files(folder):
    """Less what is built, what it is built from, and the hidden files of tools."""
    found = (path for path in folder.rglob("[!.]*") if path.is_file())
    shipped = (path for path in found if path.suffix not in (".pyc", ".so", ".c", ".h"))
    return {str(path.relative_to(folder)) for path in shipped}


def test_wheel_has_one_top_level_package(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["blockq"]


def test_wheel_holds_every_module_script_and_asset(installed):
    wanted = files(ROOT / "blockq") | {
        f"{role}/{name}" for role in ROLES for name in files(ROOT / role)
    }
    assert {"store/queue/lua/seal.lua", "worker/service.py", "py.typed"} <= wanted
    assert files(installed / "blockq") == wanted


def test_producer_and_aggregator_work_without_the_extras(python, installed):
    code = """
import blockq, blockq.jobs
from blockq.cli import COMMANDS, load
for name in COMMANDS:
    load(name)
print(blockq.AsyncClient and blockq.__file__)
"""
    loaded = python("-c", code)
    assert loaded.stdout.startswith(str(installed)), loaded.stderr
    answered = python("-m", "blockq", "run", "--model", "blockq:echo", "--prompt", "it works")
    assert answered.stdout == "it works\n", answered.stderr


def test_kept_job_needs_no_extra(python, tmp_path, redis_url, queue, echo_pipeline):
    (tmp_path / "rows.csv").write_text("text\nit works\n")
    code = f"""
import subprocess, sys
from blockq.cli import main
place = ["--redis", {redis_url!r}, "--queue", {queue!r}]
runner = subprocess.Popen([sys.executable, "-m", "blockq", "jobs", "--job-store", "store", *place])
try:
    main(["run", "rows.csv", "--template", "{{text}}!", "--detach", "--name", "plain", *place])
    main(["job", "wait", "plain", "--timeout", "60", *place])
    main(["job", "get", "plain", "-o", "out.csv", *place])
finally:
    runner.kill()
"""
    outcome = python("-c", code)
    assert "1 of 1 rows, 0 failed" in outcome.stderr
    assert "it works!" in (tmp_path / "out.csv").read_text()
    assert list(tmp_path.glob("store/jobs/*/results-0"))


@pytest.mark.parametrize(
    "words", [("run", "--prompt", "a"), ("up", "--port", "0", "--workers", "0")]
)
def test_command_that_needs_an_extra_names_it(python, words):
    outcome = python("-m", "blockq", *words)
    assert outcome.returncode == 2
    assert "pip install" in outcome.stderr and "Traceback" not in outcome.stderr
