"""Prints what blockq and its extras depend on, for pip to install while blockq is built."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
del extras["vllm"]  # it needs a GPU, and another torch
for requirement in chain(project["dependencies"], *extras.values()):
    if not requirement.startswith("blockq["):
        print(requirement)
