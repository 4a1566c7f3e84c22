from pathlib import Path

import pytest

from tests.selection import LONGEST, QUICK

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("chosen", [*QUICK, *LONGEST])
def test_chosen_test_exists(chosen):
    path, _, name = chosen.partition("::")
    assert (f"def {name}(" if name else "def test_") in (ROOT / path).read_text()


def test_quick_set_has_a_part_of_every_folder():
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert folders - {chosen.split("/")[1] for chosen in QUICK} == {"clients"}  # installed apart
