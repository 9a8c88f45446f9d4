"""Runs an operator's portable form, for all that its kernels and its gradient's cannot do.

That is higher and forward-mode derivatives, `torch.func`, and devices with no back end.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nopad.torch_bridge.forms import uncompiled


@uncompiled
def run(operator: Any, args: Sequence[Any]) -> Any:
    """Call it as the operator would be. A result that only backward needs is None."""
    args, tensors = operator.with_shapes(args), operator.arrays_in(args)
    device = tensors[operator.lead].device
    if operator.portable is None:
        if operator.gradient is not None:
            raise RuntimeError(
                f"{operator.name} has no portable form, which second and forward-mode "
                "derivatives, torch.func and devices without Triton need."
            )
        return _run_on_host(operator, args, tensors, device)
    autocasts = torch.amp.is_autocast_available(device.type)
    with torch.autocast(device.type, enabled=False) if autocasts else contextlib.nullcontext():
        results = operator.portable(*args)
    results = (results,) if isinstance(results, Tensor) else tuple(results)
    count = operator.schema.partition("->")[2].count("Tensor")
    return results[0] if count == 1 else results + (None,) * (count - len(results))


def _run_on_host(operator: Any, args: Sequence[Any], tensors: Sequence[Any], device: Any) -> Any:
    results = operator.run(args, [None if tensor is None else tensor.cpu() for tensor in tensors])
    if isinstance(results, Tensor):
        return results.to(device)
    return type(results)(result.to(device) for result in results)


def differentiate(
    operator: Any, args: Sequence[Any], needs: Sequence[Any], upstream: Sequence[Any]
) -> list[Any]:
    """The gradient of each of `args` that `needs` one, itself differentiable."""
    wanted, create_graph = operator.arrays_in(needs), torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart where one input is, or was computed from, another.
        pairs = zip(operator.arrays_in(args), wanted, strict=True)
        tensors = [tensor.view_as(tensor) if need else tensor for tensor, need in pairs]
        results = run(operator, operator.with_arrays(args, tensors))
    results = results if isinstance(results, tuple) else (results,)
    used = [
        (result, gradient)
        for result, gradient in zip(results, upstream, strict=False)
        if gradient is not None and result.requires_grad
    ]
    if not used:
        return []
    outputs, weights = zip(*used, strict=True)
    inputs = [tensor for tensor, need in zip(tensors, wanted, strict=True) if need]
    found = iter(
        torch.autograd.grad(
            outputs, inputs, weights, create_graph=create_graph, materialize_grads=True
        )
    )
    return operator.with_arrays([None] * len(args), [next(found) if n else None for n in wanted])
