"""Where torch sees only bare tensors, and would be silently wrong about a `Ragged`.

A call with no `Ragged` in it goes on unchanged.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nopad.torch_bridge import internals

Levels = Sequence[tuple[Tensor, ...] | None]  # for each of some items, its `lod` if it has one

_Ragged: Any = ()  # the bridge imports nothing from above
_is_ragged: Callable[[object], bool]  # built in, so that other calls pay for no Python
_CHECKPOINT = "torch.utils.checkpoint", "CheckpointFunction"
_REMEDY = "Pass r.values, and wrap the result, as in r.with_values(function.apply(r.values))."


def install(ragged: type) -> None:
    """Apply each patch for which this release of torch has the names."""
    global _Ragged, _is_ragged
    _Ragged, _is_ragged = ragged, ragged.__instancecheck__
    internals.wrap_function_apply(_apply)
    internals.watch_data_parallel(_refuse_data_parallel)


def install_in_compiler() -> None:
    reason = f"An autograd.Function takes a Ragged only between graphs. {_REMEDY}"
    internals.teach_dynamo(_Ragged, reason)


@internals.never_compiled
def _refuse_data_parallel(item: object) -> None:
    if not isinstance(item, _Ragged):
        return
    walk = sys._getframe(2)
    if walk.f_code.co_name == "gather_map" or len(walk.f_locals.get("target_gpus", ())) > 1:
        raise TypeError(
            "DataParallel cannot split a Ragged among devices, or join one. Use "
            "DistributedDataParallel, or pass padded tensors and make the Ragged inside the model."
        )


@internals.never_compiled
def _apply(function: Any, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """`function.apply`. Torch's own `apply` would cut the graph at each `Ragged`."""
    given = (*args, *kwargs.values()) if kwargs else args
    if any(map(_is_ragged, given)):
        if not kwargs and not internals.is_transforming():
            return _apply_to_values(function, apply, args)
        if any(map(_is_differentiable, given)):
            raise TypeError(
                f"{function.__name__}.apply takes no Ragged beside keywords, under torch.func or "
                f"in forward mode. {_REMEDY}"
            )
    result = apply(*args, **kwargs)
    results = result if type(result) is tuple else (result,)
    if any(map(_is_ragged, results)) and any(map(_is_differentiable, results)):
        _refuse_a_cut(function, given)
    return result


def _refuse_a_cut(function: type, args: Iterable[Any]) -> None:
    if torch.is_grad_enabled() and any(isinstance(it, Tensor) and it.requires_grad for it in args):
        raise TypeError(
            f"{function.__name__}: a Ragged that comes out has a gradient only if one went in. "
            "Return its values and make the Ragged outside, or checkpoint with use_reentrant=False."
        )


@functools.partial(internals.never_compiled, with_callees=True)
def _apply_to_values(function: Any, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    call = _Call(function, args)
    if (function.__module__, function.__name__) == _CHECKPOINT:  # its backward sees only tensors
        run, keeps_seed, *values = _values(args)
        result = apply(lambda *flat: call.run(run, flat, skip=2), keeps_seed, *values)
    else:
        result = _OnValues.apply(call, *_values(args))
    if isinstance(result, tuple):
        return result if not any(call.results) else _rebuilt(result, call.results)
    return _rebuilt([result], call.results)[0]


class _Call:
    """The offsets of what goes into a function and comes out, while autograd has the values."""

    def __init__(self, function: Any, args: Sequence[Any]) -> None:
        self.function, self.args = function, _levels(args)
        self.results: Levels = ()
        self.saved: Levels = ()
        # As in `apply(r.values, r)`, where the tensor gets the gradient.
        self.is_repeated = [any(it is arg for arg in args) for it in _values(args)]

    def run(self, forward: Callable[..., Any], values: Sequence[Any], skip: int = 0) -> Any:
        result = forward(*_rebuilt(values, self.args[skip:]))
        results = result if isinstance(result, tuple) else (result,)
        self.results = _levels(results)
        if not any(self.results):
            return result
        return _values(results) if isinstance(result, tuple) else result.values


class _OnValues(torch.autograd.Function):
    """Runs a user's function, whose `forward` and `backward` both get and give `Ragged`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *values: Any) -> Any:
        ctx.nopad_call = call
        return call.run(functools.partial(_forward, call.function, _Context(ctx)), values)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        call = ctx.nopad_call
        function, is_default = call.function, call.function.vjp is torch.autograd.Function.vjp
        backward = function.backward if is_default else function.vjp
        found = backward(_Context(ctx), *_rebuilt(upstream, call.results))
        found = found if isinstance(found, tuple) else (found,)
        needs = ctx.needs_input_grad[1:]
        for at, gradient in enumerate(found[: len(needs)]):
            if gradient is None and needs[at] and not call.is_repeated[at]:
                raise RuntimeError(
                    f"{function.__name__}.backward gave no gradient for argument {at}, a Ragged. "
                    f"{_REMEDY} If it should have none, pass r.detach()."
                )
        return None, *_values(found)


def _forward(function: Any, ctx: "_Context", *args: Any) -> Any:
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(ctx, *args)
    result = function.forward(*args)
    function.setup_context(ctx, args, result)
    return result


class _Context:
    """The `ctx` of a user's function, whose methods take a `Ragged` for a tensor."""

    def __init__(self, ctx: Any) -> None:
        vars(self)["_ctx"] = ctx

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ctx, name)
        if name == "saved_tensors":
            return _rebuilt(found, self._ctx.nopad_call.saved)
        if name in ("mark_dirty", "mark_non_differentiable"):
            return lambda *items: found(*_values(items))
        return found[1:] if name == "needs_input_grad" else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)

    def save_for_backward(self, *items: Any) -> None:
        self._ctx.nopad_call.saved = _levels(items)
        self._ctx.save_for_backward(*_values(items))


def _holds_tensor(item: Any) -> bool:
    return isinstance(item, _Ragged) and isinstance(item.values, Tensor)


def _is_differentiable(item: Any) -> bool:
    return _holds_tensor(item) and (item.dtype.is_floating_point or item.dtype.is_complex)


def _values(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(item.values if _holds_tensor(item) else item for item in items)


def _levels(items: Iterable[Any]) -> Levels:
    return [item.lod if _holds_tensor(item) else None for item in items]


def _rebuilt(values: Iterable[Any], levels: Levels) -> tuple[Any, ...]:
    pairs = zip(values, levels, strict=True)
    return tuple(it if lod is None or it is None else _Ragged(it, *lod) for it, lod in pairs)
