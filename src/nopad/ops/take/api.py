"""`take`: its meaning, and the checks of shapes and dtypes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from nopad.ops.prepared import prepared
from nopad.ops.rows.api import take_rows
from nopad.ops.rows.cpu.indices import resolve
from nopad.ops.rows.definitions import TAKE
from nopad.tensors.arrays import Array, ArrayLike, ArrayT, Host, HostArray, is_torch, to_host
from nopad.tensors.checks import (
    as_array,
    as_int,
    as_integers,
    check_choice,
    check_shape,
    on_one_device,
)
from nopad.tensors.ragged import Ragged, with_result
from nopad.tensors.sparse.csr import Csr
from nopad.tensors.sparse.formats import SciPyMatrix, is_sparse, pack, unpack
from nopad.torch_bridge.forms import uncompiled

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from torch import Tensor

_MODES = ("raise", "clip", "wrap")


class _Options(TypedDict, total=False):
    mode: str
    sparse_grad: bool


@overload
def take(
    a: "Tensor", indices: ArrayLike, axis: int = 0, **options: Unpack[_Options]
) -> "Tensor": ...
@overload
def take(
    a: ArrayT, indices: Ragged, axis: int = 0, **options: Unpack[_Options]
) -> Ragged[ArrayT]: ...
@overload
def take(a: Host, indices: ArrayLike, axis: int = 0, **options: Unpack[_Options]) -> HostArray: ...
@overload
def take(
    a: Sequence[Any], indices: Ragged, axis: int = 0, **options: Unpack[_Options]
) -> Ragged[HostArray]: ...
@overload
def take(a: Array, indices: ArrayLike, axis: int = 0, **options: Unpack[_Options]) -> Array: ...
@overload
def take(
    a: SciPyMatrix, indices: ArrayLike, axis: int = 0, **options: Unpack[_Options]
) -> "csr_array": ...
def take(
    a: Any,
    indices: ArrayLike | Ragged,
    axis: int = 0,
    *,
    mode: str = "raise",
    sparse_grad: bool = False,
) -> Any:
    """Pick entries along an axis, as `numpy.take` does.

    Args:
        a: An array of any numeric or bool dtype, or a sparse matrix whose rows to pick.
        indices: Integers of any shape, or a `Ragged` of them for axis 0. A sparse `a` takes a
            vector.
        axis: The axis of `a`, of size K. A negative one counts from the end.
        mode: "raise" accepts `[-K, K)`, so -1 is the last. "clip" clamps to `[0, K - 1]`, so -1 is
            the first. "wrap" takes the remainder by K.
        sparse_grad: Give the tensor `a` a row-sparse gradient, for axis 0. Either kind of gradient
            adds up repeats in a fixed order.

    Returns:
        `a.shape[:axis] + indices.shape + a.shape[axis + 1 :]`, in the dtype of `a`. It is a
        `Ragged` if `indices` is, and CSR if `a` is sparse.

    Raises:
        IndexError: If an index is out of range, or the axis is empty.

    Example:
        >>> take([[1, 2], [3, 4], [5, 6]], [-1, 0]).tolist()
        [[5, 6], [1, 2]]
    """
    if is_sparse(a):
        return _take_sparse_rows(a, indices, axis, mode)
    rows = _take(a, indices, axis, mode, sparse_grad)
    return with_result(indices, rows) if isinstance(indices, Ragged) else rows


@prepared(TAKE)
def _take(a: Any, indices: Any, axis: int, mode: str, sparse_grad: bool) -> tuple[Any, ...]:
    check_choice("take", "mode", mode, _MODES)
    a = as_array("take", "a", a)
    axis = _as_axis(axis, a.ndim)
    if axis and (sparse_grad or isinstance(indices, Ragged)):
        needs = "sparse_grad=True" if sparse_grad else "a Ragged of indices"
        raise ValueError(f"take: {needs} needs axis 0, but axis is {axis}. Move that axis first.")
    indices = indices.values if isinstance(indices, Ragged) else indices
    indices = as_integers("take", "indices", indices)
    a, indices = on_one_device("take", a=a, indices=indices).values()
    return a, indices, axis, mode, bool(sparse_grad), None, False


@uncompiled
def _take_sparse_rows(a: Any, indices: Any, axis: Any, mode: str) -> Any:
    check_choice("take", "mode", mode, _MODES)
    matrix = unpack("take", "a", a)
    if not isinstance(matrix, Csr):
        raise TypeError("take: a must be dense or CSR, but is row-sparse. Use nopad.to_format.")
    if _as_axis(axis, 2):
        raise ValueError(
            f"take: a is sparse, so axis must be 0, but is {axis}. Take rows of its transpose."
        )
    if is_torch(a) and is_torch(indices):
        on_one_device("take", a=a, indices=indices)
    indices = to_host(as_integers("take", "indices", indices))
    check_shape("take", "indices", indices, "rows")
    return pack(take_rows(matrix, resolve(indices, matrix.shape[0], mode)), a)


def _as_axis(axis: Any, rank: int) -> int:
    axis = as_int("take", "axis", axis)
    if not -rank <= axis < rank:
        raise ValueError(
            f"take: axis is {axis}, but a has {rank} axes, so it must be in [{-rank}, {rank})."
        )
    return axis % rank
