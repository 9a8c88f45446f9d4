import math
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged, crf_constraints, crf_decode, crf_loss, crf_marginals, crf_nbest
from nopad.cpu.compiler.units import units
from nopad.cpu.runtime import call
from nopad.ops.crf.cpu import loss as cpu
from nopad.tensors.ragged import shape_of
from tests.ops.crf import reference
from tests.ops.crf.entries import bad_search, sample_loss, sample_scores
from tests.table import LENGTHS, as_numpy, as_torch, assert_close, assert_same_bits, gradients


def one(values):
    return Ragged.from_lengths(np.asarray(values), [len(values)])


def forbid(rng, emissions, transitions, start, end, share=0.3):
    """Set scores to -inf at random, but leave the path of all zeros."""
    for scores in (emissions.values, transitions, start, end):
        scores[..., 1:][rng.random(scores[..., 1:].shape) < share] = -math.inf
    transitions[1:, 0][rng.random(len(start) - 1) < share] = -math.inf


def in_logs(emissions, transitions, start, end):
    shape, tags = shape_of("test", "offsets", emissions), np.zeros(len(emissions.values), np.int64)
    return cpu.loss(emissions.values, transitions, start, end, shape, tags, shape, None)[2][0]


def test_worked_example():
    scores = one(np.zeros((2, 2))), np.log([[1, 2], [3, 4]])
    [paths] = crf_nbest(*scores, n_best=5)
    assert [path.tags.tolist() for path in paths] == [[1, 1], [1, 0], [0, 1], [0, 0]]
    assert np.exp([path.score for path in paths]) == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert crf_marginals(*scores).values[:, 1] == pytest.approx([0.7, 0.6])
    assert len(crf_nbest(*scores, n_best=10**30)[0]) == 4


@pytest.mark.parametrize("scale", [1, 60, 1000])
@pytest.mark.parametrize("forbidding", [False, True])
@pytest.mark.parametrize("whole", [False, True], ids=["distinct", "ties"])
def test_everything_equals_enumeration(scale, forbidding, whole, rng):
    for _ in range(20):
        size, length = rng.integers(1, 5), rng.integers(1, 6)
        emissions, *parameters = sample_scores(rng, [length], size)
        for array in (emissions.values, *parameters):
            array[...] = scale * (array.round() if whole else array)
        if forbidding:
            forbid(rng, emissions, *parameters)
        paths = reference.log_probabilities(emissions.values, *parameters)
        close = partial(pytest.approx, abs=1e-10)

        assert tuple(crf_decode(emissions, *parameters).values) == next(iter(paths))
        for count in (3, 2000):
            [found] = crf_nbest(emissions, *parameters, n_best=count)
            assert [path.score for path in found] == close(list(paths.values())[:count])
            assert [paths[tuple(path.tags)] for path in found] == close([p.score for p in found])
            assert len({tuple(path.tags) for path in found}) == len(found)
            assert tuple(found[0].tags) == next(iter(paths))

        expected = sum(np.eye(size)[list(path)] * math.exp(p) for path, p in paths.items())
        assert crf_marginals(emissions, *parameters).values == close(expected)

        tags = rng.integers(0, size, length)
        assert crf_loss(emissions, one(tags), *parameters) == close(
            [-paths.get(tuple(tags), -math.inf)]
        )
        tags[rng.random(length) < 0.5] = -1
        fitting = [p for path, p in paths.items() if ((tags == path) | (tags < 0)).all()]
        assert crf_loss(emissions, one(tags), *parameters, unknown_tag=-1) == close(
            [-np.logaddexp.reduce(fitting)]
        )


@pytest.mark.parametrize("size", [1, 5, 8, 17, 32, 45, 75])
@pytest.mark.parametrize("scale", [1, 45, 1000])
def test_values_and_gradients_at_every_width_and_range(size, scale, rng):
    emissions, *parameters = sample_scores(rng, [1, 70, 0, 2, 7], size)
    for array in (emissions.values, *parameters):
        array *= scale
    forbid(rng, emissions, *parameters)
    best = crf_decode(emissions, *parameters)
    assert_same_bits(best, reference.decode(*as_torch((emissions, *parameters), "float64")))
    partly = best.with_values(np.where(rng.random(80) < 0.5, -1, 0))
    for ours, theirs, args in [
        (crf_marginals, reference.marginals, (emissions, *parameters)),
        (crf_loss, reference.loss, (emissions, best, *parameters)),
        (
            partial(crf_loss, unknown_tag=-1),
            partial(reference.loss, unknown_tag=-1),
            (emissions, partly, *parameters),
        ),
    ]:
        args = as_torch(args, "float64")
        got, expected = ours(*args), theirs(*args)
        assert_close(got, expected, 1e-9)
        assert_close(gradients(got, args), gradients(expected, args), 1e-9)


