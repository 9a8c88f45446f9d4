"""The transducer loss (Graves, 2012).

An utterance has a cell for each frame t and each prefix u of its labels, with a softmax over the
classes. From `(t, u)`, the blank moves to the next frame, and label u to the next prefix. A path
starts at `(0, 0)`, and ends with the blank of the last cell.
"""

from nopad.ops.ctc.checks import as_scores, as_tokens, check_paired
from nopad.ops.prepared import prepared
from nopad.ops.transducer.definitions import JOINED_LOSS, LOSS
from nopad.tensors.arrays import ArrayLike, ArrayT, common_kind, like, like_or_on_host
from nopad.tensors.checks import as_floats, as_int, check_choice, check_shape
from nopad.tensors.ragged import Ragged, check_ragged, count_levels, count_sequences
from nopad.torch_bridge.forms import may_train


def transducer_loss(
    encoded: Ragged[ArrayT],
    predicted: Ragged,
    targets: Ragged,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    blank: int = 0,
    activation: str = "tanh",
) -> ArrayT:
    """`rnnt_loss` of `linear(activation(encoded[t] + predicted[u]))`, with no logits ever held.

    It keeps four numbers for each pair of a frame and a prefix, and nothing is pruned.

    Args:
        encoded: `(T, H)` floats: T frames in N utterances.
        predicted: `(U + N, H)`: for each utterance, a row for each prefix of its targets, the
            empty one first.
        targets: U integers in `[0, C)` in N sequences, none of them the blank.
        weight, bias: `(C, H)` and `(C,)`, as in `torch.nn.Linear`.
        blank: The class that moves to the next frame.
        activation: "tanh" or "relu".

    Returns:
        `(N,)` losses in the dtype of `encoded`, differentiable in all four floats. Targets that no
        path spells have loss inf and gradient 0.

    Example:
        >>> import numpy as np
        >>> encoded = predicted = Ragged.from_list([np.zeros((2, 3))])
        >>> targets, weight, bias = Ragged.from_list([[1]]), np.ones((2, 3)), np.log([0.6, 0.4])
        >>> np.exp(-transducer_loss(encoded, predicted, targets, weight, bias)).round(3)
        array([0.288])
    """
    return _joined_loss(encoded, predicted, targets, weight, bias, blank, activation)


@prepared(JOINED_LOSS)
def _joined_loss(
    encoded: Ragged,
    predicted: Ragged,
    targets: Ragged,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    blank: int,
    activation: str,
) -> tuple[object, ...]:
    op = "transducer_loss"
    check_ragged(op, "encoded", encoded)
    check_ragged(op, "predicted", predicted)
    if weight is None:
        raise TypeError(f"{op}: weight is None, but must be (classes, width).")
    floats = as_floats(
        op, encoded=encoded.values, predicted=predicted.values, weight=weight, bias=bias
    )
    tokens = as_tokens(op, "targets", targets)
    check_paired(op, encoded=encoded, predicted=predicted)
    check_paired(op, encoded=encoded, targets=targets)
    check_choice(op, "activation", activation, ("tanh", "relu"))
    check_shape(op, "encoded", floats[0], "frames", "width")
    if (width := floats[0].shape[1]) == 0:
        raise ValueError(f"{op}: encoded has no columns, but the joiner needs at least one.")
    check_shape(op, "predicted", floats[1], "prefixes", width)
    check_shape(op, "weight", floats[2], "classes", width)
    blank, classes = as_int(op, "blank", blank), floats[2].shape[0]
    if bias is not None:
        check_shape(op, "bias", floats[3], classes)
    if not 0 <= blank < classes:
        raise IndexError(
            f"{op}: blank is {blank}, but weight has {classes} classes, so it must be in "
            f"[0, {classes}). For the last class, pass {classes - 1}."
        )
    model = common_kind(floats[0], tokens)
    floats = [None if it is None else like(it, model) if model is tokens else it for it in floats]
    batch = encoded, predicted, like_or_on_host(tokens, floats[0]), targets
    return *floats, *batch, blank, activation, may_train(*floats, later=True)


def rnnt_loss(logits: Ragged[ArrayT], targets: Ragged, *, blank: int = 0) -> ArrayT:
    """Minus the log of the total probability of the paths that spell each utterance's targets.

    Args:
        logits: `(cells, C)` floats in two levels: N utterances, their frames, and for each frame a
            row for each prefix of the targets, the empty one first. Each row goes through a
            log-softmax, which leaves log-probabilities as they are.
        targets: N sequences of integers in `[0, C)`, none of them the blank.
        blank: The class that moves to the next frame.

    Returns:
        `(N,)` losses, in the dtype of `logits`. Targets that no path spells have loss inf and
        gradient 0.

    Example:
        >>> import numpy as np
        >>> logits = Ragged(np.log([[0.6, 0.4]] * 4), [0, 2], [0, 2, 4])  # 2 frames, 2 prefixes
        >>> np.exp(-rnnt_loss(logits, Ragged.from_list([[1]]))).round(3)
        array([0.288])
    """
    return _loss(logits, targets, blank)


@prepared(LOSS)
def _loss(logits: Ragged, targets: Ragged, blank: int) -> tuple[object, ...]:
    op = "rnnt_loss"
    check_ragged(op, "logits", logits)
    scores, blank = as_scores(op, logits.values, blank)
    tokens = as_tokens(op, "targets", targets)
    if count_levels(logits) < 2:
        raise ValueError(
            f"{op}: logits has one level, but needs two: utterances, and their frames. Build it "
            "with Ragged(values, frame_offsets, row_offsets), or give nn.RNNTLoss a padded tensor."
        )
    if (count := count_sequences(logits, -2)) != (other := count_sequences(targets)):
        raise ValueError(
            f"{op}: logits has {count} utterances, but targets has {other} sequences. "
            "Pass one of each for every example."
        )
    scores = like(scores, common_kind(scores, tokens))
    cells = logits, count_sequences(logits), logits.lod[-2]
    labels = like_or_on_host(tokens, scores), targets
    return scores, *cells, *labels, blank, may_train(scores, later=True)
