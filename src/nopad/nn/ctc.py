"""`CTCLoss`: torch's module, on nopad's operator."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nopad.nn.layer import Layer
from nopad.ops.ctc.api import ctc_loss
from nopad.tensors.arrays import ArrayLike, like, to_host, to_torch
from nopad.tensors.checks import (
    as_array,
    as_int,
    as_integers,
    check_choice,
    check_shape,
    first_outside,
)
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import followed, on_contents
from nopad.torch_bridge.transfers import fetched_together

_OP = "CTCLoss"


class CTCLoss(Layer):
    """`torch.nn.CTCLoss`, which also takes `Ragged` log-probabilities and targets.

    The gradient is the true derivative with respect to `log_probs`. Torch's is not, but the two
    agree once they have passed back through a log-softmax.

    Args:
        blank: The class that spells nothing.
        reduction: "none", "sum", or "mean": the mean of each loss over its number of labels.
        zero_infinity: Whether to give 0 in place of an infinite loss.
    """

    __module__ = "nopad.nn"

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__()
        check_choice(_OP, "reduction", reduction, ("none", "mean", "sum"))
        self.blank = as_int(_OP, "blank", blank, least=0)
        self.reduction, self.zero_infinity = reduction, zero_infinity

    def forward(
        self,
        log_probs: Tensor | Ragged,
        targets: Tensor | Ragged,
        input_lengths: ArrayLike | None = None,
        target_lengths: ArrayLike | None = None,
    ) -> Tensor:
        """Each of the first two is a `Ragged`, or a tensor that comes with its lengths.

        Args:
            log_probs: `(steps, batch, classes)`, or `(steps, classes)` for one sequence.
            targets: `(batch, longest)` padded labels, or all the labels end to end.
            input_lengths: The number of frames in each sequence.
            target_lengths: The number of labels in each sequence.
        """
        unbatched = isinstance(log_probs, Tensor) and log_probs.ndim == 2
        if input_lengths is not None or target_lengths is not None:
            given = fetched_together(targets, input_lengths, target_lengths)
            targets, input_lengths, target_lengths = given
        frames, labels = _frames(log_probs, input_lengths), _labels(targets, target_lengths)
        options: dict[str, Any] = {"blank": self.blank, "zero_infinity": self.zero_infinity}
        losses = to_torch(ctc_loss(frames, labels, normalize=False, **options))
        if self.reduction == "mean":
            return (losses / like(to_torch(labels.lengths).clamp(min=1), losses)).mean()
        if self.reduction == "sum":
            return losses.sum()
        return losses[0] if unbatched else losses

    if TYPE_CHECKING:
        __call__ = forward

    def _how_to_quantize(self) -> None:
        return None

    def extra_repr(self) -> str:
        return (
            f"blank={self.blank}, reduction={self.reduction!r}, zero_infinity={self.zero_infinity}"
        )


def _frames(log_probs: Any, lengths: Any) -> Ragged:
    if isinstance(log_probs, Ragged):
        _refuse_lengths("log_probs", "input_lengths", lengths)
        return log_probs
    padded = to_torch(as_array(_OP, "log_probs", log_probs))
    padded = padded[:, None] if padded.ndim == 2 else padded
    check_shape(_OP, "log_probs", padded, "steps", "batch", "classes")
    steps, batch, _ = padded.shape
    lengths = _as_lengths("input_lengths", lengths, padded)
    sequence, step = _positions("input_lengths", lengths, batch, steps)
    # Unlike indexing by two vectors, this has a fast backward pass.
    rows = padded.flatten(0, 1).index_select(0, like(step * batch + sequence, padded))
    return Ragged.from_lengths(rows, lengths)


def _labels(targets: Any, lengths: Any) -> Ragged:
    if isinstance(targets, Ragged):
        _refuse_lengths("targets", "target_lengths", lengths)
        return targets
    labels = to_torch(as_array(_OP, "targets", targets))
    lengths = _as_lengths("target_lengths", lengths, labels)
    if labels.ndim != 1:
        check_shape(_OP, "targets", labels, "batch", "longest")
        labels = labels[_positions("target_lengths", lengths, *labels.shape)]
    else:
        _check_total(labels, lengths)
    if labels.is_floating_point():  # torch takes these
        _check_whole(labels)
        labels = labels.long()
    return Ragged.from_lengths(labels, lengths)


@on_contents
def _check_total(labels: Tensor, lengths: Tensor) -> None:
    if lengths.sum() != len(labels) or (lengths < 0).any():
        raise ValueError(
            f"{_OP}: targets holds {len(labels)} labels end to end, so target_lengths must be "
            f"non-negative and sum to that, but is {lengths}. Padded targets are (batch, longest)."
        )


@on_contents
def _check_whole(labels: Tensor) -> None:
    if (labels != labels.round()).any():
        raise ValueError(f"{_OP}: targets must hold whole numbers. Pass class indices.")


def _refuse_lengths(owner: str, name: str, lengths: Any) -> None:
    if lengths is not None:
        raise TypeError(f"{_OP}: {owner} is a Ragged, which has its own lengths. Omit {name}.")


def _as_lengths(name: str, lengths: Any, beside: Tensor) -> Tensor:
    if lengths is None:
        raise TypeError(f"{_OP}: {name} is missing. Pass it, or pass a Ragged.")
    return to_torch(as_integers(_OP, name, followed(lengths, beside))).cpu().reshape(-1)


def _positions(name: str, lengths: Tensor, batch: int, steps: int) -> tuple[Tensor, ...]:
    """The sequence and the step of every entry that is not padding."""
    check_shape(_OP, name, lengths, batch)
    _check_within(lengths, name, steps)
    return (torch.arange(steps, device="cpu") < lengths[:, None]).nonzero(as_tuple=True)


@on_contents
def _check_within(lengths: Tensor, name: str, steps: int) -> None:
    if (bad := first_outside(to_host(lengths), 0, steps + 1)) is not None:
        raise ValueError(
            f"{_OP}: {name} is {int(lengths[bad])} for sequence {bad}, but must be in "
            f"[0, {steps}]. log_probs is (steps, batch, classes), and targets (batch, longest)."
        )
