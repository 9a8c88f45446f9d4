"""`nopad info --check`: the GPU back end against the CPU's, on the sample calls."""

import contextlib
import math
import os
from collections.abc import Iterator

import numpy as np

from nopad.cli import samples
from nopad.extras import require
from nopad.gpu import routing
from nopad.tensors.arrays import HostArray

_LIMITS = {"float32": 1e-4, "float64": 1e-10}


def check_gpu() -> bool:
    """Print each operator's largest errors, and return whether all are within the limits."""
    require("torch", "triton", extra="gpu", purpose="--check")
    device = _choose_device()
    calls = {name: call for family in samples.FAMILIES.values() for name, call in family.items()}
    width, failed = max(map(len, calls)), []

    def print_row(name: str, *cells: str) -> None:
        print(name.ljust(width), *(cell.rjust(12) for cell in cells), flush=True)

    where = "the GPU" if device == "cuda" else "Triton's interpreter"
    print(f"Largest error on {where}, as |GPU - CPU| / (1 + |CPU|):")
    print_row("", *(f"{dtype} {way}" for dtype in _LIMITS for way in ("fwd", "bwd")))
    for name, sample in calls.items():
        try:
            errors = {dtype: _compare(sample, dtype, device) for dtype in _LIMITS}
        except Exception as error:  # one broken operator should not hide the state of the others
            failed.append(name)
            print_row(name, f"FAILED with {type(error).__name__}: {error}")
            continue
        cells = ["-" if x is None else f"{x:.1e}" for pair in errors.values() for x in pair]
        if any(x is not None and x > _LIMITS[dtype] for dtype in errors for x in errors[dtype]):
            failed.append(name)
            cells.append("TOO LARGE")
        print_row(name, *cells)

    limits = " and ".join(f"{limit:.0e} in {dtype}" for dtype, limit in _LIMITS.items())
    print(f"Failed: {'; '.join(failed)}." if failed else "All agree.", f"The limits are {limits}.")
    return not failed


def _choose_device() -> str:
    import torch

    if os.environ.get("TRITON_INTERPRET") == "1":
        return "cpu"
    if not torch.cuda.is_available():
        raise OSError("there is no GPU to check: torch finds no CUDA device.")
    return "cuda"


def _compare(sample: samples.Sample, dtype: str, device: str) -> list[float | None]:
    expected = samples.evaluate(sample, dtype, "cpu")
    with _gpu_path(device):
        got = samples.evaluate(sample, dtype, device)
    return [
        max((_error(*pair) for pair in zip(ours, theirs, strict=True)), default=None)
        for ours, theirs in zip(got, expected, strict=True)
    ]


@contextlib.contextmanager
def _gpu_path(device: str) -> Iterator[None]:
    import torch

    if device == "cpu":
        # The interpreter computes with NumPy, which would warn of the NaN in masked lanes.
        with routing.interpreting(), np.errstate(all="ignore"):
            yield
    else:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 keeps 3 digits
            yield


def _error(got: HostArray, expected: HostArray) -> float:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    differs = got != expected  # equal infinities have no difference to take
    got, expected = (array[differs].astype(np.float64) for array in (got, expected))
    with np.errstate(invalid="ignore"):
        error = float((abs(got - expected) / (1 + abs(expected))).max(initial=0))
    return math.inf if math.isnan(error) else error
