"""`precision="int8"`. The last tests run the others again on each processor's instructions."""

import pickle
import re

import numpy as np
import pytest
import torch

import nopad.nn
from nopad import FrozenRNN, Ragged
from nopad.cpu import instructions
from nopad.cpu.compiler import target
from nopad.cpu.formats import INT8, encoded, room_for
from nopad.cpu.gemm import Rows, leading, multiply, padded, panel_width
from nopad.cpu.runtime.call import allocate, entry
from nopad.cpu.simd import flat
from nopad.ops.rnn.cpu import rounding
from tests.ops.rnn.cases import SINGLE_OPTIONS, Case, random_case
from tests.table import as_numpy, as_torch, assert_close, assert_same_bits

CASES = SINGLE_OPTIONS + [random_case(seed) for seed in range(20)]


@entry
def _multiply(call, x, panels, out):
    rows, depth = x.shape
    room, at = (
        allocate(call, (rows, room_for(depth, panels)), panels),
        allocate(call, (3, rows), np.int64),
    )
    for row in range(rows):
        at[0, row], at[1, row], at[2, row] = row * depth, row * room.shape[1], row * out.shape[1]
    left, length = encoded(Rows(flat(x), at[0], 0), rows, depth, Rows(flat(room), at[1], 0))
    sums = Rows(flat(out), at[2], 0)
    multiply(sums, sums, left, 1, panels, rows, length, leading(out.shape[1]))


def _product(weight, x):
    """`x @ weight.T`, with nothing between the format and the tile."""
    x, units = np.asarray(x, np.float32), padded(len(weight), np.float32)
    words = INT8.encode_weights(np.pad(weight, ((0, units - len(weight)), (0, 0))))
    panels = words.reshape(-1, panel_width(np.float32), words.shape[1]).swapaxes(1, 2).ravel()
    _multiply(x, panels, out := np.zeros((len(x), units), np.float32))
    return out[:, : len(weight)]


def _rounded_weights(weight):
    words = INT8.encode_weights(weight)
    return words.view(np.int8)[:, : weight.shape[1]], words[:, -1:].view(np.float32)


@pytest.mark.parametrize("depth", [1, 3, 16, 37, 700])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 13])
def test_products_are_exact_on_the_grid(depth, rows, rng):
    """Each row spans 254 steps of a power of two, so it is its own rounding."""
    steps = rng.integers(0, 255, (rows, depth)) - (zeros := rng.integers(0, 255, (rows, 1)))
    steps[:, :1], steps[:, -1:] = -zeros, 254 - zeros * (depth > 1)
    x = steps * 2.0 ** rng.integers(-20, 20, (rows, 1))
    weight = rng.standard_normal((150, depth), np.float32) * rng.random((150, 1), np.float32)
    whole, scales = _rounded_weights(weight)
    assert (abs(whole * scales - weight) <= 0.5001 * scales).all()
    assert (scales[:, 0] <= abs(weight).max(axis=1) / 63.4).all()
    np.testing.assert_allclose(_product(weight, x), x @ (whole * scales.astype(float)).T, rtol=1e-6)


