"""Look-ups along an axis, with dense or row-sparse gradients."""

from nopad.ops.take.api import take

__all__ = ["take"]
