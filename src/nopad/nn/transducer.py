"""`RNNTLoss`: torchaudio's module, on nopad's operator."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nopad.nn.layer import Layer
from nopad.ops.transducer.api import rnnt_loss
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

_OP = "RNNTLoss"


class RNNTLoss(Layer):
    """`torchaudio.transforms.RNNTLoss`, which also takes the `Ragged` arguments of `rnnt_loss`.

    Args:
        blank: The class that moves to the next frame. A negative one counts from the end, so by
            default it is the last, as in torchaudio and unlike `rnnt_loss`.
        reduction: "none", "sum", or "mean" over the utterances.
    """

    __module__ = "nopad.nn"

    def __init__(self, blank: int = -1, *, reduction: str = "mean") -> None:
        super().__init__()
        check_choice(_OP, "reduction", reduction, ("none", "mean", "sum"))
        self.blank, self.reduction = as_int(_OP, "blank", blank), reduction

    def forward(
        self,
        logits: Tensor | Ragged,
        targets: Tensor | Ragged,
        logit_lengths: ArrayLike | None = None,
        target_lengths: ArrayLike | None = None,
    ) -> Tensor:
        """Pass two `Ragged`, or two padded tensors and their lengths.

        Args:
            logits: `(batch, frames, prefixes, classes)`.
            targets: `(batch, longest)` labels.
            logit_lengths: The number of frames in each utterance.
            target_lengths: The number of labels in each utterance.
        """
        is_ragged = isinstance(logits, Ragged)
        lacks_lengths = [logit_lengths is None, target_lengths is None]
        if [isinstance(targets, Ragged), *lacks_lengths] != [is_ragged] * 3:
            raise TypeError(
                f"{_OP}: pass logits and targets as two Ragged with no lengths, or as two padded "
                "tensors with both logit_lengths and target_lengths."
            )
        if not isinstance(logits, Ragged) or not isinstance(targets, Ragged):
            integers = fetched_together(targets, logit_lengths, target_lengths)
            logits, targets = _unpadded(to_torch(as_array(_OP, "logits", logits)), *integers)
        classes = logits.values.shape[-1]
        blank = self.blank + classes if -classes <= self.blank < 0 else self.blank
        losses = to_torch(rnnt_loss(logits, targets, blank=blank))
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.mean()

    if TYPE_CHECKING:
        __call__ = forward

    def _how_to_quantize(self) -> None:
        return None

    def extra_repr(self) -> str:
        return f"blank={self.blank}, reduction={self.reduction!r}"


def _unpadded(logits: Tensor, targets: Any, frames: Any, sizes: Any) -> tuple[Ragged, Ragged]:
    check_shape(_OP, "logits", logits, "batch", "frames", "prefixes", "classes")
    batch, steps, prefixes, _ = logits.shape
    labels = to_torch(as_integers(_OP, "targets", targets))
    check_shape(_OP, "targets", labels, batch, "longest")
    frames = _as_lengths("logit_lengths", frames, logits, steps)
    sizes = _as_lengths("target_lengths", sizes, logits, prefixes - 1)
    _check_within(sizes, "target_lengths", labels.shape[1])

    has_cell = _below(frames, steps)[:, :, None] & _below(sizes + 1, prefixes)[:, None]
    rows = logits.flatten(0, 2).index_select(0, like(has_cell.flatten().nonzero()[:, 0], logits))
    levels = (pad(each.cumsum(0), (1, 0)) for each in (frames, sizes.repeat_interleave(frames) + 1))
    labels = labels[_below(sizes, labels.shape[1]).nonzero(as_tuple=True)]
    return Ragged(rows, *levels), Ragged.from_lengths(labels, sizes)


def _below(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device="cpu") < lengths[:, None]


def _as_lengths(name: str, lengths: Any, logits: Tensor, most: int) -> Tensor:
    lengths = to_torch(as_integers(_OP, name, followed(lengths, logits))).cpu()
    check_shape(_OP, name, lengths, logits.shape[0])
    _check_within(lengths, name, most)
    return lengths


@on_contents
def _check_within(lengths: Tensor, name: str, most: int) -> None:
    if (bad := first_outside(to_host(lengths), 0, most + 1)) is not None:
        raise ValueError(
            f"{_OP}: {name} is {int(lengths[bad])} for utterance {bad}, but must be in "
            f"[0, {most}]. logits is (batch, frames, longest + 1, classes), and targets "
            "(batch, longest)."
        )
