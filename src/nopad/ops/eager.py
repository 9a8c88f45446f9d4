"""A short cut past torch's dispatcher, for plain tensors that nothing traces or intercepts.

A registered operator written in Python costs tens of microseconds each way, which is as long as a
small batch takes. The short cut calls the same functions, through one `autograd.Function`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Key, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
# Dispatch modes, `torch.func` and tracers each add a key to these two.
_UNUSUAL_KEYS = ~(_Keys(_Key.BackendSelect) | _Keys(_Key.ADInplaceOrView)).raw_repr()


def with_short_cut(
    operator: Any,
    run: Callable[..., Any],
    save: Callable[..., None] | None,
    backward: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """Return a function that does what `operator` does; `run` is its implementation."""
    differentiable = backward and _differentiable(operator, run, save, backward)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return operator(*args)
        needs_gradient = _needs_gradient(args)
        if needs_gradient is None or _is_watched():
            return operator(*args)
        if differentiable and needs_gradient and torch.is_grad_enabled():
            return differentiable(*args)
        return run(*args)

    return call


def _is_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see every operator."""
    return bool(
        torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def _needs_gradient(args: Any) -> bool | None:
    """Whether any tensor requires a gradient, or None if one is not plain."""
    found = False
    for arg in args:
        if type(arg) in _PLAIN_TYPES:
            if arg.is_meta:
                return None
            found = found or arg.requires_grad
        elif type(arg) is list:
            if (inside := _needs_gradient(arg)) is None:
                return None
            found = found or inside
        elif isinstance(arg, Tensor):
            return None
    return found


def _differentiable(
    operator: Any, run: Callable[..., Any], save: Any, backward: Callable[..., Any]
) -> Callable[..., Any]:
    kinds = [str(argument.type) for argument in operator._schema.arguments]
    # Autograd does not look inside a list, so its tensors become arguments of their own.
    at = kinds.index("List[Tensor]") if "List[Tensor]" in kinds else None

    def spread(items: Any) -> Any:
        return items if at is None else (*items[:at], *items[at], *items[at + 1 :])

    def gather(items: Any) -> Any:
        if at is None:
            return items
        end = at + 1 + len(items) - len(kinds)
        return *items[:at], list(items[at:end]), *items[end:]

    def forward(ctx: Any, *args: Any) -> Any:
        inputs = gather(args)
        output = run(*inputs)
        if save is not None:
            save(ctx, inputs, output)
        return output

    def backward_spread(ctx: Any, *gradients: Any) -> Any:
        needs = ctx.needs_input_grad
        ctx.needs_input_grad = gather(needs)
        try:
            return spread(backward(ctx, *gradients))
        finally:
            ctx.needs_input_grad = needs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_spread)}
    function: Any = type(operator._opname, (torch.autograd.Function,), methods)
    return lambda *args: function.apply(*spread(args))
