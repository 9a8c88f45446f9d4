"""`dot` and `to_format`: shapes, dtypes, and which entries a result stores."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from nopad.ops.dot import storage
from nopad.ops.dot.product import multiply
from nopad.ops.dot.storage import Block
from nopad.ops.rows.api import look_up
from nopad.tensors.arrays import Array, Host, HostArray, astype, dtype_name, is_torch
from nopad.tensors.checks import WORKING_DTYPES, as_floats, check_choice, in_dtype_of
from nopad.tensors.sparse.csr import Csr
from nopad.tensors.sparse.formats import SciPyMatrix, is_sparse, pack, unpack
from nopad.tensors.sparse.row_sparse import RowSparse
from nopad.torch_bridge.forms import uncompiled

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from torch import Tensor

_FORMATS = ("dense", "csr", "row_sparse")
_OnHost = Host | SciPyMatrix | RowSparse


class _Options(TypedDict, total=False):
    transpose_a: bool
    transpose_b: bool
    sparse_grad: bool


@overload
def dot(
    a: "Tensor",
    b: "Tensor | _OnHost",
    *,
    out_format: str | None = None,
    **options: Unpack[_Options],
) -> "Tensor": ...
@overload
def dot(
    a: _OnHost, b: "Tensor", *, out_format: str | None = None, **options: Unpack[_Options]
) -> "Tensor": ...
@overload
def dot(
    a: _OnHost, b: _OnHost, *, out_format: Literal["row_sparse"], **options: Unpack[_Options]
) -> RowSparse: ...
@overload
def dot(
    a: Host | RowSparse,
    b: _OnHost,
    *,
    out_format: Literal["dense"] | None = None,
    **options: Unpack[_Options],
) -> HostArray: ...
@overload
def dot(
    a: _OnHost,
    b: Host | RowSparse,
    *,
    out_format: Literal["dense"] | None = None,
    **options: Unpack[_Options],
) -> HostArray: ...
@overload
def dot(
    a: _OnHost, b: _OnHost, *, out_format: str | None = None, **options: Unpack[_Options]
) -> "csr_array": ...
@overload
def dot(
    a: Array, b: Array, *, out_format: str | None = None, **options: Unpack[_Options]
) -> Array: ...
def dot(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_format: str | None = None,
    sparse_grad: bool = False,
) -> Any:
    """Multiply two matrices, each dense, CSR or row-sparse. No sparse operand is made dense.

    Args:
        a: `(M, K)`, or a vector `(K,)`. CSC and COO matrices count as CSR.
        b: `(K, N)`, or a vector `(K,)`.
        transpose_a: `a` is `(K, M)`. A vector ignores this.
        transpose_b: `b` is `(N, K)`. A vector ignores this.
        out_format: "dense", "csr" or "row_sparse". The default is "csr" for two CSR operands, and
            "dense" otherwise.
        sparse_grad: With a CSR `a`, give the dense tensor `b` a row-sparse gradient.

    Returns:
        `(M, N)`, without the axis of a vector, in the dtype of the first float operand. A sparse
        result stores what is nonzero, with two exceptions, whose pattern ignores the values.
        Dense x CSR as "csr" stores, in every row, the columns in which `b` stores anything.
        CSR transposed x dense or row-sparse, as "row_sparse", stores the columns of `a` that have
        an entry in a stored row of `b`.

    Raises:
        ValueError: If the shapes do not match, or a sparse operand is malformed.
        MemoryError: If the result cannot fit in memory.

    Example:
        >>> b = to_format([[0.0, 3.0, 0.0], [0.0, 4.0, 0.0]], "csr")
        >>> product = dot([[1.0, 2.0], [0.0, 0.0]], b, out_format="csr")
        >>> product.indices.tolist(), product.data.tolist()
        ([1, 1], [11.0, 0.0])
    """
    if out_format is not None:
        check_choice("dot", "out_format", out_format, _FORMATS)
    all_dense = not (is_sparse(a) or is_sparse(b)) and out_format in (None, "dense")
    run = _dot if all_dense else _uncompiled_dot
    return run(a, b, bool(transpose_a), bool(transpose_b), out_format, bool(sparse_grad))


@uncompiled
def to_format(a: Any, out_format: str) -> Any:
    """Convert between "dense", "csr" and "row_sparse" storage, keeping the dtype.

    Another sparse format stores the nonzero entries, or the rows that hold one. The format that
    `a` already has keeps its stored zeros, and may share its memory. Only a matrix can be "csr".

    Example:
        >>> to_format([[0, 0], [1, 0], [0, 0]], "row_sparse").indices.tolist()
        [1]
    """
    check_choice("to_format", "out_format", out_format, _FORMATS)
    block = Block.of(unpack("to_format", "a", a))
    _check_rank("to_format", "a", block.shape, out_format)
    return pack(_convert(block, out_format, _format_of(block) == out_format), a)


def _dot(
    a: Any, b: Any, transpose_a: bool, transpose_b: bool, out_format: str | None, sparse_grad: bool
) -> Any:
    left, right = Block.of(unpack("dot", "a", a)), Block.of(unpack("dot", "b", b))
    left, right = _oriented("a", left, transpose_a), _oriented("b", right, transpose_b)
    if left.shape[-1] != right.shape[0]:
        raise ValueError(
            f"dot: a has shape {left.shape}{' once transposed' * transpose_a}, and b has shape "
            f"{right.shape}{' once transposed' * transpose_b}, but the inner sizes "
            f"{left.shape[-1]} and {right.shape[0]} must be equal. Check the transposes."
        )
    formats = _format_of(left), _format_of(right)
    out_format = out_format or ("csr" if formats == ("csr", "csr") else "dense")
    _check_rank("dot", "the product", left.shape[:-1] + right.shape[1:], out_format)
    if sparse_grad:
        if formats != ("csr", "dense") or transpose_b:
            raise ValueError(
                "dot: sparse_grad=True needs a CSR a and a dense b that is not transposed, but a "
                f"is {formats[0]} and b is {formats[1]}{', transposed' * transpose_b}."
            )
        left, right = _with_sparse_gradient(left, right)

    left, right, lead = _in_one_dtype(left, right)
    result = _multiply_any_rank(left, right, out_format)
    result = result.with_values(in_dtype_of(result.values, lead))
    keep_zeros = not transpose_b and (*formats, transpose_a, out_format) in (
        ("dense", "csr", False, "csr"),
        ("csr", "dense", True, "row_sparse"),
        ("csr", "row_sparse", True, "row_sparse"),
    )
    return pack(_convert(result, out_format, keep_zeros), a, b)


_uncompiled_dot = uncompiled(_dot)


def _format_of(block: Block) -> str:
    if isinstance(block.core, Csr):
        return "csr"
    return "dense" if block.rows is None and block.columns is None else "row_sparse"


def _oriented(name: str, block: Block, transpose: bool) -> Block:
    if len(block.shape) not in (1, 2):
        raise ValueError(
            f"dot: {name} must be a matrix or a vector, but has shape {block.shape}. Reshape it."
        )
    return block.T if transpose and len(block.shape) == 2 else block


def _check_rank(op: str, name: str, shape: tuple[int, ...], out_format: str) -> None:
    if (out_format == "csr" and len(shape) != 2) or (out_format == "row_sparse" and not shape):
        needs = "a matrix" if out_format == "csr" else "rows"
        raise ValueError(
            f"{op}: out_format {out_format!r} needs {needs}, but {name} has shape {shape}."
        )


def _with_sparse_gradient(left: Block, right: Block) -> tuple[Block, Block]:
    """Look up the rows of `right` that the product reads, so that only those get a gradient."""
    if not (is_torch(right.values) and right.values.requires_grad):
        return left, right
    used, narrowed = storage.drop_empty_rows(left.core.T)
    return Block.of(narrowed.T), Block.of(look_up(right.core, used, sparse_grad=True))


def _in_one_dtype(left: Block, right: Block) -> tuple[Block, Block, Array]:
    """Return the operands in their working dtype, and the values whose dtype the result gets."""
    a, b = left.values, right.values
    # Counts and indicators are usual in a sparse matrix, so integers adopt the other's dtype.
    if _is_integral(a):
        a = astype(a, WORKING_DTYPES.get(dtype_name(b), "float64"))
        lead = a if _is_integral(b) else b
    else:
        lead = a
    a, b = as_floats("dot", a=a, b=astype(b, "uint8") if dtype_name(b) == "bool" else b)
    return left.with_values(a), right.with_values(b), lead


def _is_integral(values: Array) -> bool:
    return dtype_name(values).startswith(("int", "uint", "bool"))


def _multiply_any_rank(left: Block, right: Block, out_format: str) -> Block:
    """A vector acts as a matrix with an axis of size 1, which the result then loses."""
    result = multiply(
        _as_column(left).T if len(left.shape) == 1 else left,
        _as_column(right) if len(right.shape) == 1 else right,
        out_format,
    )
    if len(left.shape) == 1 == len(right.shape):
        return Block.of(storage.to_dense(result).reshape(()))
    if len(left.shape) == 2 == len(right.shape):
        return result
    column: Any = result.T if len(left.shape) == 1 else result
    return Block(column.core[:, 0], column.shape[:1], column.rows)


def _as_column(vector: Block) -> Block:
    return Block(vector.values[:, None], (*vector.shape, 1), vector.rows)


def _convert(block: Block, out_format: str, keep_zeros: bool) -> Any:
    if out_format == "dense":
        return storage.to_dense(block)
    return (storage.to_csr if out_format == "csr" else storage.to_row_sparse)(block, keep_zeros)
