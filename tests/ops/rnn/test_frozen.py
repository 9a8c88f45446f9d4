import copy
import pickle
import pickletools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from nopad import FrozenRNN, Ragged
from tests.ops.rnn.cases import Case
from tests.table import as_numpy, assert_same_bits

CASE = Case("lstm", {"peepholes": True, "cell_clip": (-0.5, np.inf)}, layers=2, projection=3)


def _frozen(rng, lengths=(4, 0, 9), case=CASE):
    x, state, weights = as_numpy(case.sample(rng, lengths), "float32")
    return FrozenRNN(case.mode, weights, **case.options), x, state, weights


def test_it_owns_its_weights_and_its_results(rng):
    rnn, x, state, weights = _frozen(rng)
    for weight in weights.values():
        weight[...] = 0
    first = rnn(x, state)
    kept = copy.deepcopy(first)
    rnn(x.with_values(x.values + 1), first[1])
    assert_same_bits(first, kept)
    assert first[0].values.any()


def test_no_state_means_zeros_and_lists_take_the_dtype_of_the_weights(rng):
    rnn, x, (h, c), _ = _frozen(rng, [1, 1])
    expected = rnn.step(x.values, (0 * h, 0 * c))
    assert_same_bits(rnn.step(x.values), expected)
    assert_same_bits(rnn.step(x.values.tolist()), expected)


def test_it_keeps_nothing_for_backward(rng):
    rnn, x, _, _ = _frozen(rng)
    y, (h, _) = rnn(x.with_values(torch.from_numpy(x.values).requires_grad_()))
    assert not y.values.requires_grad
    assert torch.is_tensor(h)


def test_a_pickle_holds_plain_weights_and_public_names(rng):
    rnn, x, state, weights = _frozen(rng)
    expected = rnn(x, state)
    stored = pickle.dumps(rnn)
    assert_same_bits(pickle.loads(stored)(x, state), expected)
    texts = [arg for _, arg, _ in pickletools.genops(stored) if isinstance(arg, str)]
    assert [text for text in texts if "nopad" in text] == ["nopad"]
    assert len(stored) < sum(weight.nbytes for weight in weights.values()) + 2000


def test_format_1_opens_and_a_later_format_is_refused():
    weights = {"weight_ih_l0": np.ones((1, 1)), "weight_hh_l0": np.ones((1, 1))}
    stored = {"version": 1, "mode": "rnn_relu", "weights": weights, "options": {"reverse": True}}
    rnn = FrozenRNN.__new__(FrozenRNN)
    rnn.__setstate__(stored)
    assert rnn(Ragged(np.ones((3, 1)), [0, 3]))[0].values.ravel().tolist() == [3, 2, 1]
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        rnn.__setstate__(stored | {"version": 2})


def test_threads_may_share_one(rng, use_threads):
    use_threads(3)
    rnn, x, _, _ = _frozen(rng, [30] * 8)
    batches = [x[i : i + 1 + i % 2] for i in range(8)] * 25
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(rnn, batches))
    assert_same_bits(results, [rnn(batch) for batch in batches])


def test_inference_needs_no_memory_per_row_beyond_its_output(rng):
    rnn, x, _, _ = _frozen(rng, [1, 100_000, 3], Case("lstm", hidden=32))
    rnn(x[:1])
    tracemalloc.start()
    y, _ = rnn(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * y.values.nbytes


def test_it_runs_without_torch(run_python):
    code = """if True:
        import sys; sys.modules["torch"] = None
        import numpy as np, nopad
        rnn = nopad.FrozenRNN("rnn_relu", {f"weight_{k}_l0": np.ones((1, 1)) for k in ("ih", "hh")})
        print(rnn(nopad.Ragged(np.ones((90_000, 1)), [0, 90_000]))[1].item())
    """
    assert run_python("-c", code).strip() == "90000.0"


@pytest.mark.parametrize(
    ("mode", "options", "error", "message"),
    [
        ("LSTM", {}, ValueError, "mode must be one of 'lstm'"),
        ("lstm", {"peephole": True}, TypeError, "no option 'peephole'.*peepholes"),
        ("lstm", {"peepholes": True}, ValueError, r"'weight_peephole_l0', of shape \(3, 7\)"),
        ("lstm", {"reset_after": False}, ValueError, "no meaning in mode 'lstm'"),
        ("lstm", {"reverse": "no"}, TypeError, "reverse must be True or False"),
        ("lstm", {"cell_clip": 0}, ValueError, "cell_clip must be above 0"),
        ("lstm", {"cell_clip": (1, -1)}, ValueError, "min < max"),
        ("lstm", {"cell_clip": np.nan}, ValueError, "cell_clip must be above 0"),
        ("lstm", {"cell_clip": "1"}, TypeError, "a number or a pair"),
        ("lstm", {"clip_nan": True}, ValueError, "set cell_clip"),
        ("lstm", {"proj_clip": 1}, ValueError, "need a projection"),
        ("lstm", {"gate_activation": "gelu"}, ValueError, "gate_activation must be one of"),
        ("gru", {}, ValueError, r"has shape \(28, .*must be"),
    ],
)
def test_bad_options(mode, options, error, message, rng):
    with pytest.raises(error, match=message):
        FrozenRNN(mode, Case("lstm").sample(rng, [])[2], **options)


def test_bad_calls(rng):
    rnn, x, state, _ = _frozen(rng, [1, 1])
    rnn.step(x.values, state)
    with pytest.raises(ValueError, match=r"x has shape \(5,\), but must be \(rows, 5\)"):
        rnn.step(x.values[0])
    with pytest.raises(ValueError, match=r"h has shape \(2, 2, 3\), but must be \(2, 1, 3\)"):
        rnn.step(x.values[:1], state)
    with pytest.raises(ValueError, match="reads backwards"):
        _frozen(rng, case=Case("gru", directions=2))[0].step(x.values)
    with pytest.raises(ValueError, match="only an lstm has cell states"):
        _frozen(rng, case=Case("gru"))[0].with_cells(x)
