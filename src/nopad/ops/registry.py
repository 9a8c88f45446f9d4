"""What an `Operator` needs for tensors: `torch.ops.nopad.*`, autograd, and views for NumPy.

A registered operator written in Python costs tens of microseconds each way, as long as a small
batch takes. So plain tensors reach the same functions through one `autograd.Function` instead.
"""

import hashlib
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nopad.cpu.compiler.target import VECTOR_BITS
from nopad.gpu.routing import on_gpu
from nopad.ops import UNREGISTERED, portable
from nopad.ops.exporting import offer_rule
from nopad.tensors import torch_internals
from nopad.tensors.arrays import check_room, to_host, to_torch
from nopad.tensors.ragged import Ragged, register_with_torch
from nopad.tensors.shape import Shape

if TYPE_CHECKING:
    from nopad.ops.operator import Operator

# `custom_op` would import Dynamo on its first call, which takes seconds.
_LIBRARY = torch.library.Library("nopad", "FRAGMENT")
# A replayed CUDA graph would keep the recorded batch's offsets, which are read on the host.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe

_registering = threading.Lock()

# NumPy lacks these dtypes, and converting a whole table would cost far more than a look-up.
COPIED_AS = {torch.bfloat16: torch.int16, torch.complex32: torch.int32} | {
    getattr(torch, name): torch.int8 for name in dir(torch) if name.startswith("float8_")
}

_WITHOUT_CUDNN = "by cuDNN. Run forward under torch.backends.cudnn.flags(enabled=False)."
_HAS_TRITON = find_spec("triton") is not None


def _name_build() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*root.glob("cpu/**/*.py"), *root.glob("ops/**/*.py")]):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()[:12]}/{VECTOR_BITS}"


# Torch's compile caches are keyed on the graph alone, but hold what our shape rules and gradients
# gave. So each call in a graph names the build, in a last argument that nothing reads.
_BUILD = _name_build()

# Under `torch.jit.trace` a size is a tensor, so each check of a shape would warn.
warnings.filterwarnings(
    "ignore",
    "Converting a tensor to a Python (boolean|integer)",
    torch.jit.TracerWarning,
    r"nopad\.",
)

with_gradient: dict["Operator", Callable[..., Any]] = {}
"""For each differentiable operator, `(args, *arrays_in(args))` runs it and records the call."""


def is_ordinary(operator: "Operator", tensors: Sequence[Any]) -> bool:
    """Whether a back end can take the tensors directly."""
    serves_gpu = _HAS_TRITON and operator.gpu is not None
    return (
        not torch.compiler.is_compiling()
        and torch_internals.are_plain(tensors)
        and not torch_internals.in_forward_mode()
        and (serves_gpu or not tensors or not on_gpu(tensors[operator.lead]))
    )


def _has_back_end(operator: "Operator", lead: Tensor) -> bool:
    if on_gpu(lead):
        return _HAS_TRITON and (operator.gpu is not None or operator.portable is None)
    return lead.is_cpu or lead.is_meta


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def dispatch(operator: "Operator", args: Sequence[Any]) -> Any:
    """Take the portable form if need be. Else call the registered operator, with plain values."""
    tensors = operator.arrays_in(args)
    if (tensors and not _has_back_end(operator, tensors[operator.lead])) or (
        operator.gradient is not None and torch_internals.is_transforming()
    ):
        return portable.run(operator, args)
    plain = list(args)
    for at, _, _ in operator.cuts:
        if isinstance(plain[at], (Ragged, Shape)):
            plain[at] = to_torch(plain[at].offsets)
    if operator.record is not None:
        plain = [*plain[:-1], *operator.record.to_plain(plain[-1])]
    overload = getattr(torch.ops.nopad, operator.name).default
    if (
        torch_internals.is_jit_tracing()
        and torch_internals.would_fix_a_size(overload, plain)
        and not torch.onnx.is_in_onnx_export()  # whose rules find the sizes for themselves
    ):
        raise RuntimeError(
            f"{operator.name}: torch.jit.trace would fix a size that depends on the batch. "
            "Use torch.export or torch.compile."
        )
    return overload(*plain, _BUILD)


def register_waiting() -> None:
    with _registering:  # two threads may be the first to use two families
        while UNREGISTERED:
            register(UNREGISTERED.pop())


def register(operator: "Operator") -> None:
    count = operator.schema.partition("->")[0].count(",") + 1

    def typed(args: Sequence[Any]) -> Sequence[Any]:
        args = args[:count]
        if (record := operator.record) is None:
            return args
        return *args[: -record.size], record.from_plain(*args[-record.size :])

    def run(*args: Any) -> Any:
        # Torch would take the missing rule for a derivative of zero.
        if operator.gradient is not None and torch_internals.in_forward_mode():
            raise RuntimeError(
                f"{operator.name}: a traced or exported graph has no forward-mode derivatives. "
                "Call the model itself."
            )
        offer_rule(operator, typed, tracing=True)
        return operator.run(operator.with_shapes(typed(args)), operator.arrays_in(args))

    def fake(*args: Any) -> Any:
        offer_rule(operator, typed, tracing=False)
        return operator.fake(*typed(args))

    schema = operator.schema.replace(") ->", ', str build="") ->')
    name = f"nopad::{_LIBRARY.define(schema, tags=_TAGS)}"
    for device in ("CPU", "CUDA") if operator.gpu else ("CPU",):
        _LIBRARY.impl(operator.name, run, device)
    torch.library.register_fake(name, fake, lib=_LIBRARY)
    if operator.gradient is not None:
        torch.library.register_autograd(
            name,
            lambda ctx, *upstream: _differentiate(operator, ctx, ctx.needs_input_grad, upstream),
            setup_context=lambda ctx, inputs, output: _save(
                operator, ctx, typed(inputs), operator.arrays_in(inputs), output
            ),
            lib=_LIBRARY,
        )
        with_gradient[operator] = _eager_function(operator)


