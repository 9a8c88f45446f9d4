"""Every option against the reference, and the promise of the same bits."""

import numpy as np
import pytest
import torch

import nopad.nn
from nopad import FrozenRNN, Ragged
from tests.ops.rnn.cases import SINGLE_OPTIONS, Case, random_case
from tests.table import (
    arrays_of,
    as_numpy,
    as_torch,
    assert_close,
    assert_same_bits,
    gradients,
    map_arrays,
)

COMBINATIONS = [random_case(seed) for seed in range(40)]
ONE_WAY = [
    c for c in SINGLE_OPTIONS + COMBINATIONS if c.directions == 1 and not c.options.get("reverse")
]


def _outcome(function, sample, dtype):
    args = as_torch(sample, dtype)
    result = function(*args)
    return result, gradients(result, args)


@pytest.mark.parametrize("case", SINGLE_OPTIONS + COMBINATIONS, ids=str)
def test_outputs_and_gradients(case, rng):
    sample = case.sample(rng, [3, 0, 6, 1])
    expected = _outcome(case.reference, sample, "float64")
    assert_close(_outcome(case.call, sample, "float64"), expected, 1e-11)
    assert_close(_outcome(case.call, sample, "float32"), expected, 1e-5)
    assert_close(case.call_frozen(*sample), expected[0], 1e-11)


@pytest.mark.parametrize("case", SINGLE_OPTIONS + COMBINATIONS, ids=str)
def test_same_bits_at_any_thread_count_and_alone(case, rng, use_threads):
    sample = case.sample(rng, [70, *rng.integers(0, 9, 99).tolist()])
    outcomes = []
    for count in (1, 2, 5):
        use_threads(count)
        outcomes.append(_outcome(case.call, sample, "float32"))
    assert_same_bits(outcomes[1], outcomes[0])
    assert_same_bits(outcomes[2], outcomes[0])

    x, state, weights = as_numpy(sample, "float32")
    y, *_, final = outcomes[0][0]
    for chosen in (slice(0, 1), slice(41, 42), slice(50, 53)):

        def pick(part, chosen=chosen):
            return part[:, chosen]

        y_alone, *_, final_alone = case.call_frozen(x[chosen], map_arrays(pick, state), weights)
        assert_same_bits((y_alone, final_alone), (y[chosen], map_arrays(pick, final)))


@pytest.mark.parametrize("case", ONE_WAY, ids=str)
def test_same_bits_in_chunks_and_steps(case, rng):
    x, initial, weights = as_numpy(case.sample(rng, [20, 20, 20]), "float32")
    rnn = FrozenRNN(case.mode, weights, **case.options)
    y, final = rnn(x, initial)
    for size in (1, 7):
        state, pieces = initial, []
        for first in range(0, 20, size):
            piece, state = rnn(Ragged.from_list([s[first : first + size] for s in x]), state)
            pieces.append(piece.to_padded())
        assert_same_bits((np.concatenate(pieces, 1), state), (y.to_padded(), final))
    state, pieces = initial, []
    for x_t in x.to_padded().swapaxes(0, 1):
        y_t, state = rnn.step(x_t, state)
        pieces.append(y_t)
    assert_same_bits((np.stack(pieces, 1), state), (y.to_padded(), final))


@pytest.mark.parametrize("case", COMBINATIONS[:8], ids=str)
def test_a_long_job_hears_ctrl_c_and_looking_changes_no_bit(case, rng, use_threads, request):
    sample = case.sample(rng, [1, 300, 0, 40, 3])
    whole = _outcome(case.call, sample, "float32")
    polls = request.getfixturevalue("polls")
    use_threads(3)
    assert_same_bits(_outcome(case.call, sample, "float32"), whole)
    use_threads(1)
    args = as_torch(sample, "float32")
    polls.clear()
    result = case.call(*args)
    forward_polls = len(polls)
    gradients(result, args)
    assert 4 <= forward_polls <= len(polls) - 4
    polls.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        case.call(*args)


