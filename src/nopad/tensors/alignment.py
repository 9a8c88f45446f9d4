"""The check that two batches are cut alike, which a traced or exported graph keeps."""

from typing import Any

from nopad.tensors.arrays import like
from nopad.tensors.ragged import Ragged, count_levels, with_rows
from nopad.torch_bridge.forms import provided, unless_in_dynamo, unless_traced

_DIFFERENT = "the operands have different offsets, but their sequences must be equally long"


@unless_in_dynamo(lambda *_: False)
def share_offsets(first: Ragged, second: Ragged) -> bool:
    """Whether one came from the other, which spares a comparison."""
    return first._shape is second._shape and first._lod is second._lod


def aligned(op: str, lead: Ragged, other: Ragged, levels: int | None = None) -> Ragged:
    """`other`, once it is known to have the offsets of `lead`, or their first `levels`.

    Go on with the result: a trace drops a check that nothing depends on.
    """
    if levels is None and share_offsets(lead, other):
        return other
    if (levels or count_levels(lead)) != count_levels(other):
        raise ValueError(
            f"{op}: {_DIFFERENT}: one has {count_levels(lead)} levels, one {count_levels(other)}."
        )
    for level in range(count_levels(other)):
        if lead.lod[level] is not other.lod[level]:
            other = _compared(lead.lod[level], other.lod[level], op, lead, other)
    return other


def _compared_in_graph(ours: Any, theirs: Any, op: str, _: Ragged, other: Ragged) -> Ragged:
    if ours.shape != theirs.shape:
        raise ValueError(f"{op}: {_DIFFERENT}.")
    holds = ours == like(theirs, ours)
    return with_rows(other, provided(holds, other.values, ValueError, f"{op}: {_DIFFERENT}."))


@unless_traced(_compared_in_graph)
def _compared(ours: Any, theirs: Any, op: str, lead: Ragged, other: Ragged) -> Ragged:
    if ours.tolist() != theirs.tolist():
        raise ValueError(f"{op}: {_DIFFERENT}: {lead!r} and {other!r}.")
    return other
