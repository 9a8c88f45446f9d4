"""Axis 1 does to each sequence what torch or NumPy does to it alone, in value and gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nopad import Ragged


def channels_last(layer):
    """A Ragged has its channels last, and torch's dense layers have them first."""
    return lambda x: layer(x) if isinstance(x, Ragged) else layer(x.transpose(1, 2)).transpose(1, 2)


def assigned(key, value):
    def assign(x):
        x = x.clone()
        x[key(x)] = value(x)
        return x

    return assign


def rows(x):
    return x.values if isinstance(x, Ragged) else x


def group_norm(x):
    weight = torch.linspace(1, 2, 4, dtype=x.dtype)
    return F.group_norm(x, 2, weight, -weight)


TORCH = {
    "centre": lambda x: (x - x.mean(1, keepdim=True)) * x.amax((1, 2), keepdim=True),
    "dense-first": lambda x: torch.where(x.sum(1, True) > 0, x[:, :1].sum(1, True) / 3, x),
    "softmax": lambda x: (
        x.softmax(1) + F.softmin(x, dim=-2) + torch.softmax(x[..., 0], -1)[..., None]
    ),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "logsumexp": lambda x: x.logsumexp(1) + torch.logsumexp(x, (1, 2), keepdim=True)[:, 0],
    "var": lambda x: x.var(1) + torch.var(x, 1, False) + x.var(dim=(1, 2))[:, None],
    "std": lambda x: x.std(1, correction=0, keepdim=True),
    "sum": lambda x: x.sum((2, 1)) + x.mean((1, 2)) + x.float().sum(1, dtype=torch.float64)[:, 0],
    "cumsum": lambda x: x.cumsum(1) + (x > 0).cumsum(1) + torch.cumsum(x[..., :1], dim=1),
    "argmax": lambda x: x.argmax(1) + 10 * torch.argmin(x, 1, keepdim=True)[:, 0],
    "max": lambda x: x.max(1).values * torch.min(x, dim=1).indices + x.min(1, True)[0][:, 0],
    "ties": lambda x: x.amax(1) + 2 * x.amin(1),
    "integers": lambda x: (x.long() + 2**60).amax(1) - x.int().min(1).values + x.long().argmin(1),
    "flip": lambda x: x.flip(1) + 2 * torch.flip(x, [2, 1]),
    "roll": lambda x: x.roll(1, 1) + 2 * torch.roll(x, (-7, 1), dims=(1, 2)),
    "gather": lambda x: x.gather(1, torch.stack([x.argmax(1), x.argmin(1)], 1)[..., :3]),
    "gather-ragged": lambda x: torch.gather(x, 1, (x > 0).cumsum(1).clamp(min=1)[:, ::2] - 1),
    "take_along": lambda x: torch.take_along_dim(x, x[..., :1].argmax(1, keepdim=True), 1),
    "cat": lambda x: torch.cat([x.mean(1, keepdim=True), x, -x[:, 1:]], 1),
    "pad": lambda x: F.pad(x, (1, 0, 2, 1), value=3.0),
    "crop": lambda x: F.pad(x, (0, 0, -1, 2)),
    "replicate": lambda x: F.pad(x, (0, 1, 2, 3), "replicate"),
    "circular": lambda x: F.pad(x, (0, 0, 1, 1), "circular"),
    "assign-rows": assigned(lambda x: x[..., 0] > 0, lambda x: 7.0),
    "assign-elements": assigned(lambda x: x > 0, lambda x: -1.0),
    "assign-selection": assigned(lambda x: x[..., 0] > 0, lambda x: 2 * x[x[..., 0] > 0]),
    "assign-each": assigned(lambda x: x[..., 0] > 0, lambda x: -rows(x[x[..., 0] > 0])),
    "assign-step": assigned(lambda x: (slice(None), -1), lambda x: x.mean(1)),
    "assign-slice": assigned(
        lambda x: (slice(None), slice(1, None), slice(2)), lambda x: x.sum(1, True)[..., 2:]
    ),
    "group_norm": channels_last(group_norm),
    "max_pool": channels_last(nn.MaxPool1d(3, 2, 1)),
    "max_pool-ceil": channels_last(nn.MaxPool1d(2, 3, 1, ceil_mode=True)),
    "max_pool-indices": channels_last(lambda x: F.max_pool1d(x, 3, 1, 1, return_indices=True)[1]),
    "avg_pool": channels_last(nn.AvgPool1d(2, padding=1)),
    "avg_pool-ceil": channels_last(nn.AvgPool1d(3, 2, 1, ceil_mode=True)),
    "avg_pool-inside": channels_last(nn.AvgPool1d(3, 2, 1, True, count_include_pad=False)),
}
NUMPY = {
    "centre": lambda x: x - np.mean(x, axis=1, keepdims=True),
    "var": lambda x: x.var(1) + np.std(x, axis=1, ddof=0) + x.astype(int).mean(1),
    "cumsum": lambda x: np.cumsum(x, 1) + (x > 0).cumsum(axis=1),
    "max": lambda x: (
        x.max(1) + np.argmax(x, axis=1) + np.min(x.astype(np.int8), axis=(1, 2))[:, None]
    ),
    "unsigned": lambda x: np.sum((x > 0).astype(np.uint64) + np.uint64(2**60), 1),
    "unsigned-max": lambda x: (x.astype(np.int64).astype(np.uint64)).max(1),
    "moves": lambda x: np.flip(x, 1) + 2 * np.roll(x, 2, axis=1),
    "take_along": lambda x: np.take_along_axis(x, x.argmin(1, keepdims=True) - 1, 1),
    "cat": lambda x: np.concatenate((x, x.sum(1, keepdims=True)), axis=1),
    "pad": lambda x: np.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=5),
    "reflect": lambda x: np.pad(x, ((0, 0), (5, 2), (0, 0)), "reflect"),
    "where": lambda x: np.sum(x, -1, where=x.mean(1, keepdims=True) > 0),
}
# In the first two, the batch size, the lengths or the rows, and the width coincide.
LENGTHS = [
    [4, 4, 4, 4],
    [1, 1, 1, 1],
    [5],
    *np.random.default_rng(0).integers(1, 40, (2, 3)).tolist(),
]