@pytest.mark.parametrize("depth", [64, INT8.MOST_DEPTH])
def test_products_of_the_extremes_never_saturate(depth):
    signs = np.float32(
        [[1, 1, 1, 1], [-1, -1, -1, -1], [1, -1, 1, -1], [1, 0, -1, 0], [1, 1, 0, 0]]
    )
    patterns = np.tile(signs, depth // 4 + 1)[:, :depth]
    whole, scales = _rounded_weights(patterns)
    assert abs(whole).max() == 127
    x = np.tile(patterns, (3, 1))
    expected = x.astype(float) @ (whole * scales.astype(float)).T
    np.testing.assert_allclose(_product(patterns, x), expected, rtol=1e-6, atol=1e-3)


def test_products_of_rows_with_an_offset_use_the_whole_range(rng):
    x, weight = rng.uniform(0, 1, (9, 64)), np.eye(64, dtype=np.float32)
    for sign in (1, -1):
        assert abs(_product(weight, sign * x) - sign * x).max() <= 0.501 / 254


def test_products_of_zeros_and_of_very_large_and_small_numbers():
    weight = np.float32([[0, 0], [1, -1], [1e-30, 0]])
    assert not _product(weight, [[0, 0]]).any()
    for size in (1e-20, 1e30, 1.5e38):
        expected = [[0, 2 * size, 1e-30 * size]]
        np.testing.assert_allclose(_product(weight, [[size, -size]]), expected, 0.01, 1e-37)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_option_stays_close_and_keeps_its_bits(case, rng, use_threads):
    x, state, weights = as_numpy(case.sample(rng, [9, 0, 30, 4, 4, 1, 7]), "float32")
    rnn = FrozenRNN(case.mode, weights, precision="int8", **case.options)
    use_threads(1)
    result = rnn.with_cells(x, state) if case.mode == "lstm" else rnn(x, state)
    assert_close(result, case.reference(*as_torch((x, state, weights), "float64")), 0.02)
    y = rnn(x)[0]
    use_threads(3)
    assert_same_bits(rnn(x)[0], y)
    assert_same_bits(rnn(x[2:3])[0], y[2:3])


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_a_stream_has_the_same_bits_however_it_is_cut_and_shared(mode, rng, use_threads):
    x, _, weights = as_numpy(Case(mode, hidden=300, layers=2).sample(rng, [200]), "float32")
    rnn, state, steps = FrozenRNN(mode, weights, precision="int8"), None, []
    use_threads(1)
    for row in x.values:
        y_t, state = rnn.step(row[None], state)
        steps.append(y_t)
    use_threads(3)
    assert_same_bits(rnn(x), (x.with_values(np.concatenate(steps)), state))


def _quiet_bands(x, weights, rng):
    loudness = np.geomspace(1, 1e-4, x.shape[1])
    weights["weight_ih_l0"] /= loudness
    return rng.exponential(size=x.shape) * loudness


def _loud_features_that_the_weights_do_not_show(x, weights, rng):
    return x * np.geomspace(1, 300, x.shape[1])


def _offsets_that_the_bias_cancels(x, weights, rng):
    offsets = rng.normal(0, 100, x.shape[1])
    weights["bias_ih_l0"] -= weights["weight_ih_l0"] @ offsets
    return x + offsets


def _bursts_that_only_some_units_hear(x, weights, rng):
    weights["weight_ih_l0"][::2, 3] = 0
    x[rng.random(len(x)) < 0.4, 3] *= 1000
    return x


@pytest.mark.parametrize(
    "change",
    [
        _quiet_bands,
        _loud_features_that_the_weights_do_not_show,
        _offsets_that_the_bias_cancels,
        _bursts_that_only_some_units_hear,
    ],
)
@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", hidden=128, inputs=40),
        Case("gru", hidden=70, inputs=100, layers=2),
        Case("rnn_tanh", hidden=64, inputs=40),
    ],
    ids=str,
)
def test_input_features_of_any_size_keep_their_effect(case, change, rng, use_threads):
    x, _, weights = case.sample(rng, [50, 3, 20])
    x = x.with_values(change(x.values, weights, rng).astype(np.float32))
    rnn = FrozenRNN(case.mode, weights, precision="int8")
    y = rnn(x)[0]
    assert abs(y.values - FrozenRNN(case.mode, weights)(x)[0].values).max() < 0.03
    use_threads(3)
    first, state = rnn(Ragged.from_list([x[0][:7]]))
    assert_same_bits(
        np.concatenate([first[0], rnn(Ragged.from_list([x[0][7:]]), state)[0][0]]), y[0]
    )


@pytest.mark.parametrize("spread", [(1e-4, 1), (1, 1e4)])
@pytest.mark.parametrize(("mode", "projection"), [("rnn_relu", 0), ("lstm", 32)])
def test_states_of_any_size_keep_their_effect(mode, projection, spread, rng):
    """Units scaled by `sizes`, in a network that is otherwise the same."""
    x, _, weights = Case(mode, hidden=64, layers=2, projection=projection).sample(rng, [40, 9])
    exact, sizes = FrozenRNN(mode, weights)(x)[0], np.geomspace(*spread, projection or 64)
    for name, weight in weights.items():
        if name.startswith("weight_hr") or not projection:
            weight *= sizes[:, None] if weight.ndim == 2 else sizes
        if name.startswith(("weight_hh", "weight_ih_l1")):
            weight /= sizes
    y = FrozenRNN(mode, weights, precision="int8")(x)[0]
    assert abs(y.values / sizes - exact.values).max() < 0.02 * abs(exact.values).max()


@pytest.mark.parametrize("hidden", [256, 512])
def test_ordinary_rows_never_take_floats(hidden, rng, monkeypatch):
    weights = nopad.nn.LSTM(256, hidden).state_dict()
    x = Ragged.from_lengths(rng.standard_normal((200, 256), np.float32), [150, 50])
    y = FrozenRNN("lstm", weights, precision="int8")(x)
    for name in ("INPUT_TOLERANCE", "STATE_TOLERANCE"):
        monkeypatch.setattr(rounding, name, np.inf)
    assert_same_bits(FrozenRNN("lstm", weights, precision="int8")(x), y)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_value_that_cannot_be_rounded_acts_as_in_floats_on_its_own_sequence_only(odd):
    x, module = np.ones((6, 20), np.float32), nopad.nn.GRU(20, 5)
    rnn = module.freeze(precision="int8")
    clean = rnn(Ragged.from_lengths(x, [1, 3, 2]))[0].values
    x[2, 17] = odd
    y, exact = (it(Ragged.from_lengths(x, [1, 3, 2]))[0].values for it in (rnn, module.freeze()))
    np.testing.assert_allclose(y, exact, atol=0.02)
    assert_same_bits(y[[0, 1, 4, 5]], clean[[0, 1, 4, 5]])


