"""The sdist, and the wheel built from it, used away from the checkout and without any extra."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nopad

ROOT = Path(__file__).parents[1]
BLOCK_EXTRAS = """
import sys
sys.modules["onnx"] = None
for package in "torch triton pyarrow safetensors tqdm pocketsphinx google".split():
    sys.modules[package] = None
"""
# As the script that pip writes does.
COMMAND = """
from importlib.metadata import entry_points
sys.exit(entry_points(group="console_scripts")["nopad"].load()())
"""
SERVE = """
import numpy as np, nopad
weights = {"weight_ih_l0": np.ones((1, 1)), "weight_hh_l0": np.ones((1, 1))}
ids = nopad.Ragged.from_lengths(np.array([1, 2, 3]), [2, 0, 1])
y, _ = nopad.FrozenRNN("rnn_relu", weights)(nopad.take(np.arange(4.0)[:, None], ids))
print(nopad.sequence_pool(y, "last").ravel().tolist(), nopad.__file__)
"""


def _build(kind, source, into):
    command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", into]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    (archive,) = into.iterdir()
    return archive


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    shutil.unpack_archive(_build("sdist", ROOT, folder / "sdist"), folder)
    wheel = _build("wheel", folder / f"nopad-{nopad.__version__}", folder / "wheel")
    shutil.unpack_archive(wheel, folder / "site", "zip")
    return folder / "site"


@pytest.fixture
def run(site, tmp_path):
    def run(code, *args):
        command = [sys.executable, "-B", "-c", BLOCK_EXTRAS + code, *args]
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def _files(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


def test_the_wheel_holds_the_package_and_nothing_else(site):
    assert {path.name for path in site.iterdir()} == {
        "nopad",
        f"nopad-{nopad.__version__}.dist-info",
    }
    assert _files(site / "nopad") == _files(ROOT / "src" / "nopad")


def test_numpy_needs_no_extra_and_writes_nothing_to_the_install(run, site):
    before = set(site.rglob("*"))
    done = run(SERVE)
    assert done.stdout == f"[3.0, 0.0, 3.0] {site / 'nopad' / '__init__.py'}\n", done.stderr
    assert set(site.rglob("*")) == before


def test_info_needs_no_extra(run):
    done = run(COMMAND, "info")
    assert done.returncode == 0, done.stderr
    assert "none, since torch is not installed" in done.stdout


@pytest.mark.parametrize(("args", "extra"), [(["demo"], "demo"), (["info", "--check"], "gpu")])
def test_a_command_names_its_missing_extra_in_one_line(args, extra, run):
    done = run(COMMAND, *args)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"install nopad with its '{extra}' extra" in line


def test_an_import_names_its_missing_extra(run):
    assert "with its 'torch' extra" in run("import nopad.nn").stderr.splitlines()[-1]


def test_ci_runs_on_the_oldest_versions_that_are_admitted():
    bounds = dict(re.findall(r'"(\w+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text()))
    pins = dict(re.findall(r"(\w+)==([\d.]+)", (ROOT / ".ci" / "oldest.txt").read_text()))
    assert pins.keys() >= {"numba", "numpy", "scipy", "torch"}
    assert pins == {name: f"{bounds[name]}.0" for name in pins}
