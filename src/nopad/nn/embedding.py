"""`Embedding`: torch's module, on our look-up and its gradients."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import Parameter

from nopad.nn.exporting import within_norm
from nopad.nn.layer import Batch, Layer
from nopad.ops.prepared import prepared
from nopad.ops.rows.cpu.indices import ID_MODES
from nopad.ops.rows.definitions import POSITIONS, TAKE
from nopad.tensors.checks import as_integers, check_shape, on_one_device
from nopad.tensors.ragged import Ragged, with_result
from nopad.torch_bridge.forms import fixed, unless_exported


# DistributedDataParallel expects sparse gradients only from instances of torch's class.
class Embedding(Layer, torch.nn.Embedding):
    """A table of vectors, with the constructor, options and `state_dict` of `torch.nn.Embedding`.

    It also takes a `Ragged` of ids, and then returns one. With `sparse=True` the gradient is
    coalesced, and its cost follows the number of ids, not the size of the table.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> ids = Ragged.from_lengths(torch.tensor([4, 0, 4]), [2, 1])
        >>> Embedding(5, 8)(ids)
        Ragged(float32[3, 8], torch, cpu, lengths=[2, 1])
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def forward(self, input: Batch) -> Batch:
        # Only torch can keep a nested tensor's ragged axis, or be the root of an fx trace.
        table, frozen_row = self.weight, self.padding_idx
        is_theirs = not isinstance(input, Ragged) and (
            isinstance(input, Proxy) or getattr(input, "is_nested", False)
        )
        if is_theirs or (type(table) is not Parameter and self._is_expanded(input)):
            return super().forward(input)  # type: ignore[arg-type, return-value]
        if self.max_norm is not None:
            table = with_max_norm(table, input, self.max_norm, self.norm_type, "embedding")
        if frozen_row is not None and frozen_row < 0:  # set after construction
            frozen_row += self.num_embeddings
        rows = _look_up(table, input, self.sparse, frozen_row, self.scale_grad_by_freq)
        return with_result(input, rows) if isinstance(input, Ragged) else rows

    if TYPE_CHECKING:
        __call__ = forward

    def _meet_opacus(self) -> None:
        pass


@prepared(TAKE)
def _look_up(
    a: Tensor, indices: Any, sparse_grad: bool, frozen_row: int | None, average: bool
) -> tuple[object, ...]:
    return *_as_operands(a, indices, "embedding"), 0, "embedding", sparse_grad, frozen_row, average


def _as_operands(table: Tensor, input: Any, mode: str) -> tuple[Tensor, Tensor]:
    op, _ = ID_MODES[mode]
    ids = as_integers(op, "input", input.values if isinstance(input, Ragged) else input)
    check_shape(op, "weight", table, "num_embeddings", "embedding_dim")
    return table, on_one_device(op, weight=table, input=ids)["input"]


@unless_exported(
    lambda table, _, max_norm, norm_type, mode: within_norm(table, max_norm, norm_type)
)
def with_max_norm(
    table: Tensor, input: Any, max_norm: float, norm_type: float, mode: str
) -> Tensor:
    """Scale the rows that will be looked up, in place. A bad id changes none."""
    _, ids = _as_operands(table, input, mode)
    if ids.numel():
        rows = POSITIONS(ids, fixed(table.shape)[0], mode)
        torch.embedding_renorm_(table.detach(), rows, max_norm, norm_type)
    return table
