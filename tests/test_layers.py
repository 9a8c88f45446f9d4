"""Imports point down, and the light parts of the package stay light."""

import re
from pathlib import Path

import pytest

import nopad

LEVEL = {"tensors": 0, "cpu": 1, "gpu": 1, "ops": 2, "nn": 3, "data": 3, "io": 3, "compat": 3}
LEVEL |= {"extras": -1, "cli": 4}
ROOT = Path(nopad.__file__).parent


@pytest.mark.parametrize("layer", [path.parent.name for path in ROOT.glob("*/__init__.py")])
def test_imports_point_down(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for used in re.findall(r"^\s*(?:from|import) nopad\.(\w+)", path.read_text(), re.MULTILINE):
            assert used == layer or LEVEL[used] < LEVEL[layer], f"{path} imports nopad.{used}"


def test_import_loads_nothing_heavy(run_python):
    code = (
        "import sys, nopad; print(sorted({'numba', 'scipy', 'torch', 'triton'} & {*sys.modules}))"
    )
    assert run_python("-c", code).strip() == "[]"


def test_every_public_name_works_without_torch(run_python):
    code = "import sys; sys.modules['torch'] = None; from nopad import *; print(Ragged.__name__)"
    assert run_python("-c", code).strip() == "Ragged"
