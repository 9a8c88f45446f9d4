"""Compiling for another processor, whose code may be unable to run here.

Numba fixes its target when it loads, so a second process does the work. It is told which kernels
this one has used, and compiles them without calling any. The code is for the baseline of the
processor's vector width, which `target.USABLE_PROCESSORS` finds on any machine that can run it.
"""

import logging
import os
import pickle
import subprocess
import sys
from importlib import import_module

from nopad.cpu.compiler import target
from nopad.cpu.compiler.units import Signature, units

Version = tuple[str, str, Signature]
"""The module and the name of a unit, and argument types."""


def baselines_of(name: str) -> list[target.Processor]:
    """The baselines that may serve the processor which LLVM calls `name`."""
    # LLVM reports an unknown name only by writing to the process's standard error.
    code = "import sys, nopad.cpu.compiler.target as t; print(t.vector_bits_of(sys.argv[1]))"
    probe = subprocess.run([sys.executable, "-Pc", code, name], capture_output=True, text=True)
    if probe.returncode or name in ("", "help") or "not a recognized processor" in probe.stderr:
        raise ValueError(
            f"{name!r} is not a known {target.ARCHITECTURE} processor. Give the name that "
            f"`nopad info` prints on the other machine; here it is {target.CPU_NAME!r}."
        )
    return target.BASELINES[int(probe.stdout)]


def versions_in_use() -> list[Version]:
    return [(u.__module__, u.name, signature) for u in units.values() for signature in u.versions]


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
    for module, name, signature in pickle.load(sys.stdin.buffer):
        import_module(module)
        units[name].version(signature)
