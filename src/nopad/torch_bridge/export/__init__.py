"""What the operators' ONNX rules share, and their way into `torch.onnx.export`."""
