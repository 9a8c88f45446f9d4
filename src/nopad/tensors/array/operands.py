"""Checks that the operands of a call line up with the rows of a `Ragged`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.tensors.arrays import is_torch, like
from nopad.torch_bridge.modes import is_traced


def is_ragged(value: Any) -> bool:
    return hasattr(value, "lod")


def is_dense(value: Any) -> bool:
    return is_torch(value) or isinstance(value, np.ndarray)


def require(holds: Any, error: type[Exception], message: str) -> None:
    """Raise unless a boolean array is all true. A compiled graph raises `RuntimeError`."""
    if is_traced(holds):
        import nopad.torch_bridge.internals as internals

        internals.assert_in_graph(holds.all(), message)
    elif not holds.all():
        raise error(message)


def check_same_offsets(op: str, first: Any, second: Any) -> None:
    message = f"{op}: the operands have different offsets, but their sequences must be equally long"
    if len(first.lod) != len(second.lod):
        raise ValueError(f"{message}: one has {len(first.lod)} levels, one {len(second.lod)}.")
    for ours, theirs in zip(first.lod, second.lod, strict=True):
        if ours is theirs:
            continue
        if is_traced(ours) and ours.shape == theirs.shape:
            require(ours == like(theirs, ours), ValueError, message)
        elif is_traced(ours):
            raise ValueError(message)
        elif ours.tolist() != theirs.tolist():
            raise ValueError(f"{message}: {first!r} and {second!r}.")


def lead_of(op: str, operands: Sequence[Any]) -> Any:
    """The first `Ragged`, once the others are known to have its offsets."""
    raggeds = [operand for operand in operands if is_ragged(operand)]
    for other in raggeds[1:]:
        check_same_offsets(op, raggeds[0], other)
    return raggeds[0]


def check_same_rank(op: str, lead: Any, other: Any) -> None:
    if other.ndim != lead.ndim:
        raise ValueError(
            f"{op}: the operands have shapes {lead.shape} and {other.shape}, whose ragged axes "
            "do not line up. Add an axis with r[..., None]."
        )


def check_broadcast(op: str, lead: Any, other: Any) -> None:
    """Beside `values`, a longer array would line up with the rows by accident."""
    if is_ragged(other):
        check_same_rank(op, lead, other)
    elif is_dense(other):
        extra = other.ndim - (lead.values.ndim - 1)
        if other.ndim > lead.ndim or any(size != 1 for size in other.shape[: max(extra, 0)]):
            raise ValueError(
                f"{op}: an array of shape {tuple(other.shape)} is more than one row of a Ragged "
                f"of shape {lead.shape}. If it has an item per sequence, pass "
                "r.with_values(nopad.sequence_expand(array, r)); if one per row, "
                "r.with_values(array)."
            )


def unwrap(operands: Sequence[Any]) -> list[Any]:
    """Put its values for each `Ragged`. If any array is a tensor, all become tensors."""
    plain = [operand.values if is_ragged(operand) else operand for operand in operands]
    tensors = [operand for operand in plain if is_torch(operand)]
    if not tensors:
        return plain
    return [like(item, tensors[0]) if isinstance(item, np.ndarray) else item for item in plain]
