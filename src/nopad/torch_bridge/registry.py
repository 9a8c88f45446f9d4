"""`torch.ops.nopad.*`, through which torch's tools see the operators."""

import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nopad.torch_bridge import OPERATORS, eager, internals, portable
from nopad.torch_bridge.export.rules import offer_rule
from nopad.torch_bridge.forms import uncompiled
from nopad.torch_bridge.modes import is_compiling, is_exporting, is_jit_tracing

if TYPE_CHECKING:
    from nopad.ops.operator import Operator

# `custom_op` would import Dynamo on its first call, which takes seconds.
_LIBRARY = torch.library.Library("nopad", "FRAGMENT")
# A replayed CUDA graph would keep the recorded batch's offsets, which are read on the host.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe


def _name_source() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*root.glob("cpu/**/*.py"), *root.glob("ops/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


# Torch's compile caches are keyed on the graph alone, but hold what our shape rules and gradients
# gave. So each call in a graph names the build, in a last argument that nothing reads.
_SOURCE = _name_source()

# Under `torch.jit.trace` a size is a tensor, so each check of a shape would warn.
warnings.filterwarnings(
    "ignore",
    "Converting a tensor to a Python (boolean|integer)",
    torch.jit.TracerWarning,
    r"nopad\.",
)


def dispatch(operator: "Operator", args: Sequence[Any]) -> Any:
    """Take the portable form if need be. Else call the registered operator, with plain values."""
    tensors, gradient = operator.arrays_in(args), operator.gradient
    if not operator.has_back_end(tensors) or (gradient is not None and internals.is_transforming()):
        return portable.run(operator, args)
    is_sparse = gradient is not None and gradient.is_sparse is not None and gradient.is_sparse(args)
    if is_sparse and is_compiling() and eager.needs_gradient(tensors):
        return _between_graphs(operator, args)  # a graph cannot return a sparse gradient
    plain, overload = operator.to_plain(args), getattr(torch.ops.nopad, operator.name).default
    # The rules for ONNX find the sizes for themselves.
    if is_jit_tracing() and internals.would_fix_a_size(overload, plain) and not is_exporting():
        raise RuntimeError(
            f"{operator.name}: torch.jit.trace would fix a size that depends on the batch. "
            "Use torch.export or torch.compile."
        )
    return overload(*plain, f"{_SOURCE}/{operator.vector_bits}")


@uncompiled
def _between_graphs(operator: "Operator", args: Sequence[Any]) -> Any:
    if operator.borrow(operator.arrays_in(args)) is not None:
        return operator(*args)
    return getattr(torch.ops.nopad, operator.name).default(*operator.to_plain(args))


def _register(operator: "Operator") -> None:
    @uncompiled  # after a graph break at the operator, the compiler would follow it in here
    def run(*args: Any) -> Any:
        # Torch would take the missing rule for a derivative of zero.
        if operator.gradient is not None and internals.in_forward_mode():
            raise RuntimeError(
                f"{operator.name}: a traced or exported graph has no forward-mode derivatives. "
                "Call the model itself."
            )
        offer_rule(operator, tracing=True)
        tensors = operator.arrays_in(args)
        return operator.run(operator.with_shapes(operator.from_plain(args)), tensors)

    @uncompiled
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        eager.save(operator, ctx, operator.from_plain(inputs), operator.arrays_in(inputs), output)

    def fake(*args: Any) -> Any:
        offer_rule(operator, tracing=False)
        return operator.fake(*operator.from_plain(args))

    schema = operator.schema.replace(") ->", ', str build="") ->')
    name = f"nopad::{_LIBRARY.define(schema, tags=_TAGS)}"
    for device in ("CPU", "CUDA") if operator.gpu else ("CPU",):
        _LIBRARY.impl(operator.name, run, device)
    torch.library.register_fake(name, fake, lib=_LIBRARY)
    if operator.gradient is not None:
        torch.library.register_autograd(
            name,
            lambda ctx, *d_out: eager.differentiate(operator, ctx, ctx.needs_input_grad, d_out),
            setup_context=save,
            lib=_LIBRARY,
        )


OPERATORS.serve(_register)
