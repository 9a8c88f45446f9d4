"""ONNX files, as a flat graph and its constants."""
