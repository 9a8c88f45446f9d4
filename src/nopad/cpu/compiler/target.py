"""The processor that kernels are compiled for. `instructions` has what is spelled for it alone."""

import ctypes
import functools
import os
import re
import sys
from itertools import accumulate
from typing import NamedTuple

import llvmlite.binding as llvm

from nopad.cpu.compiler.numba_internals import chosen_processor, host_features


class Processor(NamedTuple):
    """In LLVM's terms."""

    name: str
    features: str


# The process's, which under emulation is not the machine's.
TRIPLE: str = llvm.get_process_triple()
ARCHITECTURE = TRIPLE.partition("-")[0]
IS_X86 = ARCHITECTURE == "x86_64"
IS_ARM = ARCHITECTURE in ("aarch64", "arm64")


# Which entry of Linux's auxiliary vector tells of each, and which bit: AT_HWCAP and AT_HWCAP2.
_ARM_CAPABILITIES = {"+dotprod": (16, 20), "+bf16": (26, 14)}


def _arm_dot_products() -> list[str]:
    """LLVM does not report them."""
    if sys.platform == "linux":
        ask = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return [name for name, (entry, bit) in _ARM_CAPABILITIES.items() if ask(entry) >> bit & 1]
    return ["+dotprod"] if sys.platform == "darwin" else []


def _host_features() -> str:
    return ",".join(filter(None, [host_features(), *(_arm_dot_products() if IS_ARM else [])]))


_NAME, _FEATURES = chosen_processor
CPU_NAME: str = llvm.get_host_cpu_name() if _NAME is None else _NAME
CPU_FEATURES: str = _host_features() if _FEATURES is None else _FEATURES
CACHE_LINE_BYTES = 64


answers: set[str] = set()
"""What `has` has said, as "+feature" or "-feature". Cached code is only for those who agree."""


@functools.cache
def _may_use_amx() -> bool:
    """Linux wants to be asked, as every signal's frame then grows. Other systems are untried."""
    arch_prctl, request, tile_data = 158, 0x1023, 18
    allows = sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request, tile_data
    )
    return allows or "+amx-tile" not in host_features()  # then the code is for another machine


def has(feature: str) -> bool:
    present = f"+{feature}" in CPU_FEATURES.split(",")
    if present and feature.startswith("amx"):
        present = _may_use_amx()
    answers.add(f"{'+' if present else '-'}{feature}")
    return present


def _native_bits() -> int:
    return 512 if has("avx512f") else 256 if has("avx2") else 128


# LLVM splits vectors that are too wide, so the override lets any machine test any layout.
VECTOR_BITS = int(os.environ.get("NOPAD_VECTOR_BITS") or _native_bits())
if VECTOR_BITS not in (128, 256, 512):
    raise ValueError(f"NOPAD_VECTOR_BITS must be 128, 256 or 512, but is {VECTOR_BITS}.")
VECTOR_BYTES = VECTOR_BITS // 8
VECTOR_REGISTERS = 32 if VECTOR_BITS == 512 or IS_ARM else 16

_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_V4_EXTRAS = ",+avx512vnni", ",+avx512bf16", ",+amx-tile,+amx-int8,+amx-bf16"
_X86_LEVELS = {
    128: [Processor("x86-64-v2", _V2)],
    256: [Processor("x86-64-v3", _V3 + more) for more in ("", ",+avxvnni")],
    512: [Processor("x86-64-v4", features) for features in accumulate([_V4, *_V4_EXTRAS])],
}
_OTHER_FEATURES = ["", "+dotprod", "+dotprod,+bf16"] if IS_ARM else [""]
_OTHER_LEVELS = {128: [Processor("generic", features) for features in _OTHER_FEATURES]}
BASELINES = _X86_LEVELS if IS_X86 else _OTHER_LEVELS
"""For each vector width, what its processors have in common, without and with dot products."""


def _usable_processors() -> list[Processor]:
    # The features are asked, not the name: a virtual machine may hide some of a model's.
    present, baselines = {"", *CPU_FEATURES.split(",")}, BASELINES.get(VECTOR_BITS, [])
    usable = [each for each in baselines if present.issuperset(each.features.split(","))]
    return [Processor(CPU_NAME, CPU_FEATURES), *reversed(usable)]


USABLE_PROCESSORS = _usable_processors()
"""Those whose cached code may run here. The first is preferred, and is the one compiled for."""

CHECK_BOUNDS = os.environ.get("NOPAD_CHECK_BOUNDS", "0") not in ("", "0")
"""Debug switch: every kernel access is checked."""


def vector_bits_of(name: str) -> int:
    """The vector width of the processor that LLVM calls `name`, read off an addition's code."""
    addition = llvm.parse_assembly("""
        define <16 x i32> @add(<16 x i32> %x, <16 x i32> %y) {
            %sum = add <16 x i32> %x, %y
            ret <16 x i32> %sum
        }
    """)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(TRIPLE)
    # For a name that it does not know, LLVM warns, and without this feature also aborts.
    machine = architecture.create_target_machine(name, "+64bit" if IS_X86 else "")
    registers = re.findall(r"paddd.*%(\w)mm", machine.emit_assembly(addition))
    return 512 if "z" in registers else 256 if "y" in registers else 128
