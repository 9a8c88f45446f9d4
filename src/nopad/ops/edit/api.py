"""Edit distance between sequences of integers."""

from nopad.ops.ctc.checks import as_tokens, check_paired
from nopad.ops.edit.cpu import distance
from nopad.tensors.arrays import ArrayT, common_kind, like, to_host
from nopad.tensors.ragged import Ragged, shape_of
from nopad.torch_bridge.forms import uncompiled


@uncompiled
def edit_distance(hypotheses: Ragged[ArrayT], references: Ragged) -> ArrayT:
    """The fewest insertions, deletions and substitutions that turn each sequence into its partner.

    Args:
        hypotheses: N sequences of any integers.
        references: N more.

    Returns:
        `(N,)` int64 distances. Their sum over the number of reference tokens is the error rate.

    Example:
        >>> edit_distance(Ragged.from_list([[1, 2, 3], []]), Ragged.from_list([[1, 3], [7, 7]]))
        array([1, 2])
    """
    op = "edit_distance"
    ours, theirs = as_tokens(op, "hypotheses", hypotheses), as_tokens(op, "references", references)
    check_paired(op, hypotheses=hypotheses, references=references)
    shape = shape_of(op, "hypotheses.offsets", hypotheses)
    reference_shape = shape_of(op, "references.offsets", references)
    distances = distance.levenshtein(to_host(ours), shape, to_host(theirs), reference_shape)
    return like(distances, common_kind(ours, theirs))
