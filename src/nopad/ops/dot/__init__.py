"""Matrix products of dense, CSR and row-sparse operands, and conversion between those."""

from nopad.ops.dot.api import dot, to_format

__all__ = ["dot", "to_format"]