@pytest.mark.parametrize(
    ("emitted", "moved", "forbidding"),
    [(3, 1, False), (1000, 1, True), (1000, 1000, False), (1000, 1000, True)],
)
def test_float32_gradients_of_20000_steps(emitted, moved, forbidding, rng):
    emissions = one(rng.uniform(-emitted, emitted, (20_000, 5)))
    parameters = [rng.uniform(-moved, moved, shape) for shape in ((5, 5), 5, 5)]
    if forbidding:
        forbid(rng, emissions, *parameters)
    tags = np.zeros(20_000, np.int64) if forbidding else rng.integers(0, 5, 20_000)
    rounded = as_numpy((emissions.values, tags, *parameters), "float32")
    rows, _, *leaves = as_torch(rounded, "float32")
    batch = Ragged.from_lengths(rows, [20_000])
    loss = crf_loss(batch, batch.with_values(tags), *leaves).sum()
    first, second = (torch.autograd.grad(loss, [rows, *leaves], retain_graph=True) for _ in "12")
    assert_close(list(first), reference.long_gradients(*rounded), 1e-5)
    assert_same_bits(first, second)


@pytest.mark.parametrize("steps", [10, 100, 300, 500, 800, 2000])
def test_a_path_that_falls_far_behind_can_still_win(steps):
    # Two tags that never mix. One leads by 1 a step, and then loses by as much.
    rows = np.repeat([[0.0, -1.0], [-1.0, 0.0]], steps, axis=0)
    stay = np.where(np.eye(2), 0, -math.inf)
    assert crf_marginals(one(rows), stay).values == pytest.approx(0.5, abs=1e-12)
    assert crf_loss(one(rows), one([1] * 2 * steps), stay) == pytest.approx(math.log(2), abs=1e-11)


def test_decoding_resolves_a_small_lead_after_a_large_total():
    rows = np.full((20_000, 2), 1000, np.float32)
    rows[-1, 1] += 1e-4
    assert crf_decode(one(rows), np.zeros((2, 2))).values[-2:].tolist() == [0, 1]


@pytest.mark.parametrize("scheme", ["BIO", "BIOES"])
@pytest.mark.parametrize("penalty", [-math.inf, -10_000])
def test_ordinary_constrained_models_avoid_log_space(scheme, penalty, rng):
    names = ["O", *(f"{prefix}-{kind}" for prefix in scheme.replace("O", "") for kind in "xyz")]
    emissions, *parameters = sample_scores(rng, [1, 2, 30, 5000], len(names))
    masks = [np.maximum(mask, penalty) for mask in crf_constraints(names, scheme=scheme)]
    parameters = [3 * scores + mask for scores, mask in zip(parameters, masks, strict=True)]
    assert not in_logs(emissions.with_values(10 * emissions.values), *parameters).any()


def test_companions_do_not_matter(rng, use_threads):
    emissions, tags, *parameters = sample_loss(rng, [6, 9, 0, 30, 4, 12], 20)
    parameters[0][:10, 10:] = -math.inf
    emissions[1][:, 10:] -= 400
    assert in_logs(emissions, *parameters).tolist() == [False, True, False, False, False, False]
    tags.values[:] %= 10
    args, outcomes = as_torch((emissions, tags, *parameters), "float64"), []
    for count in (1, 3):
        use_threads(count)
        outcomes.append(gradients((crf_loss(*args), crf_marginals(args[0], *args[2:])), args))
    assert_same_bits(*outcomes)
    losses, marginals = (
        crf_loss(emissions, tags, *parameters),
        crf_marginals(emissions, *parameters),
    )
    ranked = crf_nbest(emissions, *parameters, n_best=4)
    for i in range(len(emissions)):
        alone = emissions[i : i + 1]
        assert crf_loss(alone, tags[i : i + 1], *parameters) == losses[i]
        assert_same_bits(crf_marginals(alone, *parameters)[0], marginals[i])
        [paths] = crf_nbest(alone, *parameters, n_best=4)
        assert_same_bits(paths, ranked[i])
        assert [path.score for path in paths] == [path.score for path in ranked[i]]


def passes(emissions, tags, *parameters):
    """Each pass of compiled code, by name, as a function that runs no other."""
    args = as_torch((emissions, tags, *parameters), "float64")
    leaves = [args[0].values, *args[2:]]
    losses = crf_loss(*args, unknown_tag=3).sum()
    squares = crf_marginals(args[0], *args[2:]).values.square().sum()

    def nbest():
        ranked = [path for paths in crf_nbest(emissions, *parameters, n_best=25) for path in paths]
        paths, scores = zip(*ranked, strict=True)
        return np.concatenate(paths), np.array(scores)

    return {
        "loss": partial(crf_loss, emissions, tags, *parameters, unknown_tag=3),
        "loss backward": partial(torch.autograd.grad, losses, leaves, retain_graph=True),
        "marginals": partial(crf_marginals, emissions, *parameters),
        "marginals backward": partial(torch.autograd.grad, squares, leaves, retain_graph=True),
        "decode": partial(crf_decode, emissions, *parameters),
        "nbest": nbest,
    }