@pytest.mark.parametrize("name", ["weight_hh_l0", "bias_ih_l0"])
@pytest.mark.parametrize("odd", [np.nan, -np.inf, 1e300])
def test_weights_that_cannot_be_rounded_are_refused(name, odd):
    weights = nopad.nn.LSTM(3, 5).double().state_dict()
    weights[name][7] = odd
    with pytest.raises(ValueError, match=rf"{name}\[7.*\] is {re.escape(str(odd))}, but .*int8"):
        FrozenRNN("lstm", weights, precision="int8")


def test_a_layer_too_wide_for_exact_sums_is_refused():
    with pytest.raises(ValueError, match=f"sums at most {INT8.MOST_DEPTH} exactly"):
        nopad.nn.RNN(INT8.MOST_DEPTH + 1, 1).freeze(precision="int8")


def test_any_dtype_gets_the_same_work_and_a_pickle_the_same_bits(rng):
    rnn = nopad.nn.LSTM(3, 5, 2, bidirectional=True).freeze(precision="int8")
    x = Ragged.from_lengths(rng.standard_normal((4, 3), np.float32), [3, 1])
    again = pickle.loads(pickle.dumps(rnn))
    assert "precision='int8'" in repr(again)
    assert_same_bits(again(x), rnn(x))
    state = rnn(x)[1]
    assert_same_bits(rnn(*as_numpy((x, state), "float64")), as_numpy(rnn(x, state), "float64"))
    assert torch.equal(rnn(x.to("cpu"))[0].values, torch.from_numpy(rnn(x)[0].values))


_AVX2 = "+sse2,+ssse3,+sse4.2,+avx,+avx2,+fma"
_AVX512 = f"{_AVX2},+avx512f,+avx512vl,+avx512dq,+avx512bw"
# name: (features, the instruction that multiplies, the widest register)
PATHS = {
    "AVX-512 VNNI": (f"{_AVX512},+avx512vnni", "vpdpbusd", "zmm"),
    "AVX-512": (_AVX512, "vpmaddubsw", "zmm"),
    "AVX-VNNI": (f"{_AVX2},+avxvnni", r"\{vex\}\s+vpdpbusd", "ymm"),
    "AVX2": (_AVX2, "vpmaddubsw", "ymm"),
    "SSSE3": ("+sse2,+ssse3,+sse4.2", "pmaddubsw", "xmm"),
}
x86_only = pytest.mark.skipif(not target.IS_X86, reason="the instructions are x86's")
_PRODUCTS = ["-q", "-p", "no:cacheprovider", __file__, "-k", "test_products"]


def _variables(features):
    return {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NOPAD_VECTOR_BITS": ""}


@x86_only
@pytest.mark.parametrize("path", PATHS)
def test_each_tile_has_its_instruction_and_never_spills(path, run_python):
    features, instruction, register = PATHS[path]
    code = f"from tests.cpu.tiles import *; print(*loops('uint32', r'{instruction}', 8), sep='\\n')"
    printed = run_python("-c", code, NOPAD_CHECK_BOUNDS=0, **_variables(features))
    assert set(printed.splitlines()) == {f"{register}, no spill"}


@x86_only
@pytest.mark.parametrize("path", PATHS)
def test_each_path_gives_exact_sums(path, run_python):
    features, _, register = PATHS[path]
    variables = _variables(features)
    if not set(features.split(",")) <= set(target.CPU_FEATURES.split(",")):
        # The same layout, in instructions that run here.
        variables = {"NOPAD_VECTOR_BITS": {"xmm": 128, "ymm": 256, "zmm": 512}[register]}
    assert " passed" in run_python("-m", "pytest", *_PRODUCTS, **variables)


@x86_only
def test_arms_signed_bytes_give_exact_sums_emulated(run_python):
    code = f"""if True:
        import pytest
        from nopad.cpu import instructions
        instructions.HAS_SIGNED_BYTES = True
        raise SystemExit(pytest.main({_PRODUCTS!r}))
    """
    assert " passed" in run_python("-c", code, **_variables("+sse2"))


@x86_only
def test_arms_tile_has_its_instruction(run_python):
    code = """if True:
        import llvmlite.binding as llvm
        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
        from tests.cpu.tiles import assembly
        print(assembly("uint32").count("sdot"))
    """
    variables = {"NUMBA_CPU_NAME": "neoverse-n1", "NUMBA_CPU_FEATURES": "+neon,+dotprod"}
    assert int(run_python("-c", code, NOPAD_VECTOR_BITS="", **variables)) >= 24


def test_weights_keep_eight_bits_where_sums_cannot_saturate():
    whole, _ = _rounded_weights(np.ones((1, 8), np.float32))
    assert whole.max() == (127 if instructions.largest_pair_sum() > 254 else 64)
