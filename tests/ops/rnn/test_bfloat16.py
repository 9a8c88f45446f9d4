"""`precision="bfloat16"`: on the processor's own instruction if it has one, and else emulated."""

import pickle

import numpy as np
import pytest
import torch

import nopad.nn
from nopad import FrozenRNN, Ragged
from nopad.cpu.compiler import target
from nopad.cpu.formats import BFLOAT16
from tests.ops.rnn.cases import Case, random_case
from tests.table import as_numpy, assert_close, assert_same_bits, map_arrays


def _rounded(array):
    return torch.as_tensor(array).bfloat16().float().numpy()


def test_weights_round_as_torch_does(rng):
    ties = np.array([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF], np.uint32)
    matrix = np.stack([rng.standard_normal(5, np.float32), ties.view(np.float32)])
    widened = (BFLOAT16.encode_weights(matrix).view(np.uint16).astype(np.uint32) << 16).view(
        np.float32
    )
    np.testing.assert_array_equal(widened, np.pad(_rounded(matrix), ((0, 0), (0, 1))))


@pytest.mark.parametrize("mode", ["lstm", "rnn_tanh"])
@pytest.mark.parametrize(("inputs", "hidden"), [(1, 1), (37, 70), (64, 33)])
def test_a_step_rounds_the_operands_of_its_products_and_nothing_else(mode, inputs, hidden, rng):
    case = Case(mode, hidden=hidden, inputs=inputs)
    x, state, weights = as_numpy(case.sample(rng, [1] * 13), "float32")
    got = FrozenRNN(mode, weights, precision="bfloat16")(x, state)
    state = (_rounded(state[0]), state[1]) if mode == "lstm" else _rounded(state)
    weights = {name: _rounded(w) if w.ndim == 2 else w for name, w in weights.items()}
    assert_close(got, FrozenRNN(mode, weights)(map_arrays(_rounded, x), state), 1e-5)


@pytest.mark.parametrize("case", [random_case(seed) for seed in range(20)], ids=str)
def test_every_option_stays_close_and_keeps_its_bits(case, rng, use_threads):
    x, _, weights = as_numpy(case.sample(rng, [9, 0, 30, 4, 4, 1, 7]), "float32")
    rnn = FrozenRNN(case.mode, weights, precision="bfloat16", **case.options)
    y, exact = rnn(x)[0], FrozenRNN(case.mode, weights, **case.options)(x)[0]
    assert abs(y.values - exact.values).max() < 0.02 * (1 + abs(exact.values).max())
    use_threads(3)
    assert_same_bits(rnn(x)[0], y)
    assert_same_bits(rnn(x[2:3])[0], y[2:3])


def test_nan_stays_in_its_sequence():
    x = np.ones((3, 3), np.float32)
    x[1, 0] = np.array(0x7FFFFFFF, np.uint32).view(np.float32)  # rounding up would make it -0
    y, _ = nopad.nn.GRU(3, 5).freeze(precision="bfloat16")(Ragged.from_lengths(x, [1, 1, 1]))
    assert np.isnan(y.values).any(axis=1).tolist() == [False, True, False]


def test_it_is_pickled_and_acts_on_any_dtype(rng):
    module = nopad.nn.LSTM(3, 5).double()
    x = Ragged.from_lengths(rng.standard_normal((4, 3), np.float32), [4])
    rnn = pickle.loads(pickle.dumps(module.freeze(precision="bfloat16")))
    assert "precision='bfloat16'" in repr(rnn)
    assert_same_bits(rnn(as_numpy(x, "float64")), as_numpy(rnn(x), "float64"))
    assert not np.array_equal(rnn(x)[0].values, module.freeze()(x)[0].values)
    with pytest.raises(ValueError, match="precision must be one of 'full', 'bfloat16', 'int8'"):
        module.freeze(precision="half")


@pytest.mark.skipif(not target.IS_X86, reason="the instruction is x86's")
def test_the_tile_compiles_to_the_instruction_and_never_spills(run_python, tmp_path):
    code = "from tests.cpu.tiles import *; print(*loops('int32', 'vdpbf16ps', 24), sep='\\n')"
    features = "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw,+avx512bf16"
    variables = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features}
    variables |= {"NOPAD_CACHE_DIR": tmp_path, "NOPAD_CHECK_BOUNDS": 0, "NOPAD_VECTOR_BITS": ""}
    assert set(run_python("-c", code, **variables).splitlines()) == {"zmm, no spill"}