def batch(lengths):
    # Halves, so that there are ties.
    values = np.random.default_rng(lengths).integers(-6, 7, (sum(lengths), 4)) / 2
    return Ragged.from_lengths(torch.from_numpy(values).requires_grad_(), lengths)


def assert_like_each_sequence(function, x, reference):
    got = list(function(x))
    expected = [reference(sequence[None])[0] for sequence in x]
    torch.testing.assert_close(got, expected, equal_nan=True)
    if expected[0].requires_grad:
        weights = [torch.randn_like(it) for it in expected]
        ours, theirs = (torch.autograd.grad(it, x.values, weights) for it in (got, expected))
        torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", TORCH)
def test_torch(name):
    torch.manual_seed(0)
    for lengths in LENGTHS:
        assert_like_each_sequence(TORCH[name], batch(lengths), TORCH[name])


@pytest.mark.parametrize("name", NUMPY)
def test_numpy(name):
    for lengths in LENGTHS:
        x = batch(lengths).numpy(force=True)
        for got, sequence in zip(NUMPY[name](x), x, strict=True):
            expected = NUMPY[name](sequence[None])[0]
            assert got.dtype == expected.dtype
            assert got.tolist() == expected.tolist() or (
                got.dtype.kind == "f" and got == pytest.approx(expected)
            )


