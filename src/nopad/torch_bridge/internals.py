"""Every private name of torch that nopad uses.

Where a release lacks one, the default beside it takes torch's public way, which is slower.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from importlib import import_module
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, default: Any = None) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return default


def _maybe(*_: object) -> bool:
    return True


_Function = TypeVar("_Function", bound=Callable[..., Any])

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_UNTRACED_OPERATORS = {
    operator.invert: "__invert__",
    operator.matmul: "__matmul__",
    operator.imatmul: "__matmul__",
}
_onnx_translations: dict[Any, list[Any]] = {}
_GLOBAL_HOOKS = _find("nn.modules.module._global_backward_hooks")
_GLOBAL_PRE_HOOKS = _find("nn.modules.module._global_backward_pre_hooks")
_hooked: ContextVar[Any] = ContextVar("the module whose caller sees to its hooks", default=None)

_has_transforms = _find("_C._are_functorch_transforms_active")
_is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included")
_BATCHED_GRADIENTS = _find("_C._parse_dispatch_key", lambda _: None)("VmapMode")
_FAKE = _find("_subclasses.FakeTensor", ())

saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _maybe)
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", _maybe)
"""In a backward pass: whether another may follow."""
version_of = operator.attrgetter("_version")
"""A number that changes with each edit in place."""

try:
    # Wrappers, other layouts and lazy negation each add a key to a tensor.
    _tensor_keys, _ODD_KEYS = torch._C._dispatch_keys, -1
    for _key in "CPU CUDA AutogradCPU ADInplaceOrView AutocastCPU AutocastCUDA".split():  # noqa: SIM905
        _ODD_KEYS &= ~torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _key)).raw_repr()
except AttributeError:
    _ODD_KEYS = 0


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense tensor that holds its own values."""
    if not _ODD_KEYS or type(tensor) not in PLAIN_TYPES:
        return False
    return not _tensor_keys(tensor).raw_repr() & _ODD_KEYS


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for plain tensors, without the Python that serves `torch.func`."""
    base = _find("_C._FunctionBase")
    return function.apply if base is None else vars(base)["apply"].__get__(None, function)


class _Capsule:
    """Hands NumPy a DLPack capsule in a third of the time that `Tensor.__dlpack__` takes."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


# NumPy reads versioned capsules, the only writable kind, from 2.1 on.
_to_capsule: Any = _find("_C._to_dlpack_versioned")
if _to_capsule is None or np.lib.NumpyVersion(np.__version__) < "2.1.0":
    _to_capsule = torch.utils.dlpack.to_dlpack


def view(tensor: Tensor) -> NDArray[Any]:
    """A plain CPU tensor's memory, for the length of a call.

    `Tensor.numpy` would forbid resizing the storage for good, which breaks FSDP.
    """
    if tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise RuntimeError(
            "nopad: a tensor's storage has been freed. Under fully_shard, have each sharded "
            "module return tensors or Ragged, in tuples, dicts or dataclasses."
        )
    exporter: Any = _Capsule()
    exporter.capsule = _to_capsule(tensor)
    return np.from_dlpack(exporter)


def in_forward_mode() -> bool:
    if (level := getattr(forward_ad, "_current_level", None)) is not None:
        return level >= 0
    try:
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
    except RuntimeError:
        return False
    return True


def is_transforming() -> bool:
    """Whether `torch.func`, forward mode or autograd's batched gradients are at work."""
    if (_has_transforms is not None and _has_transforms()) or in_forward_mode():
        return True
    if torch.compiler.is_compiling() or _BATCHED_GRADIENTS is None or _is_key_included is None:
        return False
    return _is_key_included(_BATCHED_GRADIENTS)


WATCHERS: tuple[Callable[[], object], ...] = (
    _find("_C._len_torch_dispatch_stack", _maybe),
    _find("_C._is_torch_function_mode_enabled", _maybe),
    _find("_C._is_tracing", _maybe),
    _find("_C._autograd._profiler_enabled", _maybe),
    _has_transforms or _maybe,
)
"""Each tells whether some tool must see this thread's calls."""
FORWARD_MODE = vars(forward_ad)


