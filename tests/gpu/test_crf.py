"""What the operator table leaves out, checked against the CPU back end."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged, crf_decode, crf_loss, crf_marginals, crf_nbest
from tests.ops.crf.entries import sample_loss, sample_scores
from tests.table import as_torch, assert_close, assert_same_bits, gradients

pytest.importorskip("triton")
from nopad.ops.crf.gpu import operators
from nopad.torch_bridge import internals


def marginals(emissions, tags, *parameters):
    return crf_marginals(emissions, *parameters)


FUNCTIONS = {"loss": crf_loss, "partial": partial(crf_loss, unknown_tag=1), "marginals": marginals}


def outcome(name, args, device="cpu", dtype="float64"):
    args = as_torch(args, dtype, device)
    result = FUNCTIONS[name](*args)
    return result, gradients(result, args)


@pytest.mark.parametrize(
    ("name", "scale", "dtype", "tolerance"),
    [
        ("loss", 1000, "float32", 1e-6),
        ("partial", 1, "float64", 1e-11),
        ("marginals", 1, "float64", 1e-11),
    ],
)
def test_forbidden_tags_beyond_one_tile(name, scale, dtype, tolerance, device, rng):
    emissions, tags, *parameters = sample_loss(rng, [2], 70)
    tags.values[:] = 1, 69
    for scores in (emissions.values, *parameters):
        scores[...] = (scale * scores).astype(dtype)
        scores[..., 2:69][rng.random(scores[..., 2:69].shape) < 0.3] = -math.inf
    emissions.values[0, :64] = -math.inf if name != "loss" else 0  # a whole tile
    args = emissions, tags, *parameters
    expected = outcome(name, args)
    assert name == "marginals" or expected[0].isfinite().all()
    assert_close(outcome(name, args, device, dtype), expected, tolerance)


def test_groups_of_sequences_and_reruns(device, rng, monkeypatch):
    monkeypatch.setattr(operators, "_MOST_COUNTS", 2 * 3 * 3)
    args = sample_loss(rng, [2, 2, *[0] * 31, 2], 3)
    got = outcome("loss", args, device)
    assert_close(got, outcome("loss", args), 1e-12)
    assert_same_bits(outcome("loss", args, device), got)


@pytest.mark.parametrize("name", ["loss", "partial"])
@pytest.mark.usefixtures("either_wide_kind")
def test_forbidden_gold_has_infinite_loss_and_no_gradient(name, device, rng):
    emissions, tags, *_ = args = sample_loss(rng, [2, 2, 1], 3)
    tags.values[0], emissions[0][0, 0], emissions[1][0] = 0, -math.inf, -math.inf
    for dtype, tolerance in ("float64", 1e-12), ("float32", 1e-6):
        got = outcome(name, args, device, dtype)
        assert got[0][:2].tolist() == [math.inf] * 2
        assert_close(got, outcome(name, args), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
def test_nan_stays_in_its_sequence(dtype, tolerance, device, rng):
    emissions, _, *parameters = args = sample_loss(rng, [2, 2, 2], 3)
    emissions[0][0, 2], emissions[2][1, 0] = math.nan, math.inf
    for name in ("loss", "marginals"):
        result, (d_emissions, *_) = outcome(name, args, device, dtype)
        expected, (d_expected, *_) = outcome(name, args)
        assert_close((result, d_emissions), (expected, d_expected), tolerance)
        assert [bool(result[i].isnan().all()) for i in range(3)] == [True, False, True]
    best = crf_decode(*as_torch((emissions, *parameters), "float64", device))
    assert best[1].tolist() == crf_decode(emissions, *parameters)[1].tolist()
    assert set(best.values.tolist()) <= {0, 1, 2}


@pytest.mark.parametrize("name", ["loss", "marginals"])
def test_backward_stays_in_bounds_whatever_became_of_the_tags(name, device, rng, monkeypatch):
    monkeypatch.setattr(internals, "WATCHERS", [lambda: True])  # a graph saves the offsets
    emissions, tags, *_ = args = as_torch(sample_loss(rng, [2], 3), "float64", device)
    result = FUNCTIONS[name](*args)
    total = (result if name == "loss" else result.values).sum()
    tags.values.data.copy_(torch.tensor([1 << 40, -(1 << 40)]))  # unseen by autograd
    assert torch.autograd.grad(total, emissions.values, retain_graph=True)[0].isfinite().all()
    emissions.offsets.data[-1] = 1 << 40
    with pytest.raises(ValueError, match=f"crf_{name}: emissions.offsets"):
        total.backward()


def test_ties_go_to_the_lowest_tag_across_tiles(device, rng):
    emissions, *parameters = scores = sample_scores(rng, [4, 2], 70)
    for array in (emissions.values, *parameters):
        array[...] = array > 0
    emissions[0][1::2, :66] = -math.inf
    expected = crf_decode(*scores)
    assert_same_bits(crf_decode(*as_torch(scores, "float32", device)), expected)
    [path], _ = crf_nbest(*as_torch(scores, "float32", device))
    assert path.tags.device == device
    assert path.tags.tolist() == expected[0].tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too long for the interpreter")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize(("rows", "size"), [(20_000, 5), (200, 300)])
@pytest.mark.usefixtures("either_wide_kind")
def test_float32_is_exact_on_large_lattices(name, scale, rows, size, device, rng):
    emissions, _, *parameters = args = sample_loss(rng, [rows], size)
    for scores in (emissions.values, *parameters):
        scores[...] = (scale * scores).astype(np.float32)
    got = outcome(name, args, device, "float32")
    assert_close(got, outcome(name, args), 1e-5)
    assert_same_bits(outcome(name, args, device, "float32"), got)


@pytest.mark.parametrize("form", ["unmasked", "masked", "host tags", "ragged"])
def test_module(form, device):
    emissions, tags = torch.randn(2, 2, 3), torch.tensor([[1, 0], [2, 1]])
    mask = torch.tensor([[True, True], [True, False]])
    if form == "ragged":
        args = [Ragged.from_padded(padded, [2, 1]) for padded in (emissions, tags)]
    else:
        args = [emissions, tags] if form == "unmasked" else [emissions, tags, mask]
    module = nopad.nn.CRF(3, constraints=nopad.crf_constraints(["O", "B-x", "I-x"]))

    def run(emissions, tags, *mask):
        likelihood, best = module(emissions, tags, *mask), module.decode(emissions, *mask)
        paths = [path.tolist() for path in best.to_list()] if form == "ragged" else best
        return [likelihood, *torch.autograd.grad(likelihood, list(module.parameters()))], paths

    expected, expected_paths = run(*args)
    module.to(device)
    moved = [arg if form == "host tags" and arg is tags else arg.to(device) for arg in args]
    got, paths = run(*moved)
    assert got[0].device == device
    assert_close(got, expected, 1e-5)
    assert paths == expected_paths


@pytest.mark.parametrize(("name", "row"), [("loss", [-1e30, -1e30]), ("partial", [-1e30, 0])])
def test_a_finite_mask_that_no_path_avoids_is_refused(name, row, device):
    emissions = Ragged.from_lengths(np.array([[1.0, 2.0], row]), [2])
    if torch.cuda.is_available():
        pytest.skip("a failed assertion would end the device's context")
    with pytest.raises(RuntimeError, match="crf_loss: every path of a sequence meets"):
        outcome(name, (emissions, emissions.with_values([1, 0]), np.eye(2)), device, "float32")
