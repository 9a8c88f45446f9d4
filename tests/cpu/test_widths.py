"""Each vector width, in a process of its own, on the SIMD layer and one LSTM."""

import pytest

from nopad.cpu.compiler import target

pytestmark = pytest.mark.skipif(not target.IS_X86, reason="the processors named here are x86")

PROCESSORS = {
    128: ("x86-64-v2", "+sse2,+sse4.2"),
    256: ("haswell", "+avx,+avx2,+fma"),
    512: ("skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw"),
}
CHOSEN = ["tests/cpu/test_simd.py", "tests/ops/rnn/test_engine.py::test_a_wide_lstm_in_float32"]


def _variables(bits):
    name, features = PROCESSORS[bits]
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NOPAD_VECTOR_BITS": ""}


@pytest.mark.parametrize("bits", PROCESSORS)
def test_results(bits, run_python):
    variables = _variables(bits)
    if not set(PROCESSORS[bits][1].split(",")) <= set(target.CPU_FEATURES.split(",")):
        variables = {"NOPAD_VECTOR_BITS": bits}  # the same layouts, in instructions that run here
    assert " passed" in run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *CHOSEN, **variables
    )


@pytest.mark.parametrize(("bits", "register"), [(128, "xmm"), (256, "ymm"), (512, "zmm")])
def test_the_tile_uses_the_width_and_never_spills(bits, register, run_python, tmp_path):
    code = "from tests.cpu.tiles import *; print(*loops('float32', 'fmadd|mulps', 8), sep='\\n')"
    printed = run_python(
        "-c", code, NOPAD_CACHE_DIR=tmp_path, NOPAD_CHECK_BOUNDS=0, **_variables(bits)
    )
    assert set(printed.splitlines()) == {f"{register}, no spill"}