def unwrapped(tensor: Tensor) -> NDArray[Any]:
    """A copy of what a tensor of `torch.func` holds, with an axis in front for each `vmap`."""
    functorch, axes = _find("_C._functorch"), list(range(tensor.ndim))
    if functorch is None:
        return tensor.detach().clone().numpy(force=True)
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            mapped = functorch.maybe_get_bdim(tensor)
            axes = [mapped, *(axis + (axis >= mapped) for axis in axes)]
        elif functorch.is_functionaltensor(tensor):
            torch._sync(tensor)
        tensor = functorch.get_unwrapped(tensor)
    with _find("_C._DisableFuncTorch", contextlib.nullcontext)():
        return tensor.detach().clone().numpy(force=True).transpose(axes)


def would_fix_a_size(overload: Any, args: Iterable[Any]) -> bool:
    """Whether a traced size, which is a tensor, meets a number in the schema of an operator."""
    pairs = zip(overload._schema.arguments, args, strict=False)
    return any(isinstance(arg, Tensor) and "Tensor" not in str(to.type) for to, arg in pairs)


def detach_flat_weights(module: Any) -> None:
    """Torch's recurrent layers list their weights, and `deepcopy` refuses one that is computed."""
    module._flat_weights = [
        weight if weight is None or weight.is_leaf else weight.detach()
        for weight in module._flat_weights
    ]


class OpenModule(torch.nn.Module):
    """A module with a way into the private parts of calling and moving one."""

    def _has_backward_hooks(self) -> bool:
        own = self._backward_hooks or self._backward_pre_hooks
        return bool(own or _GLOBAL_HOOKS or _GLOBAL_PRE_HOOKS)

    def _full_backward_hooks(self) -> tuple[list[Any], list[Any]]:
        """The hooks and the pre-hooks."""
        return self._get_backward_hooks()[0], self._get_backward_pre_hooks()

    def _call_without_backward_hooks(self, *args: Any, **kwargs: Any) -> Any:
        token = _hooked.set(self)
        try:
            return torch.nn.Module.__call__(self, *args, **kwargs)
        finally:
            _hooked.reset(token)

    def _get_backward_hooks(self) -> tuple[list[Any], list[Any]]:
        full, others = super()._get_backward_hooks()
        return [] if _hooked.get() is self else full, others

    def _get_backward_pre_hooks(self) -> list[Any]:
        return [] if _hooked.get() is self else super()._get_backward_pre_hooks()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # No `state_dict` would restore these buffers after `to_empty` or the meta device.
        before = {name: self._buffers.get(name) for name in self._non_persistent_buffers_set}
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self._buffers.get(name)
            if old is not None and new is not None and new is not old and not old.is_meta:
                self._buffers[name] = old.to(new.dtype) if new.is_meta else new.copy_(old)
        return self


def has_expanded_weights(module: torch.nn.Module) -> bool:
    """Whether torch is finding gradients per sample, with weights that only its functions take."""
    for weight in module._parameters.values():  # noqa: SIM110  (a generator would double the cost)
        if type(weight).__name__ == "ExpandedWeight":
            return True
    return False


def never_compiled(function: _Function, with_callees: bool = False) -> _Function:
    """Have Dynamo skip this function's frame, as it skips torch's own."""
    with contextlib.suppress(AttributeError, TypeError):
        frames = _find("_C._dynamo.eval_frame")
        skip, as_usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else as_usual)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def wrap_function_apply(wrapper: Callable[..., Any]) -> None:
    """Have each `autograd.Function` call `wrapper(function, apply, args, kwargs)`.

    It goes on the class below `Function`, since Dynamo knows `Function.apply` by its identity.
    """
    between, base = _find("autograd.function._SingleLevelFunction"), _find("_C._FunctionBase")
    if between is None or base is None:
        return
    own = vars(between).get("apply", vars(base)["apply"])

    @never_compiled
    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(function, own.__get__(None, function), args, kwargs)

    between.apply = classmethod(apply)


