"""The code for Arm, compiled on any machine and read. `make arm` runs it."""

import re

import pytest

_AS_ARM = """if True:
    import llvmlite.binding as llvm
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
"""


@pytest.fixture
def on_arm(run_python):
    variables = {"NUMBA_CPU_NAME": "neoverse-v1", "NUMBA_CPU_FEATURES": "+neon,+lse,+bf16"}
    variables |= {"NOPAD_VECTOR_BITS": "", "NOPAD_CHECK_BOUNDS": 0}
    return lambda code: run_python("-c", f"{_AS_ARM}\n{code}", **variables)


def test_the_bfloat16_tile_has_its_instruction(on_arm):
    assert on_arm("from tests.cpu.tiles import *; print(assembly('int32'))").count("bfdot") >= 24


def test_the_pools_handshake_keeps_its_order(on_arm):
    """Neither x86 nor an emulator on it would show a weaker one, nor an addition of 0 dropped."""
    code = """if True:
        import numpy as np
        from nopad.cpu import jit
        from nopad.cpu.compiler import boundary, linker
        from nopad.cpu.runtime import pool

        @jit.routine
        def share(mailbox) -> int:
            awake = pool.post(mailbox, 1, 2, 3) and pool.count_awake(mailbox)
            pool.withdraw(mailbox, 3)
            return awake

        print(linker.assembly(share.build((boundary.kind_of(np.zeros(1, np.int64)),))))
    """
    assembly = on_arm(code)
    # LLVM turns an addition of 0 into an "or" of 0. The suffix "al" is for acquire and release.
    assert re.findall(r"\b(?:cas|swp|ldadd|ldset)(\w*)", assembly) == ["al"] * 5
    assert re.search(r"\bldap?u?r\b", assembly)
