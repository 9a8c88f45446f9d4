"""Hands an `Operator`'s ONNX rule to whichever of torch's two exporters is at work.

It waits for an export, since loading an exporter takes seconds.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from nopad.tensors import torch_internals
from nopad.tensors.arrays import is_exporting


def offer_rule(operator: Any, typed: Callable[..., Any], *, tracing: bool) -> None:
    """`typed` turns the arguments of the schema into those of a back end."""
    if not is_exporting():
        return

    def rule(graph: Any, *args: Any) -> Any:
        if operator.onnx is None:
            raise NotImplementedError(
                f"nopad: {operator.name} cannot be exported to ONNX. Export the model up to that "
                "call, and make it outside. docs/deployment.md lists what can."
            )
        return pkgutil.resolve_name(operator.onnx)(graph, *typed(args))

    if tracing:
        from nopad.torch_bridge.export.tracing import register

        register(operator.name, operator.kinds, rule)
    else:
        from nopad.torch_bridge.export.dynamo import translation

        target = getattr(torch.ops.nopad, operator.name).default
        torch_internals.add_onnx_translation(target, translation(rule))
