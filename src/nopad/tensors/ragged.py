"""`Ragged`: a dense array of rows, and the offsets that cut it into sequences."""

import gc
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import (
    Array,
    ArrayLike,
    ArrayT,
    HostArray,
    dtype_name,
    is_torch,
    to_host,
    to_torch,
)
from nopad.tensors.checks import as_array, as_integers
from nopad.tensors.convert import arrow, lists, nested as nested_tensors, packed as packing
from nopad.tensors.convert.padded import pad, pad_in_graph, unmask, unpad
from nopad.tensors.levels import (
    AT_FIRST_TENSOR,
    abridge,
    always_keep,
    beside,
    cut_at,
    cut_into,
    holds_levels,
    meet_torch,
)
from nopad.tensors.shape import Shape
from nopad.torch_bridge import BEFORE_COMPILING
from nopad.torch_bridge.forms import (
    announce_to_dynamo,
    followed,
    refuse_jit_trace,
    uncompiled,
    unless_exported,
    unless_in_dynamo,
)

if TYPE_CHECKING:
    from torch import Tensor

    from nopad.array.protocols import ArrayProtocols
else:
    ArrayProtocols = Generic  # `nopad.array` is built on the operators, and adds its members

_OtherT = TypeVar("_OtherT", bound=Array)