def sample_with_log_space(rng, lengths, sequence):
    emissions, tags, *parameters = sample_loss(rng, lengths, 20)
    parameters[0][:10, 10:] = -math.inf
    if sequence is not None:
        emissions[sequence][9:, 10:] -= 400  # it falls back to log space midway
    assert in_logs(emissions, *parameters).tolist() == [i == sequence for i in range(len(lengths))]
    tags.values[:] %= 10
    return emissions, tags, *parameters


def test_polls_and_threads_change_no_bit(rng, use_threads, request):
    # More sequences than a task advances at once.
    args = sample_with_log_space(rng, [1, 19, 0, 30, 4, 12] * 12, 1)
    use_threads(1)
    expected = [run() for run in passes(*args).values()]
    request.getfixturevalue("polls")
    use_threads(3)
    assert_same_bits([run() for run in passes(*args).values()], expected)


@pytest.mark.parametrize("sequence", [None, 0], ids=["scaled", "in logs"])
def test_every_pass_hears_ctrl_c_inside_a_sequence(sequence, rng, use_threads, polls, monkeypatch):
    use_threads(1)
    monkeypatch.setattr(call, "_NANOSECONDS_PER_POLL", 1)
    steps = 300
    sweeps = {"loss": 2, "loss backward": 2, "marginals": 2, "marginals backward": 4}
    sweeps |= {"decode": 1, "nbest": 2}
    for name, run in passes(*sample_with_log_space(rng, [steps], sequence)).items():
        polls.clear()
        expected = run()
        assert len(polls) >= sweeps[name] * steps + (24 if name == "nbest" else 0), name
        polls.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            run()
        assert_same_bits(run(), expected)


