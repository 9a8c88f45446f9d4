"""The processor that kernels are compiled for. No other module knows an instruction set."""

import os
import platform
import re
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import codegen, config


class Processor(NamedTuple):
    """In LLVM's terms."""

    name: str
    features: str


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

_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_X86_LEVELS = {
    128: Processor("x86-64-v2", _V2),
    256: Processor("x86-64-v3", _V3),
    512: Processor("x86-64-v4", _V4),
}
BASELINES = _X86_LEVELS if IS_X86 else {128: Processor("generic", "")}
"""For each vector width, what processors of that width have in common."""


def _usable_processors() -> list[Processor]:
    usable, baseline = [Processor(CPU_NAME, CPU_FEATURES)], BASELINES.get(VECTOR_BITS)
    # The hardware is asked, not its name: a virtual machine may hide some of a model's features.
    present = {"", *codegen.get_host_cpu_features().split(",")}
    if baseline and present.issuperset(baseline.features.split(",")):
        usable.append(baseline)
    return usable


USABLE_PROCESSORS = _usable_processors()
"""Those whose cached code may run here. The first is preferred, and is the one compiled for."""
HAS_BFLOAT16 = VECTOR_BITS == 512 and "+avx512bf16" in CPU_FEATURES.split(",")

CHECK_BOUNDS = os.environ.get("NOPAD_CHECK_BOUNDS", "0") not in ("", "0")
"""Debug switch: every kernel access is checked, and tasks run one after another."""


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
    architecture = llvm.Target.from_triple(llvm.get_process_triple())
    # For a name that it does not know, LLVM warns, and without this feature also aborts.
    machine = architecture.create_target_machine(name, "+64bit" if IS_X86 else "")
    registers = re.findall(r"paddd.*%(\w)mm", machine.emit_assembly(addition))
    return 512 if "z" in registers else 256 if "y" in registers else 128
