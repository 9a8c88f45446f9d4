"""Which of torch's tools is at work. The rest of nopad never asks: it uses `forms`."""

import numpy as np

from nopad import torch_bridge as bridge


def is_compiling() -> bool:
    """Whether `torch.compile` or `torch.export` is at work."""
    torch = bridge.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        return False
    if torch.compiler.is_dynamo_compiling():
        import nopad.torch_bridge.compiling  # noqa: F401
    return True


def is_jit_tracing() -> bool:
    """Whether `torch.jit.trace` is at work. Sizes are then tensors."""
    return (torch := bridge.modules.get("torch")) is not None and torch.jit.is_tracing()


def is_exporting() -> bool:
    """Whether either of `torch.onnx.export`'s exporters is at work."""
    return "torch.onnx" in bridge.modules and bridge.modules["torch"].onnx.is_in_onnx_export()


def is_traced(value: object) -> bool:
    """Whether `value` is a tensor with no contents, or with only those of an example."""
    torch = bridge.modules.get("torch")
    if torch is None or type(value) is np.ndarray or not isinstance(value, torch.Tensor):
        return False
    if is_compiling() or torch.jit.is_tracing():
        return True
    return type(value) is not torch.Tensor and bridge.internals.is_fake(value)