@pytest.mark.parametrize("sequences", [2, 48, 94])
def test_a_group_of_wide_sequences_reports_all_its_work(sequences, use_threads, polls, monkeypatch):
    use_threads(1)
    monkeypatch.setattr(call, "_NANOSECONDS_PER_POLL", 1_000_000)
    monkeypatch.setattr(call, "_idle", deque())
    emissions = Ragged.from_lengths(np.zeros((sequences * 40, 500)), [40] * sequences)
    crf_loss(emissions, emissions.with_values([0] * sequences * 40), np.zeros((500, 500)))
    # No core does more than about 100 multiply-adds in a nanosecond.
    assert len(polls) >= max(1, emissions.values.size * 500 // 100 // 1_000_000)


def test_no_contents_need_code_of_their_own(rng):
    def compiled():
        return {name: set(unit.versions) for name, unit in units.items()}

    for run in passes(*sample_loss(rng, [3, 2])).values():
        run()
    before = compiled()
    for args in (
        sample_with_log_space(rng, [30, 0, 500], 0),
        sample_loss(rng, [1], 200),
        sample_loss(rng, [0]),
    ):
        for run in passes(*args).values():
            run()
        exact = as_torch(args, "float64")
        crf_loss(*exact).sum().backward()
        crf_loss(exact[0], *args[1:]).sum().backward()
    assert compiled() == before


def test_tags_that_change_before_the_backward_pass_are_checked_again():
    tags, scores = np.zeros(3, np.int64), torch.zeros(3, 2, requires_grad=True)
    loss = crf_loss(Ragged.from_lengths(scores, [3]), one(tags), np.zeros((2, 2)))
    tags[1] = 10**12  # torch cannot see a write to a NumPy buffer
    with pytest.raises(IndexError, match="step 1 of sequence 0"):
        loss.backward()


def test_losses_may_be_scaled_in_place(rng):
    args = as_torch(sample_loss(rng, [4, 3]), "float64")
    expected = gradients(crf_loss(*args) / 4, args)
    assert_same_bits(gradients(crf_loss(*args).div_(4), args), expected)


@pytest.mark.parametrize("unknown_tag", [None, -1])
@pytest.mark.parametrize("blocked", [slice(0, 1), slice(None)], ids=["gold", "all"])
def test_forbidden_gold_has_infinite_loss_and_no_gradient(unknown_tag, blocked, rng):
    emissions, tags, *parameters = sample_loss(rng, [4, 3])
    tags.values[1], emissions.values[1, blocked] = 0, -math.inf
    args = as_torch((emissions, tags, *parameters), "float64")
    leaves = [args[0].values, *args[2:]]
    losses = crf_loss(*args, unknown_tag=unknown_tag)
    assert losses[0] == math.inf
    expected = torch.autograd.grad(reference.loss(*args)[1], leaves)
    assert_close(torch.autograd.grad(losses.sum(), leaves), expected, 1e-12)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("place", [(3, 0), (5, 10), (7, 4), (4, slice(None))])
def test_nan_stays_in_its_sequence(poison, place, rng):
    emissions, tags, *parameters = sample_loss(rng, [3, 5, 2])

    def outcomes():
        args = as_torch((emissions, tags, *parameters), "float32")
        losses = crf_loss(*args)
        d_emissions = emissions.with_values(*torch.autograd.grad(losses.sum(), args[0].values))
        scores = emissions, *parameters
        return losses, d_emissions, crf_marginals(*scores), crf_decode(*scores)

    clean = outcomes()
    emissions.values[place] = poison
    *floats, best = poisoned = outcomes()
    for sequence in (0, 2):
        assert_same_bits([r[sequence] for r in poisoned], [r[sequence] for r in clean])
    assert all((result[1] != result[1]).all() for result in floats)
    assert set(best.values) <= set(range(11))
    [path] = crf_nbest(emissions, *parameters, n_best=3)[1]
    assert math.isnan(path.score)


@pytest.mark.parametrize("which", range(3))
def test_nan_in_a_parameter_reaches_the_loss(which, rng):
    emissions, tags, *parameters = sample_loss(rng, [3, 5])
    parameters[which].flat[7] = math.nan
    assert np.isnan(crf_loss(emissions, tags, *parameters)).all()
    assert set(crf_decode(emissions, *parameters).values) <= set(range(11))


def test_nbest_on_tensors_empty_sequences_and_bad_input(rng):
    scores = sample_scores(rng, LENGTHS["mixed"])
    emissions, *parameters = as_torch(scores, "float32")
    ranked = crf_nbest(emissions, *parameters, n_best=3)
    assert [len(paths) for paths in ranked] == [3, 1, 3, 3, 3, 1, 3]
    last = Ragged.from_list(paths[-1].tags for paths in ranked)
    assert (-crf_loss(emissions, last, *parameters)).tolist() == pytest.approx(
        [paths[-1].score for paths in ranked]
    )
    assert crf_nbest(*sample_scores(rng, []), n_best=3) == []
    for args, error, pattern in bad_search(*scores):
        with pytest.raises(error, match=pattern):
            crf_nbest(*args)
    with pytest.raises(ValueError, match="n_best must be at least 1"):
        crf_nbest(*scores, n_best=0)
    with pytest.raises(MemoryError):
        crf_nbest(*scores, n_best=10**15)


def test_nested_input_mixed_kinds_and_frozen_scores(rng):
    emissions, tags, transitions, *_ = sample_loss(rng, [2, 3, 1])
    nested = emissions.with_lod([0, 2, 3], emissions.offsets)
    assert crf_decode(nested, transitions).lod[0].tolist() == [0, 2, 3]
    zeros = np.zeros(11)
    exact = as_torch((emissions, tags, transitions, zeros, zeros), "float64")
    expected = gradients(reference.loss(*exact), exact)
    assert_close(gradients(crf_loss(nested, tags, exact[2]), exact)[1], expected[1], 1e-12)
    assert_close(gradients(crf_loss(exact[0], tags, transitions), exact)[0], expected[0], 1e-12)


def test_one_compiled_graph_serves_every_batch(rng):
    def run(emissions, tags, *parameters):
        return (
            crf_loss(emissions, tags, *parameters),
            crf_loss(emissions, tags, parameters[0], unknown_tag=2),
            crf_marginals(emissions, *parameters),
            crf_decode(emissions, *parameters),
        )

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([3, 0, 9, 1], [5, 2, 2, 7, 4]):
            args = as_torch(sample_loss(rng, lengths), "float32")
            got, expected = compiled(*args), run(*args)
            assert_same_bits(got, expected)
            assert_close(gradients(got, args), gradients(expected, args), 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, moves: nopad.crf_loss(x, x.with_values([0, 1, 1, 0]), moves),
        nopad.crf_decode,
        nopad.crf_marginals,
        nopad.crf_nbest,
    ],
)
def test_a_finite_mask_that_no_path_avoids_is_refused(call):
    scores = np.float32([[1, 2], [3, -1e30], [0, 1], [2, 0]])
    call(Ragged.from_lengths(scores, [2, 2]), np.eye(2))
    scores[3] = -1e30
    with pytest.raises(ValueError, match=r"every path of sequence 1 meets a score near -1e\+30"):
        call(Ragged.from_lengths(scores, [2, 2]), np.eye(2))
