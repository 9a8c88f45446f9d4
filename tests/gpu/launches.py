"""Records kernel launches. Run as a program, it compiles a file of them for two cards.

A process that has Triton's interpreter on cannot compile, hence the file.
"""

import io
import pickle
import pkgutil
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest

triton = pytest.importorskip("triton")

# By compute capability. Consumer cards of the 8.x line have less than an A100's 163 KB.
SHARED_MEMORY_BYTES = {90: 227 << 10, 80: 99 << 10}
RECORDED = {}  # "module:kernel" -> its distinct launches, pickled, as the keys of a dict


def name_of(kernel):
    return f"{kernel.fn.__module__}:{kernel.fn.__name__}"


class Pointer:
    """All that Triton's compiler reads of a tensor."""

    def __init__(self, dtype, misalignment):
        self.dtype, self.misalignment = dtype, misalignment

    def data_ptr(self):
        return self.misalignment


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, triton.KernelInterface):
            return pkgutil.resolve_name, (name_of(value),)
        if hasattr(value, "untyped_storage"):
            return Pointer, (value.dtype, value.data_ptr() % 16)
        return NotImplemented


@contextmanager
def recording():
    with_grid = triton.KernelInterface.__getitem__

    def recorder(kernel, grid):
        def start(*args, **constants):
            _Pickler(file := io.BytesIO()).dump((args, constants))
            RECORDED.setdefault(name_of(kernel), {})[file.getvalue()] = None
            return with_grid(kernel, grid)(*args, **constants)

        return start

    with patch.object(triton.KernelInterface, "__getitem__", recorder):
        yield


class _Driver:
    """With this driver, a launch specialises and compiles just as it does on the real one."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # a kernel keeps its variants by device

    def get_current_stream(self, device):
        return 0


def _with_sizes_of_one(kernel, args):
    """Triton turns an integer argument that is 1 into a constant, which has no tensor methods."""
    pairs = zip(args, kernel.params, strict=False)
    return [1 if type(arg) is int and not param.is_constexpr else arg for arg, param in pairs]


def compile_all(path):
    with open(path, "rb") as file:
        recorded = pickle.load(file)
    for name, records in recorded.items():
        kernel, calls = pkgutil.resolve_name(name), list(map(pickle.loads, records))
        calls.append((_with_sizes_of_one(kernel, calls[0][0]), calls[0][1]))
        variants = set()
        # Attention is built on matrix products, which an A100 makes differently for each dtype.
        firsts = {call[0][0].dtype: call for call in calls[::-1] if ".attention." in name}
        for capability, chosen in (90, calls), (80, firsts.values()):
            triton.runtime.driver.set_active(_Driver(capability))
            for args, constants in chosen:
                compiled = kernel.run(*args, grid=(1,), warmup=True, **constants)
                assert compiled.asm["cubin"], name
                assert compiled.metadata.shared <= SHARED_MEMORY_BYTES[capability], (
                    name,
                    constants,
                )
                variants.add(compiled.hash)
        print(name, len(variants))


if __name__ == "__main__":
    compile_all(sys.argv[1])
