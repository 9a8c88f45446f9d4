"""The methods and properties that make a `Ragged` an array."""

import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, cast, overload

from nopad.array import indexing, items, moves, rows
from nopad.array.rules import Function
from nopad.array.table import RULES, apply
from nopad.tensors.arrays import Array, ArrayT, HostArray, dtype_name, is_torch, like
from nopad.tensors.ragged import Ragged, with_rows
from nopad.torch_bridge.forms import is_asked_for_batch_size

if TYPE_CHECKING:
    from nopad.array.signatures import Dense, Gathers, Keeps, Parts, Picks, Reduces

_BY_RULE = object()  # stands for the values' own method of that name, called by its rule
_KEEPS, _PARTS, _DENSE = cast("tuple[Keeps, Parts, Dense]", [_BY_RULE] * 3)
_REDUCES, _PICKS, _GATHERS = cast("tuple[Reduces, Picks, Gathers]", [_BY_RULE] * 3)


class _Methods:
    add = sub = mul = div = neg = pow = sqrt = rsqrt = square = reciprocal = abs = sign = _KEEPS
    exp = expm1 = log = log1p = log2 = log10 = sin = cos = tanh = sigmoid = relu = erf = _KEEPS
    floor = ceil = round = clip = clamp = clamp_min = clamp_max = nan_to_num = lerp = _KEEPS
    eq = ne = lt = le = gt = ge = isnan = isinf = isfinite = maximum = minimum = _KEEPS
    logical_not = logical_and = logical_or = masked_fill = where = matmul = expand_as = _KEEPS
    astype = type_as = float = double = half = bfloat16 = long = int = bool = cpu = cuda = _KEEPS
    detach = clone = copy = contiguous = requires_grad_ = _KEEPS
    softmax = log_softmax = cumsum = cumprod = flip = roll = argsort = norm = _KEEPS
    reshape = view = flatten = unflatten = squeeze = unsqueeze = transpose = swapaxes = _KEEPS
    repeat_interleave = _KEEPS
    split = chunk = unbind = topk = _PARTS
    sum = mean = prod = std = var = logsumexp = any = all = count_nonzero = _REDUCES
    amax = amin = argmax = argmin = _REDUCES
    max = min = _PICKS
    gather = _GATHERS
    new_zeros = new_ones = new_full = new_empty = new_tensor = _DENSE


class ArrayMembers(_Methods, Generic[ArrayT]):
    """In each of these, `self` is a `Ragged`."""

    @property
    def sequence_ids(self: Any) -> Ragged[ArrayT]:
        """For each row, the index of its innermost sequence."""
        return with_rows(self, like(rows.sequence_ids(self), self.values))

    @property
    def positions(self: Any) -> Ragged[ArrayT]:
        """For each row, its step within its innermost sequence."""
        return with_rows(self, like(rows.positions(self), self.values))

    @property
    def requires_grad(self: Any) -> bool:
        """Whether the values do."""
        return is_torch(self.values) and self.values.requires_grad

    @requires_grad.setter
    def requires_grad(self: Any, wanted: bool) -> None:
        self.values.requires_grad = wanted

    @property
    def grad(self: Any) -> Ragged[ArrayT] | None:
        """The gradient of the values, if they hold one."""
        grad = getattr(self.values, "grad", None)
        return None if grad is None else with_rows(self, grad)

    @property
    def is_cuda(self: Any) -> bool:
        """Whether the values are on a GPU."""
        return is_torch(self.values) and self.values.is_cuda

    def is_floating_point(self: Any) -> bool:
        """Whether the values are floats."""
        return "float" in dtype_name(self.values)

    def numel(self: Any) -> int:
        """The number of elements in all rows."""
        return math.prod(self.values.shape)

    def element_size(self: Any) -> int:
        """The bytes of one element."""
        return self.values.itemsize

    def numpy(self: Any, *, force: bool = False) -> Ragged[HostArray]:
        """The same batch with NumPy values, as `torch.Tensor.numpy` gives them."""
        return self.with_values(self.values.numpy(force=force)) if is_torch(self.values) else self

    def to_list(self: Any) -> list[ArrayT | Any]:
        """The outermost items, as views: arrays, or `Ragged` with one level fewer."""
        return items.listed(self)

    def tolist(self: Any) -> list[Any]:
        """Nested lists of Python numbers."""
        return [item.tolist() for item in self.to_list()]

    def group_by(self: Any, ids: Ragged[Any]) -> Ragged[ArrayT]:
        """Add an inner level: each run of equal `ids` within a sequence becomes a sequence.

        Example:
            >>> pieces = Ragged.from_list([[1, 2, 3], [4]])
            >>> pieces.group_by(pieces.with_values([0, 0, 1, 1])).tolist()
            [[[1, 2], [3]], [[4]]]
        """
        return moves.group_by(self, ids)

    def __iter__(self: Any) -> Iterator[ArrayT | Any]:
        return iter([self.lod[0][1:]]) if is_asked_for_batch_size() else items.one_by_one(self)

    def __reversed__(self: Any) -> Iterator[ArrayT | Any]:
        return reversed(items.listed(self))

    @overload
    def __getitem__(
        self, key: slice | EllipsisType | Ragged[Any] | list[Any]
    ) -> Ragged[ArrayT]: ...
    @overload
    def __getitem__(self, key: tuple[slice, int]) -> ArrayT: ...
    @overload
    def __getitem__(self, key: tuple[slice | EllipsisType | None, ...]) -> Ragged[ArrayT]: ...
    @overload
    def __getitem__(self, key: Array | Sequence[Any]) -> Ragged[ArrayT] | Any: ...
    @overload
    def __getitem__(self, key: SupportsIndex) -> ArrayT | Any: ...
    def __getitem__(self: Any, key: Any) -> Any:
        """Select items; by a tuple, slice each sequence or the features; by a mask, keep rows."""
        return indexing.get(self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        """Write to the values, in place. The lengths never change."""
        indexing.assign(self, key, value)


def members_of(kind: type) -> dict[str, Any]:
    """All that `kind` adds to an object, ready to be added to `Ragged`."""
    bases = [base for base in reversed(kind.__mro__) if base not in (Generic, object)]
    members = {name: it for base in bases for name, it in vars(base).items()}
    return {
        name: _method(name) if it is _BY_RULE else it
        for name, it in members.items()
        if it is _BY_RULE or (hasattr(it, "__get__") and name not in ("__dict__", "__weakref__"))
    }


def _method(op: str) -> Function:
    rule = RULES[op]

    def on_values(values: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(values, op)(*args, **kwargs)

    def method(self: Ragged, *args: Any, **kwargs: Any) -> Any:
        return apply(rule, op, on_values, (self, *args), kwargs)

    method.__name__ = method.__qualname__ = op
    return method