# DDP, FSDP and Lightning look for tensors in a dataclass, and in no other class of a user's.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class Ragged(ArrayProtocols[ArrayT]):
    """A batch of sequences of different lengths, stored end to end with no padding.

    It is also an array of shape `(sequences, None, ...)`: arithmetic, and the functions of NumPy
    and torch that treat all rows alike, give a `Ragged`. What would mix sequences raises.
    `nopad.array` adds these members, which follow the rules in docs/sequences.md.

    Args:
        values: `(rows, ...)`, a NumPy array or a torch tensor. It is never copied.
        *offsets: One vector per level, outermost first. Each rises from 0; the last ends at the
            number of rows, and any other at the number of sequences in the next. They are copied
            to int64 on the host: a CPU tensor beside a tensor, else a read-only array.

    Example:
        >>> import numpy as np
        >>> words = Ragged(np.array([5, 6, 7]), [0, 2, 2, 3])
        >>> len(words), words.lengths, words[0]
        (3, array([2, 0, 1]), array([5, 6]))
    """

    __module__ = "nopad"  # pickles name the public path, which never moves
    __slots__ = ("_lod", "_shape", "_values")
    _values: Any
    _lod: tuple[Any, ...] | None  # None for the one level of `_shape`: see `_parts`
    _shape: Shape | None  # None until the offsets can be read: see `shape_of`

    @overload
    def __init__(self, values: ArrayT, *offsets: ArrayLike) -> None: ...
    @overload
    def __init__(self: "Ragged[HostArray]", values: Sequence[Any], *offsets: ArrayLike) -> None: ...
    def __init__(
        self,
        values: Any = None,
        *offsets: Any,
        _values: Any = None,
        _lod: Any = None,
        _shape: Any = None,
    ) -> None:
        if _values is not None:  # from `dataclasses.replace`
            self._values, self._lod, self._shape = _values, _lod, _shape
            return
        if not offsets:
            raise TypeError("Ragged: offsets are missing. Pass them, or use Ragged.from_lengths.")
        if holds_levels(offsets[0]):
            raise TypeError("Ragged: each level is an argument of its own: Ragged(values, *lod).")
        values = _as_rows("Ragged", values)
        lod = [as_integers("Ragged", "offsets", followed(level, values)) for level in offsets]
        self._values, (self._lod, self._shape) = values, cut_at(values, lod)

    @overload
    @staticmethod
    def from_lengths(values: _OtherT, lengths: ArrayLike) -> "Ragged[_OtherT]": ...
    @overload
    @staticmethod
    def from_lengths(values: Sequence[Any], lengths: ArrayLike) -> "Ragged[HostArray]": ...
    @staticmethod
    def from_lengths(values: Any, lengths: Any) -> "Ragged":
        """Cut `values` into consecutive sequences of the given lengths."""
        ragged = object.__new__(Ragged)
        ragged._values = values = _as_rows("Ragged.from_lengths", values)
        ragged._lod, ragged._shape = cut_into(values, lengths)
        return ragged

    @staticmethod
    @uncompiled
    def from_list(arrays: Iterable[Any], *, levels: int | None = None) -> "Ragged":
        """Join `(length, ...)` arrays, a sequence each. A list of `Ragged` adds an outer level.

        Lists inside an item are its rows. To have them as sequences, pass `levels`.
        """
        values, (*outer, lengths) = lists.from_list(list(arrays), levels)
        inner = Ragged.from_lengths(values, lengths)
        lod = [plans.from_lengths(np.array(level, np.int64)) for level in outer]
        return trusted(values, [*lod, inner.offsets]) if lod else inner

    @overload
    @staticmethod
    def from_padded(
        padded: _OtherT, lengths: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> "Ragged[_OtherT]": ...
    @overload
    @staticmethod
    def from_padded(
        padded: Sequence[Any], lengths: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> "Ragged[HostArray]": ...
    @staticmethod
    def from_padded(padded: Any, lengths: Any = None, *, mask: Any = None) -> "Ragged":
        """Keep the first `lengths[i]` steps of `padded[i]`, or those where `mask[i]` is true.

        `padded` is `(batch, steps, ...)`, and `mask` is `(batch, steps)` booleans, or 0 and 1.
        """
        if (lengths is None) == (mask is None):
            raise TypeError("Ragged.from_padded: pass either lengths or mask=.")
        if mask is not None:
            return Ragged.from_lengths(*unmask(padded, mask))
        return _from_padded(padded, lengths)

    @staticmethod
    def from_arrow(array: Any) -> "Ragged[HostArray]":
        """View an Arrow list array, which may be sliced, chunked or nested, but has no nulls.

        Innermost lists of fixed size become the axes of a row. The values are read-only, and are
        copied only if they are boolean or span several chunks.
        """
        return trusted(*arrow.from_arrow(array))

    @staticmethod
    def from_nested(nested: Any) -> "Ragged[Tensor]":
        """View a jagged nested tensor; one with gaps between its sequences is copied."""
        return trusted(*nested_tensors.from_nested(nested))

    @staticmethod
    @uncompiled
    def from_packed(packed: Any) -> "Ragged[Tensor]":
        """Gather the sequences of a `PackedSequence`, in their order before packing."""
        return trusted(*packing.from_packed(packed))

    @property
    def values(self) -> ArrayT:
        """The rows of all sequences, end to end."""
        return self._values

    @property
    def lod(self) -> tuple[ArrayT, ...]:
        """The offsets of every level, outermost first."""
        lod, shape = _parts(self)
        return lod or (shape.as_tensor() if is_torch(self._values) else shape.offsets,)

    @property
    def offsets(self) -> ArrayT:
        """The innermost offsets, which count rows."""
        return self.lod[-1]

    @property
    def lengths(self) -> ArrayT:
        """The number of rows in each innermost sequence."""
        offsets = self.offsets
        return offsets[1:] - offsets[:-1]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The number of items, None for each level, and the shape of a row."""
        return (count_sequences(self, 0), *[None] * count_levels(self), *self._values.shape[1:])

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return count_levels(self) + self._values.ndim

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self._values.dtype

    @property
    def device(self) -> Any:
        """Where the values are."""
        return self._values.device

    @property
    def is_nested(self) -> bool:
        """False: it is no nested tensor. Torch's transformer layers ask."""
        return False

    def dim(self) -> int:
        """`ndim`, as torch's modules ask for it."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or one entry of it, as torch's modules ask for it."""
        return self.shape if dim is None else self.shape[dim]

    @overload
    def with_values(self, values: _OtherT) -> "Ragged[_OtherT]": ...
    @overload
    def with_values(self, values: Sequence[Any]) -> "Ragged[HostArray]": ...
    def with_values(self, values: Any) -> "Ragged":
        """The same sequences, holding other rows."""
        values = _as_rows("Ragged.with_values", values)
        if values.shape[0] != self._values.shape[0]:
            raise ValueError(
                f"Ragged.with_values: values has {values.shape[0]} rows, but the sequences cover "
                f"{self._values.shape[0]}. For other lengths, build a new Ragged."
            )
        return with_result(self, values)

    def with_lod(self, *offsets: ArrayLike) -> "Ragged[ArrayT]":
        """The same rows, cut by other offsets."""
        return Ragged(self._values, *offsets)

    @uncompiled
    def to_padded(self, pad_value: Any = 0, *, length: int | None = None) -> ArrayT:
        """Stack the innermost sequences as `(batch, length, ...)`; the longest sets the default.

        `pad_value` is one number, or anything that broadcasts to a row.
        """
        return _padded(self, pad_value, length)

    def to_arrow(self) -> Any:
        """View as a `pyarrow.LargeListArray`, with a fixed-size list for each axis of a row."""
        return arrow.to_arrow(self._values, self.lod)

    def to_nested(self) -> Any:
        """View one level of sequences as a jagged nested tensor."""
        _check_one_level("Ragged.to_nested", self, "a nested tensor")
        return nested_tensors.to_nested(self._values, self.offsets)

    @uncompiled
    def to_packed(self) -> Any:
        """Gather one level of sequences, none of them empty, into a `PackedSequence`."""
        _check_one_level("Ragged.to_packed", self, "a PackedSequence")
        return packing.to_packed(self._values, shape_of("Ragged.to_packed", "offsets", self))

    def pin_memory(self) -> "Ragged[Tensor]":
        """Copy the values to page-locked memory; `DataLoader(pin_memory=True)` calls this."""
        return self.with_values(to_torch(self._values).pin_memory())

    def to(self, *args: Any, **kwargs: Any) -> "Ragged[Tensor]":
        """Move or convert the values as `torch.Tensor.to` does. Offsets stay on the host."""
        return self.with_values(to_torch(self._values).to(*args, **kwargs))

    def __len__(self) -> int:
        if type(self._values) is not np.ndarray:
            refuse_jit_trace("len(r)", "batch size", "Use r.shape[0].")
        return count_sequences(self, 0)

    def __bool__(self) -> bool:
        if dtype_name(self._values) == "bool":
            raise ValueError(
                "Ragged: booleans have a truth value for each element. Use r.any() or r.all(), "
                "len(r) to ask for items, or `is` to ask whether two are the same object."
            )
        return count_sequences(self, 0) > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self._values, *self.lod)

    def __repr__(self) -> str:
        values = self._values
        if not hasattr(values, "shape"):  # a pytree may hold any leaves
            return f"Ragged({values!r}, {self._lod!r})"
        kind = f"torch, {values.device}" if is_torch(values) else "numpy"
        levels = [abridge(level) for level in self.lod]
        lengths = levels[0] if len(levels) == 1 else f"[{', '.join(levels)}]"
        return f"Ragged({dtype_name(values)}{list(values.shape)}, {kind}, lengths={lengths})"


@uncompiled
def _from_padded(padded: Any, lengths: Any) -> Ragged:
    values, offsets = unpad(padded, lengths)
    return trusted(values, [offsets])


def trusted(values: Any, lod: Iterable[Any]) -> Ragged:
    """Build a `Ragged` with no check, for now. The first operator to need its `Shape` checks."""
    return _unchecked(values, beside(values, lod))


@unless_in_dynamo(lambda ragged, rows: _unchecked(rows, ragged.lod))
def with_rows(ragged: Ragged, rows: Any) -> Ragged:
    """`with_values` with no check, for as many rows of the same kind."""
    result = object.__new__(Ragged)
    result._values, result._lod, result._shape = rows, ragged._lod, ragged._shape
    return result


def with_result(ragged: Ragged, rows: Any) -> Ragged:
    """`with_rows` for an operator's result, which may be of the other kind."""
    result = with_rows(ragged, rows)
    if isinstance(rows, np.ndarray) != isinstance(ragged._values, np.ndarray):
        result._lod = beside(rows, ragged.lod)
    return result


def shape_of(op: str, name: str, ragged: Ragged) -> Shape:
    """The `Shape` that the innermost offsets hold now, since a tensor may have been edited."""
    shape, rows = ragged._shape, ragged._values.shape[0]
    if shape is not None and shape.rows == rows:
        if ragged._lod is None and shape.tensor is None:
            return shape
        if (offsets := ragged.offsets) is shape.offsets or shape.has_offsets(offsets):
            return shape
    ragged._lod = ragged.lod
    ragged._shape = Shape(op, name, to_host(ragged.offsets).copy(), rows)
    return ragged._shape


def host_lod(ragged: Ragged) -> list[HostArray]:
    """The levels as NumPy arrays, for the length of a call."""
    lod, shape = _parts(ragged)
    if lod is None and shape.tensor is None:
        return [shape.offsets]
    return [to_host(level) for level in ragged.lod]


def count_levels(ragged: Ragged) -> int:
    return len(_parts(ragged)[0] or [None])


def count_sequences(ragged: Ragged, level: int = -1) -> int:
    lod, shape = _parts(ragged)
    return lod[level].shape[0] - 1 if lod else shape.sequences


def without_innermost(ragged: Ragged, rows: Any) -> Any:
    """A row for each innermost sequence, under the other levels if there are any."""
    return trusted(rows, ragged.lod[:-1]) if count_levels(ragged) > 1 else rows


# A compiled graph that read the shape would hold only for batches that have one.
@unless_in_dynamo(lambda ragged: (ragged._lod or (ragged._shape.as_tensor(),), None))
def _parts(ragged: Ragged) -> tuple[Any, Any]:
    """The levels and the `Shape`. Most batches are never asked for their offsets, and keep none."""
    return ragged._lod, ragged._shape


def _always_keep_levels() -> None:
    """A compiled function reads attributes and runs no code, so each batch needs its tensors."""
    always_keep()
    for ragged in gc.get_objects():
        if issubclass(type(ragged), Ragged) and getattr(ragged, "_lod", ()) is None:
            shape, is_tensor = ragged._shape, is_torch(ragged._values)
            ragged._lod = (shape.as_tensor() if is_tensor else shape.offsets,)


@unless_exported(pad_in_graph)
def _padded(ragged: Ragged, pad_value: Any, length: int | None) -> Any:
    return pad(ragged.values, shape_of("Ragged.to_padded", "offsets", ragged), pad_value, length)


def _register_with_torch() -> None:
    from nopad.torch_bridge import patches
    from nopad.torch_bridge.internals import register_container

    def build(values: Any, lod: Iterable[Any]) -> Ragged:
        # Nothing is checked: torch puts placeholders of any type in the leaves.
        on_host = [at.cpu() if is_torch(at) and not at.is_meta else at for at in lod]
        return _unchecked(values, tuple(on_host))

    register_container(Ragged, "nopad.Ragged", ("values", "lod"), build)
    patches.install(Ragged)
    announce_to_dynamo(Ragged)


def _unchecked(values: Any, lod: tuple[Any, ...]) -> Ragged:
    ragged = object.__new__(Ragged)
    ragged._values, ragged._lod, ragged._shape = values, lod, None
    return ragged


def check_ragged(op: str, name: str, value: object) -> None:
    if not isinstance(value, Ragged):
        raise TypeError(
            f"{op}: {name} must be a Ragged, not {type(value).__name__}. "
            "Build one with Ragged.from_lengths, from_list or from_padded."
        )


def _check_one_level(op: str, ragged: Ragged, target: str) -> None:
    if len(ragged.lod) > 1:
        raise ValueError(
            f"{op}: {target} has one level, but this has {len(ragged.lod)}. "
            "Keep the innermost with r.with_lod(r.offsets)."
        )


def _as_rows(op: str, values: Any) -> Any:
    values = as_array(op, "values", values)
    if values.ndim == 0:
        raise ValueError(f"{op}: values must have shape (rows, ...), but is a scalar.")
    return values


AT_FIRST_TENSOR.put(_register_with_torch)
BEFORE_COMPILING.put(_always_keep_levels)
BEFORE_COMPILING.put(meet_torch)
if hasattr(sys.modules.get("torch"), "serialization"):
    meet_torch()
