"""The table reaches every kernel, and every launch that the tests make compiles."""

import ast
import pickle
from contextlib import suppress
from pathlib import Path

import pytest

import nopad
from tests.gpu import launches
from tests.gpu.runs import CASES, OPERATORS, run

ROOT = Path(nopad.__file__).parent


def kernels_in_source():
    """The `triton.jit` functions, but for those that others call."""
    defined, called = {}, set()
    for path in ROOT.rglob("*.py"):
        if "triton.jit" not in (source := path.read_text("utf-8")):
            continue
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        for node in ast.parse(source).body:
            if any("triton.jit" in ast.unparse(d) for d in getattr(node, "decorator_list", [])):
                defined[f"{module}:{node.name}"] = node.name
                calls = [call for call in ast.walk(node) if isinstance(call, ast.Call)]
                called |= {ast.unparse(call.func).rpartition(".")[2] for call in calls}
    return {full for full, name in defined.items() if name not in called}


@pytest.fixture
def recorded(device):
    for op in OPERATORS:
        for batch, dtype in CASES:
            with suppress(Exception):  # `test_table` reports it, and other kernels still compile
                run(op, batch, dtype, device)
    return {name: list(calls) for name, calls in launches.RECORDED.items() if "nopad." in name}


def test_every_kernel_is_launched(recorded):
    kernels = kernels_in_source()
    assert kernels
    assert kernels <= set(recorded)


def test_every_launch_compiles(recorded, run_python, tmp_path):
    (tmp_path / "launches").write_bytes(pickle.dumps(recorded))
    output = run_python("-m", "tests.gpu.launches", tmp_path / "launches", TRITON_INTERPRET=0)
    assert output.split()[::2] == list(recorded)
