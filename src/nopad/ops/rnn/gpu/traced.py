"""A layer that cuDNN covers, as an operator that `torch.compile` can keep in its graph.

The size of what cuDNN keeps for backward depends on the lengths, which a graph does not know. So
forward keeps nothing, and backward runs the layer again.
"""

from typing import Any

import torch
from torch import Tensor

from nopad.ops.operator import recognised
from nopad.ops.rnn import definitions
from nopad.ops.rnn.gpu import cudnn
from nopad.ops.rnn.portable import with_zeros
from nopad.ops.rnn.shapes import Network, from_plain, to_plain
from nopad.tensors.arrays import to_torch
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.eager import refuse_second_derivative
from nopad.torch_bridge.forms import may_train

_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would keep the lengths of the recorded batch


def run_layer(
    x: Any, batch: Ragged, state: list[Any], weights: list[Any], with_cells: bool, layer: Network
) -> tuple[Any, ...]:
    """Return y, no cell states, and the final h and c."""
    offsets = to_torch(batch.offsets)
    h, c = with_zeros(layer, offsets.shape[0] - 1, x, *state)
    y, h, c = _forward(x, offsets, h, c, weights, *to_plain(layer))
    return y, y[:, :0], h, c


def _run_eagerly(
    x: Tensor, offsets: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], layer: Network
) -> tuple[Tensor, Tensor, Tensor]:
    shape = recognised("rnn", "x.offsets", offsets, len(x))
    if cudnn.takes(shape):
        return cudnn.run(layer, x, shape, h, c, weights, 0.0)
    taped = may_train(x, h, c, *weights)
    y, _, h, c, _ = definitions.LAYER(x, shape, h, c, weights, False, taped, layer)
    return y, h, c


# `custom_op` is slow to start only because it imports Dynamo, which a caller here has done.
@torch.library.custom_op("nopad::rnn_cudnn", mutates_args=(), tags=_TAGS)
def _forward(
    x: Tensor,
    offsets: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    layer: list[int],
    clips: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    y, h, c = _run_eagerly(x, offsets, h, c, weights, from_plain(layer, clips))
    return y, h, c if c.numel() else c.new_empty(c.shape)  # no result may be an argument


@_forward.register_fake
def _fake_forward(
    x: Tensor, offsets: Tensor, h: Tensor, c: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    y = x.new_empty(x.shape[0], h.shape[0] * h.shape[2])
    return y, h.new_empty(h.shape), c.new_empty(c.shape)


@torch.library.custom_op("nopad::rnn_cudnn_backward", mutates_args=(), tags=_TAGS)
def _backward(
    d_results: list[Tensor],
    offsets: Tensor,
    inputs: list[Tensor],
    layer: list[int],
    clips: list[float],
) -> list[Tensor]:
    """The gradients of `inputs`, which are x, h, c and the weights."""
    # The dispatcher hides autograd from an operator's body. Leaving inference mode restores it.
    with torch.inference_mode(False), torch.enable_grad():
        x, h, c, *weights = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        results = _run_eagerly(x, offsets, h, c, weights, from_plain(layer, clips))
        gradients = torch.autograd.grad(results, leaves, d_results, materialize_grads=True)
    # cuDNN's weight gradients share a buffer, and no two results may.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


@_backward.register_fake
def _fake_backward(_: Any, offsets: Tensor, inputs: list[Tensor], *plain: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, offsets, h, c, weights, *ctx.plain = inputs
    ctx.save_for_backward(offsets, x, h, c, *weights)


def _gradients(ctx: Any, *d_results: Tensor) -> tuple[Any, ...]:
    refuse_second_derivative("rnn")
    offsets, *inputs = ctx.saved_tensors
    d_x, d_h, d_c, *d_weights = _backward(list(d_results), offsets, inputs, *ctx.plain)
    return d_x, None, d_h, d_c, d_weights, None, None


_forward.register_autograd(_gradients, setup_context=_save)