def _eager_function(operator: "Operator") -> Callable[..., Any]:
    unneeded = [False] * operator.schema.count(",") + [False]

    def forward(ctx: Any, args: Sequence[Any], *tensors: Tensor) -> Any:
        output = operator.run(args, tensors)
        _save(operator, ctx, args, tensors, output)
        return output

    def backward(ctx: Any, *upstream: Any) -> Any:
        needs = operator.with_arrays(unneeded, ctx.needs_input_grad[1:])
        return None, *operator.arrays_in(_differentiate(operator, ctx, needs, upstream))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return torch_internals.direct_apply(type(operator.name, (torch.autograd.Function,), methods))


def _save(
    operator: Any, ctx: Any, inputs: Sequence[Any], arrays: Sequence[Any], output: Any
) -> None:
    save, _, results, is_linear = operator.gradient
    if isinstance(output, tuple):
        ctx.mark_non_differentiable(*output[results:])
        ctx.set_materialize_grads(False)  # or torch would fill a whole tape with zeros
    tensors = list(save(inputs, output))
    ctx.others = others = {}
    for at, item in enumerate(tensors):
        if not isinstance(item, Tensor):
            others[at], tensors[at] = item, None
    ctx.count = len(tensors)
    # The portable form needs the inputs. Saving them would forbid edits in place, which only it
    # minds. Saved-tensor hooks allow edits, and must see all that is held.
    if is_linear is not None and is_linear(inputs):
        ctx.inputs, ctx.versions, ctx.first = inputs[1:], None, (inputs[0].shape, inputs[0].dtype)
    elif torch_internals.has_saved_tensor_hooks():
        known = {id(tensor): at for at, tensor in enumerate(tensors)}
        tensors += [array for array in arrays if id(array) not in known]
        known = {id(tensor): at for at, tensor in enumerate(tensors)}
        ctx.inputs = operator.with_arrays(inputs, [known[id(array)] for array in arrays])
        ctx.versions = ctx.first = None
    else:
        ctx.inputs, ctx.versions = inputs, torch_internals.versions(arrays)
    ctx.save_for_backward(*tensors)


def _inputs(operator: Any, ctx: Any, saved: Sequence[Any], upstream: Any) -> Sequence[Any]:
    """The arguments of the call that `_save` recorded."""
    if ctx.inputs is None:
        raise RuntimeError(f"{operator.name}: the graph has been freed. Pass retain_graph=True.")
    if ctx.versions is not None:
        if ctx.versions != torch_internals.versions(operator.arrays_in(ctx.inputs)):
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


def _differentiate(operator: Any, ctx: Any, needs: Any, upstream: Any) -> tuple[Any, ...]:
    _, backward, results, _ = operator.gradient
    upstream, is_used = list(upstream[:results]), False
    for at, gradient in enumerate(upstream):
        if gradient is not None:
            is_used = True
            if gradient.is_sparse:  # a look-up in the result with `sparse=True` sends this back
                upstream[at] = gradient.to_dense()
    saved = list(ctx.saved_tensors)
    found: Sequence[Any] = ()
    gradients = []
    if is_used and (torch.is_grad_enabled() or torch_internals.is_transforming()):
        inputs = _inputs(operator, ctx, saved, upstream[0])
        found = portable.differentiate(operator, inputs, needs, upstream)
    elif is_used:
        del saved[ctx.count :]
        for at, item in ctx.others.items():
            saved[at] = item
        found = backward(saved, needs, *upstream)
    if not torch_internals.keeps_graph():
        ctx.inputs = None
    for need, gradient in itertools.zip_longest(needs, found):
        if type(need) is list:
            gradient = gradient or [None] * len(need)
        gradients.append(gradient if need else None)
    return tuple(gradients)


def refuse_second_derivative(op: str, remedy: str = _WITHOUT_CUDNN) -> None:
    # `once_differentiable` can miss this, and the second derivative is then silently wrong.
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op}: second derivatives are not supported {remedy}")


def dense(tensors: Sequence[Any], strided: int) -> list[Any]:
    """Detach the tensors, and make all but the first `strided` contiguous."""
    return [
        None
        if tensor is None
        else tensor.detach()
        if at < strided
        else tensor.detach().contiguous()
        for at, tensor in enumerate(tensors)
    ]


def to_arrays(tensors: Sequence[Any], strided: int) -> list[Any]:
    """View the tensors from NumPy, all but the first `strided` as C-contiguous arrays."""
    arrays: list[Any] = []
    for tensor in tensors:
        array = None if tensor is None else torch_internals.view(tensor)
        if array is not None and not array.flags.carray and len(arrays) >= strided:
            check_room(array.shape, array)
            # Torch makes the copy: it is threaded, and fills a broadcast gradient faster.
            array = to_host(torch_internals.view(tensor.contiguous()))
        arrays.append(array)
    return arrays


def to_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return type(value)(map(torch.from_numpy, value))


register_with_torch()
register_waiting()