# Between them, these reach each step that has a form for the compiler.
@pytest.mark.parametrize(
    "name", ["var", "cumsum", "max", "take_along", "cat", "pad", "assign-each", "avg_pool"]
)
def test_one_graph_serves_all_batches(name):
    torch.compiler.reset()
    compiled = torch.compile(TORCH[name], fullgraph=True, dynamic=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([3, 9, 5, 2, 8, 2, 6, 4], [2, 7, 6, 3, 5]):
            assert_like_each_sequence(compiled, batch(lengths), TORCH[name])


@pytest.mark.parametrize(
    "name", ["centre", "softmax", "var", "cumsum", "max", "roll", "cat", "pad"]
)
def test_the_last_ragged_axis_of_two_does_the_same(name):
    def on_inner(x):
        return {
            "centre": lambda: x - x.mean(2, keepdim=True),
            "softmax": lambda: x.log_softmax(2),
            "var": lambda: x.var(2),
            "cumsum": lambda: x.cumsum(2),
            "max": lambda: x.gather(2, x.max(2, keepdim=True).indices),
            "roll": lambda: x.roll(1, 2),
            "cat": lambda: torch.cat([x, x.sum(2, keepdim=True)], 2),
            "pad": lambda: F.pad(x, (0, 0, 1, 0)),
        }[name]()

    x = batch([2, 4, 3])
    got = on_inner(x.with_lod([0, 1, 1, 3], x.offsets))
    assert got.lod[0].tolist() == [0, 1, 1, 3]
    expected = [on_inner(sequence[None, None])[0, 0] for sequence in x]
    torch.testing.assert_close([part for item in got for part in item], expected)


def test_an_outer_level_is_reduced_after_the_inner():
    r = Ragged.from_list([[[1, 2], [3]], [[4]]], levels=2)
    with pytest.raises(ValueError, match=r"as in r\.sum\(2\)"):
        r.sum(1)
    assert r.sum(2).sum(1).tolist() == [6, 4]


def test_a_dense_operand_spreads_through_every_level():
    x = Ragged(np.zeros(5), [0, 1, 1, 3], [0, 2, 2, 5])
    assert (x + np.arange(3).reshape(3, 1, 1)).tolist() == [[[0, 0]], [], [[], [2, 2, 2]]]


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("lengths", [[0, 3, 0], [0, 0], []])
def test_what_an_empty_sequence_gives(kind, lengths):
    x = Ragged.from_lengths(kind(np.arange(sum(lengths), dtype=float)), lengths)
    gives = dict.fromkeys(["sum", "mean", "var", "std", "amax", "amin", "any"], 0)
    for name, value in (gives | {"all": 1, "argmax": -1, "logsumexp": -np.inf}).items():
        found = getattr(x, name)(1).tolist()
        assert [it for it, n in zip(found, lengths, strict=True) if not n] == [
            value
        ] * lengths.count(0)
    for same in (x.softmax(1), x.log_softmax(1), x.cumsum(1), x.flip(1), x.roll(1, 1)):
        assert same.lengths.tolist() == lengths
    assert F.pad(x.to("cpu"), (1, 1)).lengths.tolist() == [n + 2 for n in lengths]
    assert F.max_pool1d(x[..., None], 2).lengths.tolist() == [n // 2 for n in lengths]


def test_nan_and_infinity_stay_in_their_sequence():
    rows = [[1.0, torch.nan, 9.0], [-torch.inf] * 2, [torch.inf, 0.0], [1e30, 1.0], [1.0, 2.0]]
    x = Ragged.from_list([torch.tensor(it) for it in rows])
    for name in ("cumsum", "logsumexp", "argmax", "argmin", "amax", "var"):
        expected = [getattr(it, name)(0) for it in x]
        torch.testing.assert_close(list(getattr(x, name)(1)), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_floats_keep_their_dtype(dtype):
    x = batch([3, 300]).to(dtype)
    for name in ("centre", "log_softmax", "logsumexp", "std", "ties", "group_norm", "avg_pool"):
        assert TORCH[name](x).dtype == dtype
    torch.testing.assert_close(x.cumsum(1).values, x.double().cumsum(1).values.to(dtype))


def test_a_circular_pad_wraps_what_a_cut_leaves():
    x = Ragged.from_lengths(torch.arange(7.0)[:, None], [3, 4])
    for sizes in [(0, 0, -1, 2), (0, 0, 1, -1), (0, 0, -1, -1)]:
        expected = [F.pad(it[None, None], sizes, "circular")[0, 0].tolist() for it in x]
        assert F.pad(x, sizes, "circular").tolist() == expected


def test_a_pad_of_nothing_is_a_copy():
    x = Ragged.from_lengths(torch.ones(3, 2), [2, 1])
    F.pad(x, (0, 0, 0, 0))[:, 0] = 0
    assert x.all()


def test_windows_at_the_limits_of_half_precision():
    x = Ragged.from_lengths(torch.full((6, 1), 4e4).half(), [3, 3])
    assert F.avg_pool1d(x, 3).tolist() == [[[4e4]], [[4e4]]]
    masked, options = x * -np.inf, {"padding": 1, "dilation": 2, "return_indices": True}
    expected = F.max_pool1d(masked[0].T, 2, 1, **options)[1].T.tolist()
    assert F.max_pool1d(masked, 2, 1, **options)[1].tolist() == [expected] * 2


def test_batch_norm_trains_on_the_rows_that_exist():
    x, ours, theirs = batch([3, 0, 5]), nn.BatchNorm1d(4).double(), nn.BatchNorm1d(4).double()
    assert torch.equal(ours(x).values, theirs(x.values))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_batch_is_an_axis_where_all_rows_are_meant():
    x = batch([3, 0, 5])
    assert torch.equal(x.mean((0, 1), keepdim=True), x.values.mean(0)[None, None])
    assert torch.cat([x, x[:1]]).tolist() == x.tolist() + x[:1].tolist()


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_group_by_cuts_at_each_change_and_each_sequence(kind):
    x = Ragged.from_lengths(kind(np.arange(6)), [4, 0, 2])
    groups = x.group_by(x.with_values(kind([7, 7, 1, 7, 7, 7])))
    assert groups.tolist() == [[[0, 1], [2], [3]], [], [[4, 5]]]
    assert x[1:2].group_by(x[1:2]).tolist() == [[]]


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_from_padded_keeps_what_a_mask_marks(kind):
    padded, mask = kind(np.arange(9).reshape(3, 3)), np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1]])
    for given in (mask, mask == 1, torch.tensor(mask).float(), mask.tolist()):
        assert Ragged.from_padded(padded, mask=given).tolist() == [[1, 2], [], [6, 8]]
    with pytest.raises(ValueError, match="only 0 and 1"):
        Ragged.from_padded(padded, mask=np.where(mask, 0, -np.inf))
    with pytest.raises(ValueError, match="mask has shape"):
        Ragged.from_padded(padded, mask=mask[:, :2])
    with pytest.raises(TypeError, match="either lengths or mask"):
        Ragged.from_padded(padded, [1, 1, 1], mask=mask)


def test_masks_and_groups_compile_with_their_gradient():
    def words(padded, mask):
        x = Ragged.from_padded(padded, mask=mask)
        return x.group_by(x.positions // 2).mean(2).cumsum(1).values

    padded, mask = torch.randn(3, 5, 2, requires_grad=True), torch.arange(15).reshape(3, 5) % 4 > 0
    torch.compiler.reset()
    results = [
        f(padded, mask) for f in (words, torch.compile(words, fullgraph=True, backend="aot_eager"))
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*[torch.autograd.grad(it.square().sum(), padded) for it in results])