def teach_dynamo(kind: type, reason: str) -> None:
    """Wrap the three steps in which Dynamo would mistake an instance of `kind`, or give up.

    This runs in the first trace, which may have passed such a step, and starts over.
    """

    def is_ours(arg: Any) -> bool:
        try:
            return issubclass(arg.python_type(), kind)
        except NotImplementedError:  # its type is unknown
            return False

    def call_apply(own: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """It would see no gradient for an `autograd.Function`, and trace only `forward`."""
        if torch.is_grad_enabled() and any(map(is_ours, (*args, *kwargs.values()))):
            torch._dynamo.exc.unimplemented(
                gb_type=reason, context="", explanation=reason, hints=[]
            )
        return own(self, tx, args, kwargs)

    def call_function(own: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """It looks for no method for `~` and `@`, and would pass `a @ t` on as `t @ a`."""
        if self.fn in _UNTRACED_OPERATORS and is_ours(args[0]):
            return args[0].call_method(tx, _UNTRACED_OPERATORS[self.fn], list(args[1:]), kwargs)
        return own(self, tx, args, kwargs)

    def flatten(own: Any, args: Any) -> list[Any]:
        """It looks for `__torch_function__` in lists, but not in tuples."""
        leaves, tuple_type = own(args), torch._dynamo.variables.TupleVariable
        tuples = [it for it in leaves if it.is_realized() and isinstance(it, tuple_type)]
        return leaves + [item for it in tuples for item in it.items if is_ours(item)]

    are_new = [
        _wrap("_dynamo.variables.misc.AutogradFunctionVariable", "call_apply", call_apply),
        _wrap("_dynamo.variables.builtin.BuiltinVariable", "call_function", call_function),
        _wrap("_dynamo.variables.torch_function", "_flatten_vts", flatten),
    ]
    if any(are_new) and _find("_guards.TracingContext.try_get", bool)():
        raise torch._dynamo.exc.RestartAnalysis(restart_reason=reason)


def _wrap(owner: str, name: str, wrapper: Callable[..., Any]) -> bool:
    """Put `wrapper(own, ...)` in a function's place, unless it is missing or that has been done."""
    if (own := _find(f"{owner}.{name}")) is None or own.__module__ == __name__:
        return False
    setattr(_find(owner), name, lambda *args, **kwargs: wrapper(own, *args, **kwargs))
    return True


def modules_of_compiler() -> dict[str, Any]:
    """Those that nopad looks for. The compiler has loaded them all."""
    return {it: import_module(it) for it in ("torch", "torch._dynamo", "torch.fx", "torch.onnx")}


def is_dynamo_sorting(frame: FrameType) -> bool:
    """Whether this is where Dynamo tells the kinds of objects apart."""
    return frame.f_globals.get("__name__") == "torch._dynamo.utils"


def watch_data_parallel(see: Callable[[object], None]) -> None:
    """Show `see` each item but a tensor that `DataParallel` is about to scatter or gather."""
    walks = _find("nn.parallel.scatter_gather")
    if (own := getattr(walks, "_is_namedtuple", None)) is None:
        return

    @never_compiled
    def is_namedtuple(item: object) -> bool:
        see(item)
        return own(item)

    walks._is_namedtuple = is_namedtuple


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _FAKE)


def assert_in_graph(holds: Tensor, message: str) -> None:
    """A check of contents that a compiled graph keeps, and makes each time that it runs."""
    torch._assert_async(holds, message)


def assume_equal(size: Any, other: Any) -> None:
    torch._check(size == other)


def ragged_axis(nested: Any) -> int:
    if hasattr(nested, "_ragged_idx"):
        return nested._ragged_idx
    return [isinstance(size, int) for size in nested.shape].index(False)


def stored_indices(coo: Tensor) -> Tensor:
    """The indices as they are. `indices()` needs coalescing, which trusts them."""
    return coo._indices()


def register_container(
    kind: type, name: str, fields: tuple[str, ...], build: Callable[..., Any]
) -> None:
    """Make `kind` safe to load, and a pytree of its `fields`, from which `build` makes one."""
    torch.serialization.add_safe_globals([kind])
    try:
        from torch.utils._pytree import GetAttrKey, register_pytree_node
    except ImportError:
        return

    def flatten(item: Any) -> tuple[list[Any], None]:
        return [getattr(item, field) for field in fields], None

    register_pytree_node(
        kind,
        flatten,
        lambda children, _: build(*children),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda item: (
            [(GetAttrKey(field), getattr(item, field)) for field in fields],
            None,
        ),
    )


def add_onnx_translation(target: Any, function: Callable[..., Any]) -> None:
    """Let the dynamo exporter translate an operator, even in an export that has begun.

    The public way is an argument of `torch.onnx.export`, which each caller would have to pass.
    """
    from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry

    if not _onnx_translations:
        own = ONNXRegistry.get_decomps
        ONNXRegistry.get_decomps = lambda self, target: (  # type: ignore[method-assign]
            own(self, target) or _onnx_translations.get(target, [])
        )
    _onnx_translations[target] = [OnnxDecompMeta(function, target, signature=None, is_custom=True)]
