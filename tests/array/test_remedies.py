"""Each remedy is run as its error prints it, and gives what each sequence gives alone."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nopad
from nopad import Ragged

R = Ragged.from_lengths(torch.linspace(-1, 2, 24).reshape(6, 4).sin(), [1, 3, 2])
DOCUMENTS = R.with_lod([0, 1, 3], R.offsets)


def printed(call, pattern, **names):
    """Evaluate the code that the error of `call` has in the place of the pattern's group."""
    with pytest.raises((TypeError, ValueError, IndexError)) as refusal:
        call()
    code = re.search(pattern, str(refusal.value))[1]
    return eval(code, {"nopad": nopad, "Ragged": Ragged, "torch": torch, **names})


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.cumprod(1),
        lambda x: x.prod(1),
        lambda x: x.argmax(),
        lambda x: x.transpose(1, 2),
        lambda x: torch.median(x, 1).values,
        lambda x: torch.where(x > 0)[1],
        lambda x: F.normalize(x),
        lambda x: torch.einsum("btd,bsd->bts", x, x),
        lambda x: x.roll(1),
    ],
)
def test_one_sequence_at_a_time(f):
    found = printed(lambda: f(R), r"write (.*)\.$", f=f, r=R)
    torch.testing.assert_close(found, [f(R[at : at + 1].to_padded()) for at in range(3)])


def test_one_sequence_at_a_time_under_two_levels():
    def f(x):
        return x.cumprod(-2)

    assert len(printed(lambda: f(DOCUMENTS), r"write (.*)\.$", f=f, r=DOCUMENTS)) == 3


@pytest.mark.parametrize("r", [R, DOCUMENTS], ids=["one-level", "two-levels"])
@pytest.mark.parametrize(
    ("array", "reading", "rows"),
    [
        (R.values, "an item per row", R.values),
        (R.values[:, :1], "an item per row", R.values[:, :1]),
        (R[:, 0], "an item per sequence", R.values[[0, 1, 1, 1, 4, 4]]),
        (R.to_padded(9), "padding", R.values),
    ],
)
def test_a_dense_operand(r, array, reading, rows):
    pattern = rf"{reading}, pass (.*?\))\.( If|$)"
    for call in (torch.mul, lambda a, b: torch.cat([a, b], -1)):
        operand = printed(lambda: call(r, array), pattern, r=r, array=array)  # noqa: B023
        assert torch.equal(call(r, operand).values, call(R.values, rows))


def test_a_vector_for_each_sequence_beside_its_rows():
    array = R.mean(1, keepdim=True)
    operand = printed(lambda: torch.cat([R, array], 2), r"pass (.*)\.$", r=R, array=array)
    assert torch.equal(operand.values, (0 * R + array).values)


@pytest.mark.parametrize("layout", [lambda it: it.values, lambda it: it.to_padded(-100)])
def test_dense_labels(layout):
    labels = R.argmin(-1)
    array = layout(labels)
    for call in (F.cross_entropy, Ragged.group_by):
        found = printed(lambda: call(R, array), r".*pass (.*)\.$", r=R, array=array)  # noqa: B023
        assert found.tolist() == labels.tolist()


def test_operands_of_different_ranks():
    wide, thin = R.unflatten(2, (2, 2)), R[..., 0]
    operand = printed(lambda: wide * thin, r"lacks: (.*)\.$", r=thin)
    assert torch.equal((wide * operand).values, wide.values * thin.values[:, None, None])
    with pytest.raises(ValueError, match="keepdim=True"):
        DOCUMENTS - DOCUMENTS.mean(2)


def test_masks():
    mask, numbers = R.unflatten(2, (2, 2)) > 0.9, (R[..., 0] > 0).long()
    assert len(R[printed(lambda: R[mask], r"as in (.*)\.$", mask=mask)]) == 3
    assert (
        R[printed(lambda: R[numbers], r"pass (.*)\.$", mask=numbers)].numel() == 4 * numbers.sum()
    )


def test_functions_that_have_a_ragged_counterpart():
    table, ids = np.eye(4), R.argmax(-1).numpy()
    found = printed(lambda: table[ids], r"or (nopad.*\)) to", table=table, r=ids)
    assert found.argmax(-1).tolist() == ids.tolist()
    means = printed(lambda: F.adaptive_avg_pool1d(R, 1), r"Use (.*)\.$", r=R)
    torch.testing.assert_close(list(means), [it.mean(0) for it in R])
    norm = printed(lambda: F.instance_norm(R), r"Use (.*)\.$", channels=4)
    torch.testing.assert_close(norm(R)[1], F.instance_norm(R[1].T[None])[0].T)


def test_conversions():
    r = R[:, 1:]
    assert printed(r.to_packed, r"with (.*)\.$", r=r).to_packed().batch_sizes.tolist() == [2, 1]
    assert printed(DOCUMENTS.to_packed, r"with (.*)\.$", r=DOCUMENTS).to_packed().data.shape == (
        6,
        4,
    )
    with pytest.raises(ValueError, match="Skip this batch"):
        R[:, 9:].to_packed()
