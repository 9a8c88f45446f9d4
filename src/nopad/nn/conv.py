"""`Conv1d`: torch's module, which also slides along each sequence of a `Ragged`."""

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import conv1d, pad

from nopad.nn.layer import Batch, Layer
from nopad.ops.conv.api import as_geometry, sequence_conv
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import unless_exported


class Conv1d(Layer, torch.nn.Conv1d):
    """The constructor and `state_dict` of `torch.nn.Conv1d`, to which it leaves a dense tensor.

    A `Ragged` has a step's channels in each row, and each of its sequences is padded on its own.
    `padding` may also be "causal" or `(before, after)`.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> Conv1d(4, 8, 3, padding="causal")(Ragged.from_lengths(torch.ones(3, 4), [2, 1]))
        Ragged(float32[3, 8], torch, cpu, lengths=[2, 1])
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        known = 0 if padding == "causal" else padding
        options = dilation, groups, bias, padding_mode, device, dtype
        super().__init__(in_channels, out_channels, kernel_size, stride, known, *options)
        if padding == "causal":
            self.padding = padding

    def _beyond_torch(self) -> dict[str, Any]:
        is_known = self.padding in ("same", "valid") or len(self.padding) == 1
        return {} if is_known else {"padding": self.padding}

    # The legacy exporter leaves "same" to the runtime, and ONNX Runtime refuses it with a dilation.
    @unless_exported(lambda conv: conv.padding == "same" or bool(conv._beyond_torch()))
    def _pads_first(self) -> bool:
        return bool(self._beyond_torch())

    def _meet_opacus(self) -> None:
        pass

    def forward(self, input: Batch) -> Batch:
        if not isinstance(input, Ragged) and not self._pads_first():
            return super().forward(input)
        stride, dilation, mode = self.stride[0], self.dilation[0], self.padding_mode
        *_, before, after = as_geometry(self.kernel_size[0], stride, self.padding, dilation)
        if not isinstance(input, Ragged):
            padded = pad(input, (before, after), "constant" if mode == "zeros" else mode)
            return conv1d(padded, self.weight, self.bias, stride, 0, dilation, self.groups)
        self._is_expanded(input)  # which refuses a Ragged
        if mode != "zeros" and (before or after):
            raise ValueError(
                f"Conv1d: a Ragged is padded only with zeros, but padding_mode is {mode!r}. "
                "Use padding_mode='zeros'."
            )
        return sequence_conv(
            input,
            self.weight,
            self.bias,
            stride=stride,
            padding=(before, after),
            dilation=dilation,
            groups=self.groups,
        )

    if TYPE_CHECKING:
        __call__ = forward
