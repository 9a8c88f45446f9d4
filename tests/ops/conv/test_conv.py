"""What the table's short samples do not reach: many blocks, odd steps and NaN."""

from functools import partial

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops.conv import portable
from nopad.tensors.ragged import shape_of
from tests.ops.conv import reference
from tests.ops.conv.entries import sample
from tests.table import as_numpy, as_torch, assert_close, assert_same_bits, gradients

LENGTHS = [300, 0, 1, 17, 129, 2, 64]
FILTERS = {
    "dense": ((70, 40, 3), 1),
    "one tap": ((64, 32, 1), 1),
    "grouped": ((51, 5, 4), 3),
    "depthwise": ((37, 1, 31), 37),
    "short depthwise": ((16, 1, 2), 16),
    "multiplier": ((15, 1, 3), 5),
}
STEPS = [
    {"stride": 1, "dilation": 1, "padding": (15, 15)},
    {"stride": 3, "dilation": 2, "padding": (0, 5)},
    {"stride": 1, "dilation": 140, "padding": None},
    {"stride": 50, "dilation": 1, "padding": (0, 0)},
]
every_filter = pytest.mark.parametrize(("shape", "groups"), FILTERS.values(), ids=FILTERS)


@every_filter
@pytest.mark.parametrize("steps", STEPS, ids=lambda steps: str([*steps.values()]))
def test_values_and_gradients(shape, groups, steps, rng):
    if steps["padding"] is None:  # as much as the filter spans, or there would be no window
        steps = steps | {"padding": (140 * (shape[2] - 1), 3)}
    args = as_torch(sample(rng, LENGTHS, shape, groups), "float64")
    expected = reference.sequence_conv(*args, groups=groups, **steps)
    wanted = gradients(expected, args)
    for dtype, tolerance in (("float64", 1e-11), ("float32", 5e-5)):
        given = as_torch(args, dtype)
        result = nopad.sequence_conv(*given, groups=groups, **steps)
        assert_close((result, gradients(result, given)), (expected, wanted), tolerance)
    x, *parameters = args
    layout = shape_of("test", "x", x), groups, steps["stride"], steps["dilation"], *steps["padding"]
    result = portable.convolve(x.values, *parameters, *layout)
    assert_close((result, gradients(result, args)), (expected.values, wanted), 1e-11)


@every_filter
def test_bits_depend_on_neither_threads_nor_companions(shape, groups, rng, use_threads):
    x, *parameters = args = as_torch(sample(rng, LENGTHS * 4, shape, groups), "float32")
    convolve, outcomes = partial(nopad.sequence_conv, padding="same", groups=groups), []
    for count in (1, 3):
        use_threads(count)
        result = convolve(*args)
        outcomes.append((result, gradients(result, args)))
    assert_same_bits(*outcomes)
    for i in range(len(LENGTHS)):
        assert_same_bits(convolve(x[i : i + 1], *parameters).values, result[i])


@every_filter
def test_nan_stays_in_its_sequence(shape, groups, rng):
    clean = sample(rng, [20, 3, 9], shape, groups)
    dirty = as_numpy(clean, "float64")
    dirty[0].values[20:23] = np.nan
    outcomes = []
    for args in (as_torch(dirty, "float32"), as_torch(clean, "float32")):
        y = nopad.sequence_conv(*args, padding="same", groups=groups).values
        assert y[20:23].isnan().all() == (not outcomes)
        (d_x,) = torch.autograd.grad(y.square().sum(), args[0].values)
        outcomes.append([(rows[:20], rows[23:]) for rows in (y, d_x)])
    assert_same_bits(*outcomes)


@pytest.mark.parametrize(
    ("padding", "sides"), [("same", (4, 5)), ("causal", (9, 0)), ("valid", (0, 0)), (2, (2, 2))]
)
def test_named_padding(padding, sides, rng):
    args = sample(rng, [12, 3], (2, 3, 4))[:2]
    convolve = partial(nopad.sequence_conv, *args, dilation=3)
    assert_same_bits(convolve(padding=padding), convolve(padding=sides))


def test_outer_levels_stay():
    x = Ragged(np.ones((6, 1)), [0, 2, 3], [0, 3, 4, 6])
    y = nopad.sequence_conv(x, np.ones((1, 1, 2)))
    assert [level.tolist() for level in y.lod] == [[0, 2, 3], [0, 2, 2, 3]]


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"dilation": 2**40}, ValueError, r"dilation must be below 2\*\*31"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": (1, 2, 3)}, ValueError, r"\(before, after\)"),
        ({"padding": "full"}, ValueError, "padding must be one of"),
        ({"padding": "same", "stride": 2}, ValueError, "needs stride 1"),
        ({"padding": 0.5}, TypeError, "padding must be an integer"),
        ({"padding": 2**31 - 1}, MemoryError, "GiB"),
    ],
)
def test_bad_options(options, error, pattern, rng):
    with pytest.raises(error, match=pattern):
        nopad.sequence_conv(*sample(rng, [2] * 100, (64, 3, 2)), **options)


def test_groups_must_divide_the_filters(rng):
    with pytest.raises(ValueError, match="groups=2 must divide the 3 filters"):
        nopad.sequence_conv(*sample(rng, [2], (3, 2, 1), 2), groups=2)
