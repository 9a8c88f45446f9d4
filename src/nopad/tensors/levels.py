"""What a `Ragged` keeps beside its values: its levels, and the `Shape` of the innermost."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, HostArray, namespace, to_host, to_torch
from nopad.tensors.checks import as_integers, check_shape
from nopad.tensors.offsets import check_lod
from nopad.tensors.shape import Shape
from nopad.torch_bridge import Queue
from nopad.torch_bridge.forms import followed, unless_compiled, unless_traced

AT_FIRST_TENSOR: Queue[Callable[[], None]] = Queue()  # torch may load after nopad

_keeps_levels = False


@unless_traced(lambda values, lod: (tuple([to_torch(at).cpu().clone() for at in lod]), None))
def cut_at(values: Array, lod: list[Any]) -> tuple[Any, Shape | None]:
    lod = [to_host(level).copy() for level in lod]
    if len(lod) > 1:
        check_lod("Ragged", lod, values.shape[0])
    return _with_shape(values, lod, "Ragged", "offsets")


def _cut_into_in_graph(values: Array, lengths: Any) -> tuple[Any, None]:
    ends = to_torch(_as_lengths(followed(lengths, values))).cpu().cumsum(0)
    return (namespace(ends).cat([ends.new_zeros(1), ends]),), None


@unless_traced(_cut_into_in_graph)
def cut_into(values: Array, lengths: Any) -> tuple[Any, Shape | None]:
    lengths = _as_lengths(lengths)
    offsets = plans.from_lengths(lengths if type(lengths) is np.ndarray else to_host(lengths))
    return _with_shape(values, [offsets], "Ragged.from_lengths", "the running sum of lengths")


def _as_lengths(lengths: Any) -> Any:
    lengths = as_integers("Ragged.from_lengths", "lengths", lengths)
    if lengths.ndim != 1:
        check_shape("Ragged.from_lengths", "lengths", lengths, "sequences")
    return lengths


def _with_shape(values: Array, lod: list[HostArray], op: str, name: str) -> tuple[Any, Shape]:
    shape = Shape(op, name, lod[-1], values.shape[0])
    if _keeps_levels or len(lod) > 1:
        return beside(values, lod), shape
    if type(values) is not np.ndarray:
        meet_torch()
    return None, shape


def beside(values: Array, lod: Iterable[Any]) -> tuple[Any, ...]:
    """Give the offsets the kind of `values`."""
    if not isinstance(values, np.ndarray):
        _meet_torch_outside_graphs(values)
        return tuple([to_torch(level) for level in lod])
    levels = tuple(
        [to_host(at) if isinstance(at, np.ndarray) else to_host(at).copy() for at in lod]
    )
    for level in levels:
        level.setflags(write=False)
    return levels


def holds_levels(offsets: Any) -> bool:
    first = offsets[0] if isinstance(offsets, list | tuple) and offsets else None
    return isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0


@unless_traced(lambda _: "...")
def abridge(offsets: Any) -> str:
    lengths = [str(length) for length in plans.to_lengths(offsets).tolist()]
    shown = lengths if len(lengths) <= 8 else [*lengths[:4], "...", *lengths[-3:]]
    return f"[{', '.join(shown)}]"


def always_keep() -> None:
    """From now on, give a batch of one level its offsets at once, not only its `Shape`."""
    global _keeps_levels
    _keeps_levels = True


@functools.cache
def meet_torch() -> None:
    AT_FIRST_TENSOR.serve(lambda prepare: prepare())


@unless_compiled(lambda _: None)
def _meet_torch_outside_graphs(_: Array) -> None:
    meet_torch()
