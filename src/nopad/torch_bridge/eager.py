"""An operator on ordinary tensors: whether a tool watches, and a record for autograd.

A registered operator written in Python costs tens of microseconds each way, as long as a small
batch takes. So ordinary tensors skip the dispatcher, and share only the record with it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, from_numpy, is_grad_enabled

from nopad.torch_bridge import internals, portable

if TYPE_CHECKING:
    from nopad.ops.operator import Operator

_WITHOUT_CUDNN = "by cuDNN. Run forward under torch.backends.cudnn.flags(enabled=False)."


def is_watched() -> bool:
    """Whether a compiler, tracer, mode, transform or profiler must see this thread's calls."""
    if torch.compiler.is_compiling() or internals.FORWARD_MODE.get("_current_level", 0) >= 0:
        return True
    for is_at_work in internals.WATCHERS:  # noqa: SIM110  (a generator would double the cost)
        if is_at_work():
            return True
    return False


def find_exchange() -> tuple[Any, ...]:
    """DLPack's table of C functions for tensors or None, and what else `ops.lending` asks."""
    table = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    return table, *internals.PLAIN_TYPES, Tensor.is_neg, Tensor.storage_offset, is_grad_enabled


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return is_grad_enabled()
    return False


def to_tensors(value: Any) -> Any:
    if type(value) is np.ndarray:
        return from_numpy(value)
    return type(value)(map(from_numpy, value))


@functools.cache
def recorder(operator: "Operator") -> Callable[..., Any]:
    """`((args, output), *tensors)` records a finished call, and returns its output."""
    unneeded = [False] * len(operator.kinds)

    def forward(ctx: Any, call: tuple[Sequence[Any], Any], *tensors: Tensor) -> Any:
        save(operator, ctx, call[0], tensors, call[1])
        return call[1]

    def backward(ctx: Any, *upstream: Any) -> Any:
        needs = operator.with_arrays(unneeded, ctx.needs_input_grad[1:])
        return None, *operator.arrays_in(differentiate(operator, ctx, needs, upstream))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return internals.direct_apply(type(operator.name, (torch.autograd.Function,), methods))


def save(
    operator: Any, ctx: Any, inputs: Sequence[Any], arrays: Sequence[Any], output: Any
) -> None:
    keep, _, results, is_linear, _ = operator.gradient
    if isinstance(output, tuple):
        ctx.mark_non_differentiable(*output[results:])
        ctx.set_materialize_grads(False)  # or torch would fill a whole tape with zeros
    tensors = list(keep(inputs, output))
    ctx.others = others = {}
    for at, item in enumerate(tensors):
        if not isinstance(item, Tensor):
            others[at], tensors[at] = item, None
    ctx.count = len(tensors)
    # The portable form needs the inputs. Saving them would forbid edits in place, which only it
    # minds. Saved-tensor hooks allow edits, and must see all that is held.
    if is_linear is not None and is_linear(inputs):
        ctx.inputs, ctx.versions, ctx.first = inputs[1:], None, (inputs[0].shape, inputs[0].dtype)
    elif internals.saved_tensor_hooks(False) is not None:
        known = {id(tensor): at for at, tensor in enumerate(tensors)}
        tensors += [array for array in arrays if id(array) not in known]
        known = {id(tensor): at for at, tensor in enumerate(tensors)}
        ctx.inputs = operator.with_arrays(inputs, [known[id(array)] for array in arrays])
        ctx.versions = ctx.first = None
    else:
        ctx.inputs, ctx.versions = inputs, _versions(arrays)
    ctx.save_for_backward(*tensors)


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    try:
        return list(map(internals.version_of, [it for it in tensors if it is not None]))
    except RuntimeError:  # one from `inference_mode` has none, and autograd refuses it if need be
        return []


def _inputs(operator: Any, ctx: Any, saved: Sequence[Any], upstream: Any) -> Sequence[Any]:
    """The arguments of the call that `save` recorded."""
    if ctx.inputs is None:
        raise RuntimeError(f"{operator.name}: the graph has been freed. Pass retain_graph=True.")
    if ctx.versions is not None:
        if ctx.versions != _versions(operator.arrays_in(ctx.inputs)):
            raise RuntimeError(
                f"{operator.name}: an input has been modified by an inplace operation, but this "
                "derivative needs it as it was. Edit a clone."
            )
        return ctx.inputs
    if ctx.first is None:
        return operator.with_arrays(
            ctx.inputs, [saved[at] for at in operator.arrays_in(ctx.inputs)]
        )
    shape, dtype = ctx.first
    zero = torch.zeros((), dtype=dtype, device=upstream.device, requires_grad=True)
    with torch.enable_grad():
        return [zero.expand(shape), *ctx.inputs]


def differentiate(operator: Any, ctx: Any, needs: Any, upstream: Any) -> tuple[Any, ...]:
    _, backward, results, _, _ = operator.gradient
    upstream, is_used = list(upstream[:results]), False
    for at, gradient in enumerate(upstream):
        if gradient is not None:
            is_used = True
            if gradient.is_sparse:  # a look-up in the result with `sparse=True` sends this back
                upstream[at] = gradient.to_dense()
    saved = list(ctx.saved_tensors)
    found: Sequence[Any] = ()
    gradients = []
    if is_used and (is_grad_enabled() or internals.is_transforming()):
        inputs = _inputs(operator, ctx, saved, upstream[0])
        found = portable.differentiate(operator, inputs, needs, upstream)
    elif is_used:
        del saved[ctx.count :]
        for at, item in ctx.others.items():
            saved[at] = item
        found = backward(saved, needs, *upstream)
    if not internals.keeps_graph():
        ctx.inputs = None
    for need, gradient in itertools.zip_longest(needs, found):
        if type(need) is list:
            gradient = gradient or [None] * len(need)
        gradients.append(gradient if need else None)
    return tuple(gradients)


def refuse_second_derivative(op: str, remedy: str = _WITHOUT_CUDNN) -> None:
    # `once_differentiable` can miss this, and the second derivative is then silently wrong.
    if is_grad_enabled():
        raise RuntimeError(f"{op}: second derivatives are not supported {remedy}")
