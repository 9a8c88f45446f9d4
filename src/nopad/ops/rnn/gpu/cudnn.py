"""The options that cuDNN has: every layer in one call through torch, between two gathers."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nopad.ops.rnn.gpu.plan import plan_of
from nopad.ops.rnn.portable import with_zeros
from nopad.ops.rnn.shapes import Network
from nopad.tensors.shape import Shape
from nopad.torch_bridge.eager import refuse_second_derivative
from nopad.torch_bridge.forms import may_train

_MOST_STEPS = 65535  # cuDNN refuses longer sequences


def covers(network: Network) -> bool:
    """Whether cuDNN has these options. `reverse` is only another gather."""
    return (
        torch.backends.cudnn.enabled
        and all(name == "reverse" for name in network.options.changed())
        and network.projection < network.hidden
    )


def takes(shape: Shape) -> bool:
    """Whether cuDNN can run this batch."""
    return 0 < shape.longest <= _MOST_STEPS


def run_in_autocast_dtype(
    network: Network, x: Tensor, shape: Shape, h: Any, c: Any, weights: list[Tensor], dropout: float
) -> tuple[Tensor, ...]:
    """`run`. Under autocast, cuDNN gets half precision, and the results return to float32."""
    if x.dtype != torch.float32 or not torch.is_autocast_enabled(x.device.type):
        return run(network, x, shape, h, c, weights, dropout)
    half = torch.get_autocast_dtype(x.device.type)
    x, h, c = (None if part is None else part.to(half) for part in (x, h, c))  # type: ignore[assignment]
    weights = [weight.to(half) for weight in weights]
    return tuple(part.float() for part in run(network, x, shape, h, c, weights, dropout))


def run(
    network: Network,
    x: Tensor,
    shape: Shape,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor],
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y and the final h and c. The weights are in the order of `Network.shapes`."""
    h, c = with_zeros(network, shape.sequences, x, h, c)
    plan = plan_of(shape, x.device, 1, network.options.reverse)
    sizes, is_lstm = plan.batch_sizes, network.options.mode == "lstm"
    filled = int(sizes[0])  # cuDNN never sees the empty sequences, which come last
    state = (h, c) if is_lstm else (h,)
    # Only a training call keeps what backward needs, whatever mode the module is in.
    train = dropout > 0 or may_train(x, *state, *weights)
    x, *ranked = _permute((plan.places, plan.order), (plan.visits, plan.ranks), x, *state)
    start = ranked if filled == len(plan.order) else [s[:, :filled].contiguous() for s in ranked]

    function = getattr(torch, network.options.mode)
    shared = (
        *(start if is_lstm else start[0], flattened(network, weights), network.bias),
        *(network.layers, dropout, train, network.directions == 2),
    )
    with torch.autocast(x.device.type, enabled=False):
        if sizes[-1] == filled:  # cuDNN's persistent kernels are for rectangles only
            y, *final = function(x.view(len(sizes), filled, -1), *shared, False)
            y = y.flatten(0, 1)
        else:
            y, *final = function(x, torch.from_numpy(sizes), *shared)

    if filled < len(plan.order):
        final = [torch.cat([f, s[:, filled:]], 1) for f, s in zip(final, ranked, strict=True)]
    y, *final = _permute((plan.visits, plan.ranks), (plan.places, plan.order), y, *final)
    return y, final[0], final[1] if is_lstm else c


class _Permute(torch.autograd.Function):
    """Reorder rows, and the sequences of states. Backward is a gather too, not a scatter."""

    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        ctx.set_materialize_grads(False)
        results = _gather(there, *tensors)
        needs = zip(results, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*[result for result, needed in needs if not needed])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        refuse_second_derivative("rnn")
        return None, None, *_gather(ctx.back, *gradients)


def _permute(there: Any, back: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    if may_train(*tensors):
        return _Permute.apply(there, back, *tensors)
    return _gather(there, *tensors)


def _gather(indices: tuple[Tensor, Tensor], values: Any, *state: Any) -> tuple[Any, ...]:
    rows, sequences = indices
    return (
        None if values is None else values.index_select(0, rows),
        *[None if part is None else part.index_select(1, sequences) for part in state],
    )


class _Buffer(NamedTuple):
    starts: list[int]  # where each weight lies in it
    size: int


def flattened(network: Network, weights: list[Tensor]) -> list[Tensor]:
    """The weights as views of one buffer in cuDNN's layout; torch warns about any others.

    A module's own parameters are that already, so an update to them is an update to the buffer.
    Others are copied on each call, differentiably, and so are never stale either.
    """
    first = weights[0]
    # A module flattens no bfloat16 weights, but the layout depends only on the size of an item.
    dtype = torch.float16 if first.dtype == torch.bfloat16 else first.dtype
    buffer = _buffer_of(network, dtype, first.device)
    if buffer is None or _lie_in(buffer, weights):
        return weights
    pieces, piece_of, end = [], {}, 0
    for index in sorted(range(len(weights)), key=buffer.starts.__getitem__):
        if buffer.starts[index] > end:
            pieces.append(first.new_zeros(buffer.starts[index] - end))
        piece_of[index] = len(pieces)
        pieces.append(weights[index].reshape(-1))
        end = buffer.starts[index] + weights[index].numel()
    if buffer.size > end:  # cuDNN adds biases even where a network has none
        pieces.append(first.new_zeros(buffer.size - end))
    views = torch.cat(pieces).split([len(piece) for piece in pieces])
    return [views[piece_of[index]].view(weight.shape) for index, weight in enumerate(weights)]


def _lie_in(buffer: _Buffer, weights: list[Tensor]) -> bool:
    storage, itemsize = weights[0].untyped_storage(), weights[0].element_size()
    base = storage.data_ptr()
    return storage.nbytes() == buffer.size * itemsize and all(
        weight.data_ptr() == base + start * itemsize and weight.is_contiguous()
        for weight, start in zip(weights, buffer.starts, strict=True)
    )


@functools.lru_cache(maxsize=64)
def _buffer_of(network: Network, dtype: torch.dtype, device: torch.device) -> _Buffer | None:
    """The layout is cuDNN's secret, so see where torch puts a module's weights, if in one place."""
    with torch.inference_mode(False):
        model = torch.nn.RNNBase(
            *(network.options.mode.upper(), network.inputs, network.hidden, network.layers),
            bias=network.bias,
            bidirectional=network.directions == 2,
            proj_size=network.projection,
            device="meta",  # where initialisation draws no random numbers
            dtype=dtype,
        ).to_empty(device=device)
    weights = list(model.parameters())
    storage = weights[0].untyped_storage()
    if any(weight.untyped_storage().data_ptr() != storage.data_ptr() for weight in weights):
        return None
    return _Buffer([int(w.storage_offset()) for w in weights], storage.nbytes() // dtype.itemsize)
