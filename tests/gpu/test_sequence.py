"""The sequence operators and `Ragged` on the GPU, against the CPU path."""

from functools import partial

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops.sequence.cpu.pool import MODES
from tests.ops.sequence.entries import ragged
from tests.table import arrays_of, as_torch, assert_close, assert_same_bits, gradients

KERNELS = {mode: partial(nopad.sequence_pool, mode=mode, pad_value=0.1) for mode in MODES}
KERNELS["softmax"] = nopad.sequence_softmax
every_kernel = pytest.mark.parametrize("function", KERNELS.values(), ids=KERNELS)


def assert_as_on_cpu(function, x, device):
    outcomes = []
    for place in "cpu", device:
        leaf = as_torch(x, "float64", place)
        result = function(leaf)
        outcomes.append((result, gradients(result, leaf)))
    assert all(array.device == device for array in arrays_of(outcomes[1]))
    assert_close(outcomes[1], outcomes[0], 1e-13)


@every_kernel
@pytest.mark.parametrize(("lengths", "width"), [([130, 0], 1), ([9], 130), ([2], 0)])
def test_sequences_that_span_tiles(function, lengths, width, device, rng):
    x = ragged(rng, lengths, width)
    assert_as_on_cpu(function, x.with_values(x.values.round()), device)  # many ties


@every_kernel
def test_nan_and_infinity(function, device):
    nan, inf = np.nan, np.inf
    columns = [[1, nan, nan, 1], [-inf, -inf, -inf, 2], [-inf, 1, 2, 3], [inf, 1, inf, 4]]
    assert_as_on_cpu(function, Ragged.from_lengths(np.array(columns).T, [3, 1]), device)


@pytest.mark.parametrize("name", ["mean", "softmax"])
def test_a_sequence_does_not_depend_on_its_companions(name, device):
    x = Ragged.from_lengths(torch.randn(30, 3, device=device), [7, 23])
    assert_same_bits(KERNELS[name](x[1:]), KERNELS[name](x)[1:])


def _through_steps(x):
    table = nopad.rank_table(x)
    steps = nopad.to_steps(x, table)
    state = table.restore(table.reorder(x))
    return steps, nopad.from_steps(steps, table), table.shrink(state, 1)


def _through_parts(x):
    mask = torch.arange(4, device=x.values.device) % 3 == 0
    return nopad.sequence_merge(*nopad.sequence_split(x, mask, level=1), mask, outer=x.lod[:1])


def _innermost(x):
    return x.with_lod(x.offsets.to(x.values.device))


REARRANGEMENTS = {
    "steps": _through_steps,
    "parts": _through_parts,
    "expand": lambda x: nopad.sequence_expand(x, x, level=0),
    "concat": lambda x: nopad.sequence_concat([x, x]),
    "index": lambda x: (x[1], x[::-1], x[torch.tensor([1, 1], device=x.values.device)]),
    "mask": lambda x: x[torch.tensor([False, True], device=x.values.device)],
    "list": lambda x: (Ragged.from_list(x.to_list()), Ragged.from_list(_innermost(x))),
    "padded": lambda x: Ragged.from_padded(x.to_padded([1, 2]), x.lengths.to(x.values.device)),
    "packed": lambda x: Ragged.from_packed(_innermost(x).to_packed()),
    "lengths": lambda x: Ragged.from_lengths(x.values, x.lengths.to(x.values.device)),
    "to": lambda x: x.to("cpu").to(x.values.device),
}


@pytest.mark.parametrize("function", REARRANGEMENTS.values(), ids=REARRANGEMENTS)
def test_nested_batches(function, device, rng):
    x = ragged(rng, [2, 1, 3, 1], 2)
    assert_as_on_cpu(function, x.with_lod([0, 1, 4], x.offsets), device)


def test_mixed_devices_are_refused(device):
    here = Ragged.from_lengths(torch.ones(2), [2])
    there = here.to(device)
    for call in [
        lambda: nopad.sequence_concat([here, there]),
        lambda: nopad.sequence_merge(there, here, [True, False]),
        lambda: nopad.from_steps([here.values[:1], there.values[:1]], nopad.rank_table(here)),
        lambda: nopad.broadcast_tensors(there.values, here.values),
    ]:
        with pytest.raises(ValueError, match=r"is on .*, but .* is on .*Move them to one device"):
            call()