def test_an_infinite_input_spoils_no_more_gradients_than_in_torch():
    x = torch.randn(5, 2, 3)
    x[2, 0, 1] = -torch.inf  # as the log of a silent band
    for name, options in ("LSTM", {}), ("LSTM", {"proj_size": 5}), ("GRU", {}), ("RNN", {}):
        theirs, ours = (getattr(home, name)(3, 33, **options) for home in (torch.nn, nopad.nn))
        ours.load_state_dict(theirs.state_dict())
        found, expected = (
            torch.autograd.grad(m(x.requires_grad_())[0].sum(), [x, *m.parameters()])
            for m in (ours, theirs)
        )
        for a, b in zip(found, expected, strict=True):
            torch.testing.assert_close(a[b.isfinite()], b[b.isfinite()], atol=1e-4, rtol=1e-4)


def test_gradients_that_decay_are_flushed_and_the_callers_mode_is_kept():
    x = torch.randn(600, 1, 4, requires_grad=True)
    nopad.nn.LSTM(4, 8)(x)[0][-1].sum().backward()
    assert (x.grad[0] == 0).all()
    assert x.grad[x.grad != 0].abs().min() >= torch.finfo().tiny
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_an_empty_sequence_passes_its_state_and_gradient_through(mode, rng):
    case = Case(mode, layers=2, directions=2)
    x, initial, weights = as_torch(case.sample(rng, [2, 0, 1]), "float32")
    final = case.call(x, initial, weights)[-1]
    upstream = [torch.randn_like(part) for part in arrays_of(final)]
    d_initial = torch.autograd.grad(arrays_of(final), arrays_of(initial), upstream)
    for got, expected in ((final, initial), (d_initial, upstream)):
        assert_same_bits(*([part[:, 1] for part in arrays_of(s)] for s in (got, expected)))


@pytest.mark.parametrize("case", COMBINATIONS[:12], ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_stays_in_its_sequence(case, poison, rng):
    sample = case.sample(rng, [4, 3, 5])
    clean = _outcome(case.call, sample, "float32")
    sample[0].values[5] = poison
    dirty = _outcome(case.call, sample, "float32")
    others = [0, 1, 2, 3, 7, 8, 9, 10, 11]
    assert_same_bits(*((out[0].values[others], grads[0][others]) for out, grads in (dirty, clean)))
    assert dirty[0][0][1].isnan().any() or poison == np.inf


def test_clip_nan_turns_a_nan_cell_into_the_lower_bound(rng):
    options = {"preprojected": True, "cell_clip": (-0.25, 0.5)}
    case = Case("lstm", options | {"clip_nan": True})
    sample = case.sample(rng, [3])
    sample[0].values[1, 2 * case.hidden] = np.nan  # the candidate of unit 0
    (y, cells, _), grads = _outcome(case.call, sample, "float64")
    assert cells.values[1, 0] == -0.25
    assert_close(y, case.reference(*as_torch(sample, "float64"))[0], 1e-11)
    assert all(gradient.isfinite().all() for gradient in grads)
    assert np.isnan(Case("lstm", options).call(*sample)[1].values[1, 0])


def test_weight_gradients_stay_accurate_over_a_long_sequence(rng):
    case = Case("lstm", hidden=4, inputs=3)
    sample = as_numpy(case.sample(rng, [1, 100_000, 3]), "float32")
    results = []
    for dtype in ("float32", "float64"):
        x, state, weights = as_torch(sample, dtype)
        loss = case.call(x, state, weights)[0].values.sum()
        results.append(torch.autograd.grad(loss, list(weights.values())))
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() <= 2e-6 * exact.abs().max()


def test_a_wide_lstm_in_float32(rng):
    case = Case("lstm", hidden=70, inputs=37, directions=2)
    sample = case.sample(rng, [3, 0, 6, 1, 5, 4, 4, 2, 9])
    expected = _outcome(case.reference, sample, "float64")
    assert_close(_outcome(case.call, sample, "float32"), expected, 1e-5)
