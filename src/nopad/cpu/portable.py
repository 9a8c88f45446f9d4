"""Compiling for another processor, whose code may be unable to run here.

Numba fixes its target when it loads, so a second process does the work. It is told which kernels
this one has used, and compiles them without calling any. The code is for the baseline of the
processor's vector width, which `target.USABLE_PROCESSORS` finds on any machine that can run it.
"""

import logging
import os
import pickle
import pkgutil
import platform
import subprocess
import sys
from typing import Any

from nopad.cpu import target
from nopad.cpu.jit import EntryPoint

Version = tuple[str, tuple[Any, ...]]
"""The name of an entry point, and argument types."""


def baseline_of(name: str) -> target.Processor:
    """The baseline that serves the processor which LLVM calls `name`."""
    # LLVM reports an unknown name only by writing to the process's standard error.
    code = "import sys, nopad.cpu.target as t; print(t.vector_bits_of(sys.argv[1]))"
    probe = subprocess.run([sys.executable, "-Pc", code, name], capture_output=True, text=True)
    if probe.returncode or name in ("", "help") or "not a recognized processor" in probe.stderr:
        raise ValueError(
            f"{name!r} is not a known {platform.machine()} processor. Give the name that "
            f"`nopad info` prints on the other machine; here it is {target.CPU_NAME!r}."
        )
    return target.BASELINES[int(probe.stdout)]


def versions_in_use() -> list[Version]:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("nopad.")]
    entries = {x for module in modules for x in vars(module).values() if isinstance(x, EntryPoint)}
    return [(entry.name, signature) for entry in entries for signature in entry.versions]


def compile_for(processor: target.Processor, versions: list[Version]) -> None:
    variables = {
        "NUMBA_CPU_NAME": processor.name,
        "NUMBA_CPU_FEATURES": processor.features,
        "NOPAD_VECTOR_BITS": "",
    }
    command = [sys.executable, "-Pm", __name__]
    done = subprocess.run(command, input=pickle.dumps(versions), env=os.environ | variables)
    if done.returncode:
        raise ChildProcessError(f"compiling for {processor.name} ended with {done.returncode}.")


if __name__ == "__main__":
    logging.getLogger("nopad").setLevel(logging.ERROR)  # the parent has said what is going on
    for name, signature in pickle.load(sys.stdin.buffer):
        pkgutil.resolve_name(name).version(signature)
