"""MXNet's CTC loss, on padded frames and padded labels."""

from typing import Any

import numpy as np

from nopad.compat.arguments import check_flags, check_in_use, truncated, unpadded
from nopad.ops.ctc import api as ctc
from nopad.tensors.arrays import Array, to_host
from nopad.tensors.checks import as_array, check_choice, check_shape


def CTCLoss(
    data: Array,
    label: Array,
    data_lengths: Any = None,
    label_lengths: Any = None,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
    *,
    name: str | None = None,
) -> Array:
    """The `(N,)` losses of `(T, N, C)` logits for `(N, S)` labels; inf where a label cannot fit.

    With `blank_label="first"`, the blank is 0 and labels are padded with 0. With "last", it is
    C - 1 and they are padded with -1. Without lengths, a label ends at its first padding.
    """
    op = "CTCLoss"
    check_choice(op, "blank_label", blank_label, ("first", "last"))
    check_flags(op, use_data_lengths=use_data_lengths, use_label_lengths=use_label_lengths)
    if use_label_lengths and label_lengths is None and not use_data_lengths:
        data_lengths, label_lengths = None, data_lengths  # MXNet counts only the inputs in use
    check_in_use(op, "data_lengths", data_lengths, use_data_lengths)
    check_in_use(op, "label_lengths", label_lengths, use_label_lengths)
    data, label = as_array(op, "data", data), truncated(op, "label", label)
    check_shape(op, "data", data, "steps", "batch", "classes")
    check_shape(op, "label", label, data.shape[1], "steps")
    blank, padding = (0, 0) if blank_label == "first" else (data.shape[2] - 1, -1)
    if label_lengths is None:
        label_lengths = np.logical_and.accumulate(to_host(label) != padding, axis=1).sum(axis=1)
    logits = unpadded(op, "data_lengths", data.swapaxes(0, 1), data_lengths)
    return ctc.ctc_loss(logits, unpadded(op, "label_lengths", label, label_lengths), blank=blank)


ctc_loss = CTCLoss
