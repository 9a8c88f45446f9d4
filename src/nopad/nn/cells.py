"""`LSTMCell` and `GRUCell`. One step has no padding to save, so the arithmetic is torch's."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nopad.nn.layer import Batch, Layer
from nopad.ops.rnn.options import parse_options
from nopad.ops.rnn.portable import STEPS
from nopad.tensors.alignment import aligned
from nopad.tensors.arrays import to_torch
from nopad.tensors.checks import check_shape
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import unless_transformed


class LSTMCell(Layer, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell`. Given a `Ragged`, it takes one step from each row, and returns two.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> h, c = LSTMCell(4, 8)(Ragged.from_lengths(torch.randn(3, 4), [2, 1]))
        >>> h
        Ragged(float32[3, 8], torch, cpu, lengths=[2, 1])
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def forward(
        self, input: Batch, hx: tuple[Batch | Tensor, Batch | Tensor] | None = None
    ) -> tuple[Batch, Batch]:
        if not isinstance(input, Ragged):
            return self._step(input, hx)
        state = None if hx is None else tuple(_rows("LSTMCell", part, input) for part in hx)
        h, c = self._step(to_torch(input.values), state)
        return input.with_values(h), input.with_values(c)

    if TYPE_CHECKING:
        __call__ = forward

    @unless_transformed(lambda cell, x, hx: _portable_step(cell, "lstm", x, hx or (None, None)))
    def _step(self, x: Tensor, state: Any) -> tuple[Tensor, Tensor]:
        return super().forward(x, state)


class GRUCell(Layer, torch.nn.GRUCell):
    """`torch.nn.GRUCell`. Given a `Ragged`, it takes one step from each row, and returns one."""

    __module__ = "nopad.nn"

    def forward(self, input: Batch, hx: Batch | Tensor | None = None) -> Batch:
        if not isinstance(input, Ragged):
            return self._step(input, hx)
        return input.with_values(self._step(to_torch(input.values), _rows("GRUCell", hx, input)))

    if TYPE_CHECKING:
        __call__ = forward

    @unless_transformed(lambda cell, x, h: _portable_step(cell, "gru", x, (h, None))[0])
    def _step(self, x: Tensor, h: Any) -> Tensor:
        return super().forward(x, h)


def _portable_step(cell: Any, mode: str, x: Tensor, state: Any) -> tuple[Tensor, ...]:
    """Torch's fused cells fail under `vmap`."""
    op = type(cell).__name__
    check_shape(op, "input", x, *["batch"] * (x.ndim != 1), cell.input_size)
    sizes = *x.shape[:-1], cell.hidden_size
    h, c = (x.new_zeros(sizes) if part is None else part for part in state)
    check_shape(op, "the state h", h, *sizes)
    check_shape(op, "the state c", c, *sizes)
    weights = {"weight_hh": cell.weight_hh, "bias_hh": cell.bias_hh}
    rows = map(torch.atleast_2d, (h, c, linear(x, cell.weight_ih, cell.bias_ih)))
    after = STEPS[mode](parse_options(op, mode, {}), weights, *rows)
    return tuple(part.reshape(sizes) for part in after)


def _rows(op: str, state: Any, input: Ragged) -> Any:
    if not isinstance(state, Ragged):
        return state
    return to_torch(aligned(f"{op}: the state and the input", input, state).values)
