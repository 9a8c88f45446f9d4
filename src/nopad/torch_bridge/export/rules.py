"""Hands an `Operator`'s ONNX rule to whichever of torch's two exporters is at work.

It waits for an export, since loading an exporter takes seconds.
"""

from typing import TYPE_CHECKING, Any

import torch

from nopad.torch_bridge import internals
from nopad.torch_bridge.modes import is_exporting

if TYPE_CHECKING:
    from nopad.ops.operator import Operator
    from nopad.torch_bridge.export.graph import Graph


def offer_rule(operator: "Operator", *, tracing: bool) -> None:
    if not is_exporting():
        return

    def rule(graph: "Graph", *args: Any) -> Any:
        if operator.onnx is None:
            raise NotImplementedError(
                f"nopad: {operator.name} cannot be exported to ONNX. Export the model up to that "
                "call, and make it outside. docs/deployment.md lists what can."
            )
        return operator.onnx(graph, *operator.from_plain(args))

    if tracing:
        from nopad.torch_bridge.export.tracing import register

        register(operator.name, operator.kinds, rule)
    else:
        from nopad.torch_bridge.export.dynamo import translation

        target = getattr(torch.ops.nopad, operator.name).default
        internals.add_onnx_translation(target, translation(rule))
