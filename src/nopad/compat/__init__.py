"""MXNet's and Paddle's operators under their original names, for NumPy and torch."""

from nopad.compat import mxnet, paddle

__all__ = ["mxnet", "paddle"]
