"""What a user's type checker sees of a Ragged."""

import re
from pathlib import Path

import pytest

import nopad

# Each expression, and its type.
TYPES = {
    "r + r": "Ragged",
    "2 * -r > 0": "Ragged",
    "r.softmax(1).flip(1)": "Ragged",
    "r.chunk(2, -1)[0]": "Ragged",
    "r[1:][:, 1:][..., None][r != 0]": "Ragged",
    "r.positions.group_by(r)": "Ragged",
    "r[0]": "ndarray",
    "r[:, 0]": "ndarray",
    "r.sum(1, keepdims=True)": "ndarray",
    "r.max(axis=1)": "ndarray",
    "r.mean()": "ndarray",
    "next(iter(r))": "ndarray",
    "r.numel()": "int",
}
# Reading torch's and Numba's own types would take minutes.
SETTINGS = """
[mypy]
follow_imports = skip
ignore_missing_imports = True
[mypy-nopad,nopad.array.*,nopad.tensors.*,nopad.torch_bridge.forms,numpy.*]
follow_imports = silent
"""


def test_types_tell_and_a_misspelt_name_is_an_error(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    lines = ["import numpy as np", "from nopad import Ragged", "r = Ragged(np.ones(3), [0, 3])"]
    lines += [*(f"reveal_type({code})" for code in TYPES), "r.lenghts", "(r + r).tanh().lenghts"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(Path(nopad.__file__).parents[1]))
    report = api.run(["user.py"])[0]
    assert re.findall(r'Revealed type is "(?:\w+\.)*(\w+)', report) == list(TYPES.values()), report
    assert report.count("error:") == report.count('has no attribute "lenghts"') == 2, report
