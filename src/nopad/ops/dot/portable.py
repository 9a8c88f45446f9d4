"""The product of a compressed and a dense matrix in plain torch operations."""

from torch import Tensor

from nopad.tensors.arrays import like, to_host
from nopad.tensors.sparse.csr import checked_pattern


def multiply(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    dense: Tensor,
    rows: int,
    by_column: bool,
    on_right: bool,
) -> Tensor:
    dense, across = dense.T if on_right else dense, to_host(indices)
    csr = checked_pattern(to_host(indptr), across, across, (rows, len(dense)), by_column)
    row, column = (like(at.copy(), dense) for at in csr.coordinates())
    terms = values[:, None] * dense[column]
    product = terms.new_zeros(rows, dense.shape[1]).index_add(0, row, terms)
    return product.T if on_right else product
