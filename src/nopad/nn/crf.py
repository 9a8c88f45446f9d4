"""`CRF`: the parameters of a linear-chain CRF, with pytorch-crf's interface."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from nopad.nn.exporting import folded, spread
from nopad.nn.layer import Batch, Layer
from nopad.ops.crf.api import crf_decode, crf_loss, crf_marginals
from nopad.tensors.arrays import Array, to_torch
from nopad.tensors.checks import as_array, as_int, check_choice, check_shape
from nopad.tensors.ragged import Ragged, check_ragged
from nopad.torch_bridge.forms import refuse_jit_trace, unless_exported
from nopad.torch_bridge.transfers import check_unmapped, fetched_together, to_device

# Pruning keeps a buffer of its own as "transitions_mask", which is what older pickles call ours.
_MASK_NAMES = ("transition_constraints", "start_constraints", "end_constraints")
_OLD_MASK_NAMES = ("transitions_mask", "start_mask", "end_mask")


class CRF(Layer):
    """A conditional random field that replaces `torchcrf.CRF`, and also takes `Ragged`.

    A mask may have gaps, or be off from the first step: each sequence is the steps that it keeps.

    Args:
        num_tags: The number of tags, K.
        batch_first: Whether padded input is `(batch, steps, ...)`, not `(steps, batch, ...)`.
        constraints: Masks from `crf_constraints`, which are added to the parameters in the loss
            and in decoding. They are not part of the `state_dict`.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> emissions = Ragged.from_lengths(9 * torch.eye(3), [2, 1])
        >>> CRF(3).decode(emissions).to_list()
        [tensor([0, 1]), tensor([2])]
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def __init__(
        self,
        num_tags: int,
        batch_first: bool = False,
        *,
        constraints: Sequence[Array] | None = None,
    ) -> None:
        super().__init__()
        self.num_tags = size = as_int("CRF", "num_tags", num_tags, least=1)
        self.batch_first = batch_first
        self.start_transitions = torch.nn.Parameter(torch.empty(size))
        self.end_transitions = torch.nn.Parameter(torch.empty(size))
        self.transitions = torch.nn.Parameter(torch.empty(size, size))
        self.reset_parameters()
        if constraints is not None and len(constraints) != len(_MASK_NAMES):
            raise ValueError(
                f"CRF: constraints must be the 3 masks of transitions, start and end, but has "
                f"{len(constraints)} items. Pass the result of crf_constraints."
            )
        for index, like in enumerate(self._own_scores()):
            mask = None if constraints is None else _as_mask(index, constraints[index], like)
            self.register_buffer(_MASK_NAMES[index], mask, persistent=False)

    def reset_parameters(self) -> None:
        for parameter in (self.start_transitions, self.end_transitions, self.transitions):
            torch.nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}"

    def forward(
        self,
        emissions: Tensor | Ragged,
        tags: Tensor | Ragged,
        mask: Tensor | None = None,
        reduction: str = "sum",
    ) -> Tensor:
        """The log-likelihood of `tags`. Negate it for a loss.

        Args:
            emissions: `(steps, batch, K)` scores, or a `Ragged` of `(rows, K)`.
            tags: `(steps, batch)` integers, or a `Ragged`. Masked steps may hold any value.
            mask: `(steps, batch)`, true at the steps that count. Only for padded input.
            reduction: "none", "sum", "mean" over sequences, or "token_mean" over steps.
        """
        check_choice("CRF", "reduction", reduction, ("none", "sum", "mean", "token_mean"))
        if mask is not None:
            tags, mask = fetched_together(tags, mask)
        rows, kept = self._unpad(emissions, mask)
        if isinstance(emissions, Ragged):
            check_ragged("CRF", "tags", tags)
        else:
            padded_tags = to_torch(as_array("CRF", "tags", tags))
            check_shape("CRF", "tags", padded_tags, *emissions.shape[:2])
            tags = rows.with_values(self._kept_rows(padded_tags, kept))
        # As in pytorch-crf, half emissions beside float32 parameters give a float32 total.
        values = to_torch(rows.values)
        if values.is_floating_point():
            dtype = torch.promote_types(values.dtype, self.transitions.dtype)
            rows = rows if dtype == values.dtype else rows.with_values(values.to(dtype))
        likelihoods = -crf_loss(rows, tags, *self._scores())  # type: ignore[arg-type]
        if reduction == "none":
            return likelihoods
        if reduction == "token_mean":
            return likelihoods.sum() / rows.values.shape[0]
        return likelihoods.mean() if reduction == "mean" else likelihoods.sum()

    if TYPE_CHECKING:
        __call__ = forward

    @overload
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]: ...
    @overload
    def decode(self, emissions: Ragged, mask: None = None) -> Ragged[Tensor]: ...
    def decode(self, emissions: Tensor | Ragged, mask: Tensor | None = None) -> Any:
        """The best tags: a `Ragged` for a `Ragged`, else a list of the kept steps per sequence.

        ONNX has no lists, so an export gives `(batch, steps)` tags, with -1 at the masked steps.
        """
        rows, kept = self._unpad(emissions, mask)
        best = crf_decode(rows, *self._scores())
        return best if isinstance(emissions, Ragged) else self._as_lists(best, emissions, kept)

    @unless_exported(lambda crf, best, *place: crf._batch_major(crf._pad(best.values, *place, -1)))
    def _as_lists(self, best: Ragged, _emissions: Tensor, _kept: Tensor | None) -> list[list[int]]:
        refuse_jit_trace("CRF.decode", "lists", "Pass a Ragged.")
        tags = best.values.tolist()
        return [tags[first:last] for first, last in pairwise(best.offsets.tolist())]

    def marginals(self, emissions: Batch, mask: Tensor | None = None) -> Batch:
        """The probability of each tag at each step, laid out as `emissions`; 0 at masked steps."""
        rows, kept = self._unpad(emissions, mask)
        found: Any = crf_marginals(rows, *self._scores())
        if isinstance(emissions, Ragged):
            return found
        return self._pad(found.values, emissions, kept, 0)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        for old, new in zip(_OLD_MASK_NAMES, _MASK_NAMES, strict=True):
            if not hasattr(self, new):
                self.register_buffer(new, getattr(self, old), persistent=False)
                delattr(self, old)

    def _how_to_quantize(self) -> None:
        return None

    def _own_scores(self) -> list[Tensor]:
        return [self.transitions, self.start_transitions, self.end_transitions]

    def _scores(self) -> list[Tensor]:
        if self.transition_constraints is None:
            return self._own_scores()
        pairs = zip(self._own_scores(), _MASK_NAMES, strict=True)
        return [scores + getattr(self, name).to(scores.device) for scores, name in pairs]

    def _unpad(self, emissions: Tensor | Ragged, mask: Tensor | None) -> tuple[Ragged, Any]:
        """Return the rows that count, and their places in a padded batch if that is not all."""
        if isinstance(emissions, Ragged):
            if mask is not None:
                raise ValueError("CRF: mask is for padded input, but emissions is a Ragged.")
            check_shape("CRF", "emissions.values", emissions.values, "rows", self.num_tags)
            return emissions, None
        if not isinstance(emissions, Tensor):
            raise TypeError(
                f"CRF: emissions must be a tensor or a Ragged, not {type(emissions).__name__}."
            )
        axes = ("batch", "steps") if self.batch_first else ("steps", "batch")
        check_shape("CRF", "emissions", emissions, *axes, self.num_tags)
        if mask is None:
            batch, steps = self._batch_major(emissions).shape[:2]
            kept, lengths = None, torch.full((batch,), steps, device="cpu")
        else:
            mask = to_torch(as_array("CRF", "mask", mask))
            check_shape("CRF", "mask", mask, *emissions.shape[:2])
            check_unmapped(mask)
            mask = self._batch_major(mask).bool()
            (sequence, step), lengths = mask.nonzero(as_tuple=True), mask.sum(1)
            batch, steps = mask.shape
            kept = sequence * steps + step if self.batch_first else step * batch + sequence
        return Ragged.from_lengths(self._kept_rows(emissions, kept), lengths), kept

    def _pad(self, rows: Tensor, emissions: Tensor, kept: Tensor | None, filler: int) -> Tensor:
        """Undo `_kept_rows`."""
        if kept is None:
            return self._batch_major(folded(rows, *self._batch_major(emissions).shape[:2]))
        first, second = emissions.shape[:2]
        return spread(rows, kept.to(rows.device), first, second, filler)

    def _kept_rows(self, padded: Tensor, kept: Tensor | None) -> Tensor:
        if kept is None:
            return self._batch_major(padded).flatten(0, 1)
        # Unlike indexing by two vectors, this has a fast backward pass.
        return padded.flatten(0, 1).index_select(0, to_device(kept, padded.device))

    def _batch_major(self, padded: Tensor) -> Tensor:
        return padded if self.batch_first else padded.transpose(0, 1)


def _as_mask(index: int, value: Array, like: Tensor) -> Tensor:
    name = f"constraints[{index}]"
    mask = to_torch(as_array("CRF", name, value))
    check_shape("CRF", name, mask, *like.shape)
    if not mask.is_floating_point():
        raise TypeError(
            f"CRF: {name} must hold scores, 0 to allow and -inf to forbid, but is {mask.dtype}."
        )
    if mask.is_meta:
        raise ValueError(f"CRF: {name} is on the meta device, so it has no values. Use the CPU.")
    # No `state_dict` holds the masks, so they wait on the CPU until the parameters have a place.
    return mask.detach().to("cpu" if like.is_meta else like.device, like.dtype, copy=True)
