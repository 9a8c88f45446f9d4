"""How the rest of nopad works under torch's tools: it gives a step's forms, and the bridge picks.

Nothing here loads torch.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from nopad import torch_bridge as bridge
from nopad.torch_bridge.modes import is_compiling, is_exporting, is_jit_tracing, is_traced

P = ParamSpec("P")
R = TypeVar("R")

NO_SUCH_ROW = 2**62  # an ONNX file has no assertions, but fails on an index out of range

_REASON = "it reads contents on the host. Call it outside the compiled function."


def _form_for(
    applies: Callable[[Any], bool],
) -> Callable[[Callable[..., Any]], Callable[[Callable[P, R]], Callable[P, R]]]:
    """Make a decorator, `@unless(other)`: `other` runs where `applies` to the first argument."""

    def unless(other: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
        def decorate(usual: Callable[..., R]) -> Callable[..., R]:
            def call(*args: Any) -> Any:
                return other(*args) if applies(args[0]) else usual(*args)

            return _in_place_of(usual, call)

        return decorate

    return unless


def _in_place_of(function: Callable[P, R], call: Any) -> Callable[P, R]:
    # The compiler limits the variants of each code object, so wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


unless_traced = _form_for(is_traced)
"""The other form is for a first argument whose contents cannot be read."""

unless_compiled = _form_for(lambda _: is_compiling())
"""The other form is for `torch.compile` and `torch.export`."""

unless_jit_traced = _form_for(lambda _: is_jit_tracing())
"""The other form is for `torch.jit.trace`."""

unless_exported = _form_for(lambda _: is_exporting())
"""The other form is for `torch.onnx.export`."""

unless_transformed = _form_for(lambda _: bridge.internals.is_transforming())
"""The other form is for `torch.func` and forward mode. Torch must be loaded."""

on_contents = unless_traced(lambda *_: None)
"""For a check that reads its first argument, and so cannot run in a trace."""


def unless_in_dynamo(other: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The other form is for `torch.compile`, which finds it by itself. So asking costs nothing."""

    def decorate(usual: Callable[P, R]) -> Callable[P, R]:
        def traced(*args: Any) -> Any:
            is_compiling()  # does what must precede the first trace
            return other(*args)

        # A release that ignores this name traces the usual form, and at worst ends a graph there.
        usual._torchdynamo_inline = traced  # type: ignore[attr-defined]
        return usual

    return decorate


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, put off until the compiler is loaded, which takes seconds.

    Left alone, it follows tensors into NumPy and on into the kernels. That is slow at best, and
    under `inference_mode` it crashes.
    """
    disabled: list[Callable[P, R]] = []

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if "torch._dynamo" not in bridge.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(bridge.modules["torch"].compiler.disable(function, reason=_REASON))
        return disabled[0](*args, **kwargs)

    return _in_place_of(function, call)


def constant_in_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.assume_constant_result`, without loading the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def remembered(function: Callable[..., R]) -> Callable[..., R]:
    """`lru_cache`, except for traced code, whose sizes are symbols."""
    cached = functools.lru_cache(256)(function)

    def call(*args: Any) -> R:
        if is_compiling():
            return function(*args)
        try:
            return cached(*args)
        except TypeError:  # a symbol has no hash
            return function(*args)

    return call


def may_train(*arrays: object, later: bool = False) -> bool:
    """Whether a backward pass may follow a call on these arrays, of which any may be None.

    With `later`, an exported program counts too, whose input may come to need a gradient.
    """
    if (torch := bridge.modules.get("torch")) is None:
        return False
    for array in arrays if torch.is_grad_enabled() else ():
        if getattr(array, "requires_grad", False):
            return True
    return torch.jit.is_tracing() or (later and torch.compiler.is_exporting())


def provided(holds: Any, array: Any, error: type[Exception], message: str) -> Any:
    """`array`, if the booleans `holds` are all true. A graph raises its own kind of error."""
    if not is_traced(holds):
        if not holds.all():
            raise error(message)
    elif is_jit_tracing() or is_exporting():
        # These keep only what the result depends on, and fail on an index out of range.
        faults = holds.logical_not().sum().reshape(1)
        return array.unsqueeze(0).index_select(0, faults.to(array.device)).squeeze(0)
    else:
        bridge.internals.assert_in_graph(holds.all(), message)
    return array


def assume_equal(size: Any, other: Any) -> None:
    """Tell the compiler that two sizes agree, where both depend on contents."""
    if is_compiling():
        bridge.internals.assume_equal(size, other)


def is_symbol(value: object) -> bool:
    """Whether it stands for a number in an export."""
    torch = bridge.modules.get("torch")
    return torch is not None and isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))


def announce_to_dynamo(kind: Any) -> None:
    """Load `compiling` as soon as Dynamo meets an instance of a dataclass, ahead of any call."""
    kind.__dataclass_params__ = _ReadByDynamo(kind.__dataclass_params__)


class _ReadByDynamo:
    def __init__(self, value: object) -> None:
        self._value = value

    def __get__(self, item: object, _: type) -> object:
        if item is not None and bridge.internals.is_dynamo_sorting(sys._getframe(1)):
            import nopad.torch_bridge.compiling  # noqa: F401
        return self._value


def as_size(count: Any) -> Any:
    """A scalar tensor as a size that a trace follows."""
    return count if is_jit_tracing() else count.item()


def fixed(sizes: Sequence[int]) -> Sequence[int]:
    """The sizes of a weight, which `torch.jit.trace` need not follow."""
    return tuple(map(int, sizes)) if is_jit_tracing() else sizes


def followed(integers: Any, beside: object) -> Any:
    """Beside a traced tensor, which must not meet NumPy, turn a number or a list into a tensor."""
    if not isinstance(integers, (int, list, tuple)) or not is_traced(beside):
        return integers
    torch = bridge.modules["torch"]
    if integers and not isinstance(integers, int) and is_jit_tracing():  # its sizes are tensors
        return torch.stack([torch.as_tensor(each, device="cpu") for each in integers])
    return torch.tensor(integers, device="cpu")


def refuse_jit_trace(op: str, kept: str, remedy: str) -> None:
    if is_jit_tracing():
        raise RuntimeError(f"{op}: torch.jit.trace would keep the example's {kept}. {remedy}")


def is_asked_for_batch_size() -> bool:
    """In `__iter__`: whether Lightning calls, which takes the first item's length for that size."""
    return not is_compiling() and sys._getframe(2).f_code.co_name == "_extract_batch_size"
