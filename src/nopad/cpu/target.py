"""The processor that kernels are compiled for. No other module knows an instruction set."""

import os
import platform

import llvmlite.binding as llvm
from numba.core import codegen, config

CPU_NAME: str = config.CPU_NAME if config.CPU_NAME is not None else llvm.get_host_cpu_name()
CPU_FEATURES: str = (
    config.CPU_FEATURES if config.CPU_FEATURES is not None else codegen.get_host_cpu_features()
)
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def _native_bits() -> int:
    features = CPU_FEATURES.split(",")
    return 512 if "+avx512f" in features else 256 if "+avx2" in features else 128


# LLVM splits vectors that are too wide, so the override lets any machine test any layout.
VECTOR_BITS = int(os.environ.get("NOPAD_VECTOR_BITS") or _native_bits())
if VECTOR_BITS not in (128, 256, 512):
    raise ValueError(f"NOPAD_VECTOR_BITS must be 128, 256 or 512, but is {VECTOR_BITS}.")
VECTOR_BYTES = VECTOR_BITS // 8
VECTOR_REGISTERS = 32 if VECTOR_BITS == 512 or IS_ARM else 16

CHECK_BOUNDS = os.environ.get("NOPAD_CHECK_BOUNDS", "0") not in ("", "0")
"""Debug switch: every kernel access is checked, and tasks run one after another."""
