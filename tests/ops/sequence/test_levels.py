"""Seeded properties of the operators that move rows, with empty sequences at every level."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import nopad
from nopad import Ragged
from tests.ops.sequence import reference
from tests.table import assert_same_bits


@st.composite
def batches(draw):
    count, lod = draw(st.integers(0, 5)), []
    for _ in range(draw(st.integers(1, 3))):
        lengths = draw(st.lists(st.integers(0, 3), min_size=count, max_size=count))
        lod.append(np.cumsum([0, *lengths]))
        count = sum(lengths)
    values = np.arange(2 * count, dtype=draw(st.sampled_from(["int32", "float32"]))).reshape(-1, 2)
    return Ragged(torch.from_numpy(values) if draw(st.booleans()) else values, *lod)


def level_of(x, data):
    return data.draw(st.integers(0, len(x.lod) - 1))


def per_sequence(x, level, data, elements):
    count = len(x.lod[level]) - 1
    return data.draw(st.lists(elements, min_size=count, max_size=count))


@given(batches(), st.data())
def test_split_then_merge(x, data):
    level = level_of(x, data)
    mask = per_sequence(x, level, data, st.booleans())
    sides = nopad.sequence_split(x, mask, level=level)
    assert_same_bits(sides, reference.split(x.to("cpu"), np.array(mask), level))
    assert_same_bits(nopad.sequence_merge(*sides, mask, outer=x.lod[:level]), x)


@given(batches(), st.data())
def test_to_steps_and_back(x, data):
    level = level_of(x, data)
    table = nopad.rank_table(x, level=level - len(x.lod))
    steps = nopad.to_steps(x, table)
    assert_same_bits(steps, reference.steps(x.to("cpu"), level))
    assert_same_bits(nopad.from_steps(steps, table), x)


@given(batches())
def test_pad_then_unpad(x):
    assert_same_bits(Ragged.from_padded(x.to_padded(7), x.lengths).with_lod(*x.lod), x)


@given(batches())
def test_reorder_then_restore(x):
    table = nopad.rank_table(x)
    ranked = table.reorder(x)
    assert [len(item) for item in ranked] == sorted(map(len, x), reverse=True)
    assert_same_bits(table.restore(ranked), x)
    for step in range(5):
        live = sum(len(item) > step for item in x)
        assert_same_bits(table.shrink(ranked, step), ranked[:live])


@given(batches(), st.data())
def test_reverse_concat_and_expand(x, data):
    counts = per_sequence(x, 0, data, st.integers(0, 3))
    y, tensors = Ragged.from_lengths(np.zeros(sum(counts)), counts), x.to("cpu")
    backwards = reference.reverse(tensors)
    assert_same_bits(nopad.sequence_reverse(x), backwards)
    assert_same_bits(nopad.sequence_concat([x, backwards]), reference.concat([tensors, backwards]))
    assert_same_bits(nopad.sequence_expand(x, y), reference.expand(tensors, y.to("cpu")))


def test_a_custom_cell_matches_torch(rng):
    cell, lengths = torch.nn.GRUCell(3, 4).double(), [2, 0, 5, 2]
    x = Ragged.from_lengths(torch.randn(9, 3).double().requires_grad_(), lengths)
    first = torch.randn(4, 4).double().requires_grad_()
    table = nopad.rank_table(x)
    h, outputs = table.reorder(first), []
    for t, step in enumerate(nopad.to_steps(x, table)):
        outputs.append(h := cell(step, table.shrink(h, t)))
    expected = []
    for sequence, h in zip(x, first, strict=True):
        expected += [h := cell(row, h) for row in sequence]
    results = nopad.from_steps(outputs, table).values, torch.stack(expected)
    torch.testing.assert_close(*results)
    grads = [torch.autograd.grad(y.square().sum(), [x.values, first]) for y in results]
    torch.testing.assert_close(*grads)


def test_steps_share_one_backward_node():
    x = Ragged(torch.zeros(6, requires_grad=True), [0, 3, 4], [0, 1, 3, 4, 6])
    for level in (0, 1):
        steps = nopad.to_steps(x, nopad.rank_table(x, level=level))
        assert len({(step if level else step.values).grad_fn for step in steps}) == 1


def test_bad_levels_tables_and_steps():
    x = Ragged.from_list([[1, 2], [3]])
    table, other = nopad.rank_table(x), nopad.rank_table(x[::-1])
    for call, error, pattern in [
        (lambda: nopad.rank_table(x, level=1), IndexError, r"level is 1.*\[-1, 1\)"),
        (lambda: nopad.to_steps(x, other), ValueError, "table ranks other sequences"),
        (lambda: nopad.to_steps(x, [0, 1]), TypeError, "table must come from rank_table"),
        (lambda: nopad.from_steps([[1, 2]], table), ValueError, "got 1 steps"),
        (lambda: nopad.from_steps([[1, 2]] * 2, table), ValueError, "step 1 has 2 items"),
        (lambda: table.shrink([1], 0), ValueError, "state has 1 items, but 2 of 2"),
        (lambda: table.shrink([1, 2], -1), ValueError, "step must be at least 0"),
        (lambda: table.reorder([1, 2, 3]), ValueError, "x has 3 items"),
        (lambda: nopad.sequence_merge(x, x[:0], [True] * 2, outer=[[0, 3]]), ValueError, "outer"),
    ]:
        with pytest.raises(error, match=pattern):
            call()
