import gc
import hashlib
import os
import pickle
import subprocess
import sys
from collections import deque
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import nopad
from nopad.cpu.runtime import call, threads
from nopad.gpu import routing

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use

gc.set_threshold(100_000)  # beside torch's million objects, the default takes a tenth of the time

HAS_TORCH = find_spec("torch") is not None
if HAS_TORCH:
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
else:
    pytest_plugins = ["tests.without_torch"]
    collect_ignore = ["examples", "gpu", "torch_bridge"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--answers", type=Path, help="the folder of the `answer` fixture")


def pytest_configure(config):
    # Triton exists only on Linux, and the search for doctests imports every module.
    config.option.doctest_ignore_import_errors = not (HAS_TORCH and find_spec("triton"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs each file, and the slow ones go first, so that all processes end together.

    The GPU's tests stay together, as their last compiles the launches of all the others.
    """

    def group_of(item):
        return "gpu" if item.path.parent.name == "gpu" else item.nodeid.partition("::")[0]

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    slow = ("gpu", "tests/test_fuzz.py")
    items.sort(key=lambda item: (group_of(item) not in slow, item.path.name == "test_compiles.py"))


@pytest.fixture(autouse=True)
def _seed_torch():
    if HAS_TORCH:
        torch.manual_seed(0)


@pytest.fixture
def answer(request):
    """`answer(function)` is `function()`, which may use torch to make a test's expected arrays.

    With `--answers`, a run that has torch stores the result, and one that has none reads it.
    """
    folder = request.config.getoption("answers")
    path = folder and folder / hashlib.sha256(request.node.nodeid.encode()).hexdigest()

    def get(function):
        if not HAS_TORCH:
            return pickle.loads(path.read_bytes()) if path else pytest.skip("needs torch")
        result = function()
        if path:
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(result))
        return result

    return get


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def use_threads(monkeypatch):
    """A function that sets the thread count, and makes even the smallest job use them all."""
    monkeypatch.setattr(call, "_NANOSECONDS_PER_THREAD", 0)
    monkeypatch.setattr(call, "_idle", deque())
    monkeypatch.setattr(threads, "most_by_default", lambda: sys.maxsize)
    yield nopad.set_num_threads
    nopad.set_num_threads(None)


@pytest.fixture
def polls(monkeypatch):
    """Makes kernels look for Ctrl-C after each microsecond of work, and lists the times they do.

    Once an exception is put in the list, the next look raises it.
    """
    seen = []

    def attend(_host, _):
        if seen and isinstance(seen[-1], BaseException):
            raise seen.pop()
        seen.append(None)
        return 0

    monkeypatch.setattr(call, "_NANOSECONDS_PER_POLL", 1000)
    monkeypatch.setattr(call._Host, "_attend", attend)
    monkeypatch.setattr(call, "_idle", deque())
    return seen


@pytest.fixture
def gpu():
    """The device on which tensors take the GPU path: a real one, or else the interpreter's."""
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield torch.device("cuda")
    else:
        with routing.interpreting(), np.errstate(all="ignore"):  # masked lanes may hold -inf
            yield torch.device("cpu")


@pytest.fixture
def run_python():
    """A function that runs a new Python, with extra variables, and returns its output."""

    def run(*args, **variables):
        variables["PYTHONIOENCODING"] = "utf-8"
        done = subprocess.run(
            [sys.executable, *map(str, args)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=Path(__file__).parents[1],
            capture_output=True,
            encoding="utf-8",
            timeout=900,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
