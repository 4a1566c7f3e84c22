"""Runs this checkout and an earlier one alike, so that one run gives their ratio."""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def add_earlier_flag(parser):
    parser.add_argument("--earlier", type=Path, help="another checkout, to compare with")


def blockq_of(checkout, *words):
    """The words of a command. The roles that it starts come from that checkout too."""
    if not Path(checkout, "blockq").is_dir():  # or the installed blockq would stand in for it
        sys.exit(f"{checkout} is no checkout of blockq")
    program = ["env", f"PYTHONPATH={Path(checkout).resolve()}", sys.executable, "-P"]
    return [*program, "-m", "blockq", *map(str, words)]
