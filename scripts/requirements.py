"""Prints what blockq and all its extras depend on, for pip to install while blockq is built."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if not requirement.startswith("blockq["):
        print(requirement)
