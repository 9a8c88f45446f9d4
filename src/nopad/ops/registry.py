"""Registration of operators with `torch.library`, as `torch.ops.nopad.*`.

`Library.define` is used rather than `custom_op`, whose first call imports Dynamo and takes seconds.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

import nopad.tensors.pytree  # noqa: F401
from nopad.extras import require
from nopad.gpu.routing import any_on_gpu
from nopad.ops.eager import with_short_cut
from nopad.tensors.arrays import to_host

_LIBRARY = torch.library.Library("nopad", "FRAGMENT")
# A replayed CUDA graph would keep the recorded batch's offsets, which are read on the host.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe


def define(
    schema: str,
    *,
    cpu: Callable[..., Any],
    fake: Callable[..., Any],
    gpu: str | None = None,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register an operator, and return a function that calls it.

    Args:
        schema: Its name and signature, in torch's notation.
        cpu: The function that also serves NumPy callers. Tensors reach it as contiguous arrays,
            and the arrays that it returns must be new ones.
        fake: Returns empty tensors with the shapes of the results.
        gpu: "module:function", the same on contiguous tensors, with offsets left on the host.
            It is named, not passed, so that Triton loads only for those who use it.
        save: `(ctx, inputs, output)`: keeps what `backward` needs.
        backward: `(ctx, *gradients)`: returns a gradient or None per input. To be traceable, it
            calls other registered operators rather than kernels.
    """
    name = _LIBRARY.define(schema, tags=_TAGS)

    def run(*args: Any) -> Any:
        # Torch would take the missing rule for a derivative of zero.
        if backward is not None and forward_ad._current_level >= 0:
            raise RuntimeError(f"{name}: forward-mode derivatives are not supported. Use backward.")
        if gpu is not None and any_on_gpu([arg for arg in args if isinstance(arg, Tensor)]):
            return _load(gpu)(*map(_contiguous, args))
        return _to_tensors(cpu(*_to_arrays(args)))

    for device in ("CPU", "CUDA") if gpu else ("CPU",):
        _LIBRARY.impl(name, run, device)
    torch.library.register_fake(f"nopad::{name}", fake, lib=_LIBRARY)
    if backward is not None:
        backward = _first_order(name, backward)
        torch.library.register_autograd(
            f"nopad::{name}", backward, setup_context=save, lib=_LIBRARY
        )
    return with_short_cut(getattr(torch.ops.nopad, name).default, run, save, backward)


def refuse_second_derivative(op: str) -> None:
    # `once_differentiable` can miss this, and the second derivative is then silently wrong.
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{op}: second derivatives are not supported. Do not pass create_graph=True."
        )


@functools.cache
def _load(name: str) -> Callable[..., Any]:
    require("triton", extra="gpu", purpose="Running on a GPU")
    return pkgutil.resolve_name(name)


def _first_order(name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    def checked(ctx: Any, *gradients: Any) -> Any:
        refuse_second_derivative(name)
        # A look-up in the result with `sparse=True` sends back a sparse gradient.
        dense = [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]
        return backward(ctx, *dense)

    return checked


def _contiguous(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().contiguous()
    return [_contiguous(item) for item in value] if isinstance(value, list) else value


def _to_arrays(values: Any) -> list[Any]:
    arrays = list(values)
    for i, value in enumerate(values):
        if isinstance(value, Tensor):
            arrays[i] = value.numpy(force=True)
            if not arrays[i].flags.carray:
                # Torch makes the copy: it is threaded, and fills a broadcast gradient faster.
                arrays[i] = to_host(value.contiguous())
        elif isinstance(value, list):
            arrays[i] = _to_arrays(value)
    return arrays


def _to_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    tensors = [torch.from_numpy(array) for array in value]
    return tuple(tensors) if isinstance(value, tuple) else tensors
