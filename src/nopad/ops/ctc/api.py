"""The CTC loss, greedy decoding and forced alignment."""

from nopad.ops.ctc.alignment import Alignment
from nopad.ops.ctc.checks import AS_NEEDED, as_scores, as_tokens, check_paired, refuse_probabilities
from nopad.ops.ctc.cpu.viterbi import align_where_possible
from nopad.ops.ctc.definitions import GREEDY_DECODE, LOSS
from nopad.ops.prepared import prepared
from nopad.tensors.arrays import (
    Array,
    ArrayT,
    common_kind,
    like,
    like_or_on_host,
    namespace,
    to_host,
)
from nopad.tensors.checks import in_dtype_of
from nopad.tensors.ragged import Ragged, check_ragged, shape_of, trusted
from nopad.torch_bridge.forms import may_train, uncompiled, unless_jit_traced, unless_traced


def ctc_loss(
    logits: Ragged[ArrayT],
    labels: Ragged,
    *,
    blank: int = 0,
    normalize: bool = True,
    zero_infinity: bool = False,
) -> ArrayT:
    """Minus the log of the total probability of the paths that spell each sequence's labels.

    A path picks a class per frame, and spells what is left once runs are merged and blanks
    dropped (Graves et al., 2006). Labels that no path spells have loss inf and gradient 0.

    Args:
        logits: `(T, C)` floats: T frames in N sequences, with a score for each of C classes.
        labels: N sequences of integers in `[0, C)`, none of them the blank.
        blank: The class that spells nothing.
        normalize: Whether to apply a log-softmax to each frame. If not, scores count as they are,
            and the gradient is the true derivative with respect to them.
        zero_infinity: Whether to give 0 in place of an infinite loss.

    Returns:
        `(N,)` losses, in the dtype of `logits`.

    Example:
        >>> import numpy as np
        >>> logits = Ragged.from_list([np.log([[0.6, 0.4], [0.6, 0.4]])])
        >>> np.exp(-ctc_loss(logits, Ragged.from_list([[1]]))).round(2)
        array([0.64])
    """
    return _loss(logits, labels, blank, normalize, zero_infinity)


@prepared(LOSS)
def _loss(
    logits: Ragged, labels: Ragged, blank: int, normalize: bool, zero_infinity: bool
) -> tuple[object, ...]:
    op = "ctc_loss"
    check_ragged(op, "logits", logits)
    scores, blank = as_scores(op, logits.values, blank)
    tokens = as_tokens(op, "labels", labels)
    check_paired(op, logits=logits, labels=labels)
    options = blank, bool(normalize), bool(zero_infinity)
    scores = like(scores, common_kind(scores, tokens))
    return scores, logits, like_or_on_host(tokens, scores), labels, *options, _slots(scores, tokens)


@uncompiled
def ctc_greedy_decode(logits: Ragged[ArrayT], *, blank: int = 0) -> Ragged[ArrayT]:
    """Take the best class of each frame, then merge runs and drop blanks.

    As in `numpy.argmax`, the lowest class wins a tie and NaN beats any number.

    Args:
        logits: `(T, C)` floats: T frames in N sequences, with a score for each of C classes.
        blank: The class that spells nothing.

    Returns:
        N sequences of int64 labels, under the outer levels of `logits`.

    Example:
        >>> import numpy as np
        >>> ctc_greedy_decode(Ragged.from_list([np.eye(3)[[1, 1, 0, 1, 2]]]))[0]
        array([1, 1, 2])
    """
    op = "ctc_greedy_decode"
    check_ragged(op, "logits", logits)
    scores, blank = as_scores(op, logits.values, blank)
    labels, offsets = GREEDY_DECODE(scores, logits, blank)
    return trusted(labels, [*logits.lod[:-1], like(offsets, logits.offsets)])


@uncompiled
def ctc_align(logits: Ragged, labels: Ragged, *, blank: int = 0) -> Alignment:
    """Find the most probable path that spells each sequence's labels, with no pruning.

    Of equally probable paths, it takes the one that is furthest along, reading from the end. A
    sequence that holds NaN gets some valid path, with NaN for its score.

    Args:
        logits: `(T, C)` floats: T frames in N sequences, with a score for each of C classes.
            Each frame goes through a log-softmax, which leaves log-probabilities as they are.
        labels: N sequences of integers in `[0, C)`, none of them the blank.
        blank: The class that spells nothing.

    Returns:
        `.path`, `.scores`, `.spans` and `.confidences`. None is differentiable.

    Raises:
        ValueError: If no path spells a sequence's labels.

    Example:
        >>> import numpy as np
        >>> logits = Ragged.from_list([5 * np.eye(3)[[0, 1, 1, 0, 2]]])
        >>> ctc_align(logits, Ragged.from_list([[1, 2]])).spans[0].tolist()
        [[1, 3], [4, 5]]
    """
    op = "ctc_align"
    check_ragged(op, "logits", logits)
    scores, blank = as_scores(op, logits.values, blank)
    tokens = as_tokens(op, "labels", labels)
    check_paired(op, logits=logits, labels=labels)
    shape = shape_of(op, "logits.offsets", logits)
    label_shape = shape_of(op, "labels.offsets", labels)
    refuse_probabilities(op, on_host := to_host(scores), shape.offsets)
    found, problems = align_where_possible(on_host, shape, to_host(tokens), label_shape, blank)
    for bad, reason in problems.items():
        raise ValueError(f"{op}: sequence {bad} has no alignment: {reason}. Leave it out.")
    model = common_kind(scores, tokens)
    path, totals, spans, confidences = (like(array, model) for array in found)
    return Alignment(
        logits.with_values(path),
        in_dtype_of(totals, logits.values),
        labels.with_values(spans),
        labels.with_values(in_dtype_of(confidences, logits.values)),
    )


def _slots_in_graph(scores: Array, tokens: Array) -> int:
    """Lengths cannot be read, so allow for the longest possible."""
    if not may_train(scores, later=True):
        return 0
    return namespace(scores).sym_min(scores.shape[1], tokens.shape[0] + 1)


@unless_jit_traced(lambda scores, _: int(scores.shape[1]))
@unless_traced(_slots_in_graph)
def _slots(scores: Array, _tokens: Array) -> int:
    """How many classes' occupancy the loss must keep for each frame."""
    return AS_NEEDED if may_train(scores) else 0
