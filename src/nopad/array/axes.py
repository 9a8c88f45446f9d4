"""The rules for functions that name an axis: one of the features, or the innermost ragged one."""

import operator
from collections.abc import Sequence
from typing import Any

from nopad.array import moves, reductions, refusals
from nopad.array.operands import beside_tensors, is_dense, rows_of, same_rows, wrap
from nopad.array.refusals import refusal
from nopad.array.rules import Function, elementwise
from nopad.tensors.arrays import is_torch, namespace
from nopad.tensors.ragged import Ragged, count_levels, with_rows

_AXIS = "dim", "axis", "dims"
_ALONG_SEQUENCES: dict[str, Function] = {
    "softmax": reductions.softmax,
    "softmin": reductions.softmin,
    "log_softmax": reductions.log_softmax,
    "cumsum": reductions.cumsum,
    "gather": moves.gather,
    "take_along_dim": moves.take_along_axis,
    "take_along_axis": moves.take_along_axis,
}


class _Arguments:
    """Those after the first, where an axis may be given by its place or by a name."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), kwargs

    def get(self, at: int, names: Sequence[str], default: Any = None) -> Any:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return self.args[at - 1] if at <= len(self.args) else default

    def replace(self, at: int, names: Sequence[str], value: Any) -> None:
        """Change an argument, if it was given."""
        for name in names:
            if name in self.kwargs:
                self.kwargs[name] = value
                return
        if at <= len(self.args):
            self.args[at - 1] = value

    def without_axis(self, at: int) -> tuple[list[Any], dict[str, Any]]:
        """The rest, less the options that say nothing."""
        idle = (*_AXIS, "_stacklevel")
        options = {key: it for key, it in self.kwargs.items() if key not in idle and it is not None}
        return [*self.args[: at - 1], *self.args[at:]], options


def along(*axes: tuple[int, Sequence[str], int | None], adds: int = 0) -> Function:
    """The rule for a function of axes, each `(place, names, default)`. Each `adds` one."""

    def rule(op: str, function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Ragged):
            raise refusals.only_first(op)
        given = _Arguments(args, kwargs)
        x = beside_tensors(x, [*args, *kwargs.values()])
        if op in _ALONG_SEQUENCES and _is_innermost(op, x, given.get(*axes[0])):
            rest, options = given.without_axis(axes[0][0])
            return _ALONG_SEQUENCES[op](x, *rest, **options)
        for at, names, default in axes:
            axis = given.get(at, names, default)
            added = adds * len(axis) if isinstance(axis, (list, tuple)) else adds
            given.replace(at, names, _feature_axes(op, x, axis, x.ndim + added))
        rows = [_own_rows(op, x, it) for it in given.args]
        options = {name: _own_rows(op, x, it) for name, it in given.kwargs.items()}
        return wrap(x, function(x.values, *rows, **options))

    return rule


def axis_at(at: int, default: int | None = None, *, adds: int = 0) -> Function:
    return along((at, _AXIS, default), adds=adds)


_along_second = axis_at(1)


def squeeze(op: str, function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's method also takes its axes one by one."""
    return _along_second(op, function, x, *([args] if len(args) > 1 else args), **kwargs)


def join(op: str, function: Function, parts: Any, /, *args: Any, **kwargs: Any) -> Ragged:
    """`cat` and `stack`."""
    if not isinstance(parts, (list, tuple)):
        raise TypeError(f"{op}: it takes a list of arrays. The rows, end to end, are r.values.")
    given, adds = _Arguments(args, kwargs), op == "stack"
    lead = beside_tensors([it for it in parts if isinstance(it, Ragged)][0], parts)  # noqa: RUF015
    axis = given.get(1, _AXIS, 0)
    joined = None if adds or axis is None else _axis(op, axis, lead.ndim)
    if joined in (0, count_levels(lead)):
        if any(given.without_axis(1)):
            raise TypeError(f"{op}: along sequences or the batch, it takes no options.")
        return moves.join_items(op, parts) if joined == 0 else moves.join_steps(op, lead, parts)
    given.replace(1, _AXIS, _feature_axes(op, lead, axis, lead.ndim + adds))
    for part in parts:
        if not isinstance(part, Ragged) and (not is_dense(part) or part.ndim == 0):
            raise TypeError(f"{op}: every part must be an array, but one is {part!r}.")
    rows = [_own_rows(op, lead, part) for part in parts]
    return with_rows(lead, function(rows, *given.args, **given.kwargs))


def flip(op: str, _: Function, x: Ragged, /, *args: Any, **kwargs: Any) -> Ragged:
    axes = args if len(args) > 1 else _Arguments(args, kwargs).get(1, _AXIS)
    features = [axis for axis in _listed(axes) if not _is_innermost(op, x, axis)]
    if len(_listed(axes)) > len(features) + 1:
        raise ValueError(f"{op}: an axis is named twice in {axes}.")
    if features:
        flipped = namespace(x.values).flip(x.values, _feature_axes(op, x, features, x.ndim))
        x = with_rows(x, flipped)
    return moves.reverse(x) if len(features) < len(_listed(axes)) else x


def roll(op: str, _: Function, x: Ragged, /, *args: Any, **kwargs: Any) -> Ragged:
    given = _Arguments(args, kwargs)
    shifts, axes = _listed(given.get(1, ["shifts", "shift"])), _listed(given.get(2, _AXIS))
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"{op}: there are {len(shifts)} shifts for {len(axes)} axes.")
    for at, axis in enumerate(axes):
        shift = shifts[at % len(shifts)]
        if _is_innermost(op, x, axis):
            x = moves.roll(x, shift)
        else:
            rolled = namespace(x.values).roll(x.values, shift, _feature_axes(op, x, axis, x.ndim))
            x = with_rows(x, rolled)
    return x


def reduction(op: str, function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Over everything, over features, along each innermost sequence, or over all rows."""
    given = _Arguments(args, kwargs)
    axis = given.get(1, [*_AXIS, "other"])
    if op in ("max", "min") and (isinstance(axis, Ragged) or is_torch(axis)):
        return elementwise(op, function, x, *args, **kwargs)
    if not isinstance(x, Ragged):
        raise refusals.only_first(op)
    if any(isinstance(it, (Ragged, list)) or (is_dense(it) and it.ndim) for it in args[1:]):
        raise TypeError(f"{op}: beside a Ragged, pass an array by its name, such as where=.")
    for name in ("where", "mean"):  # NumPy's, which broadcast with the input
        if name in kwargs:
            kwargs[name] = rows_of(op, x, kwargs[name])
    levels = count_levels(x)
    is_whole = axis is None or (isinstance(axis, bool) and op in ("var", "std"))  # `unbiased`
    if is_whole and not op.startswith("arg"):
        result = function(x.values, *args, **kwargs)
        return result[(None,) * levels] if result.ndim else result
    axes = [] if is_whole else [_axis(op, it, x.ndim) for it in _listed(axis)]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: an axis is named twice in {axis}.")
    outer = [it for it in axes if it <= levels]
    features = [it - levels for it in axes if it > levels]
    if outer == [levels]:
        rest, options = given.without_axis(1)
        return reductions.reduce(op, x, sorted(features), rest, options)
    if len(outer) == levels + 1:
        given.replace(1, _AXIS, (0, *features))
        result = function(x.values, *given.args, **given.kwargs)
        return result[(None,) * levels] if result.ndim == x.values.ndim else result
    given.replace(1, _AXIS, _feature_axes(op, x, axis, x.ndim))
    return wrap(x, function(x.values, *given.args, **given.kwargs))


def _own_rows(op: str, x: Ragged, other: Any) -> Any:
    """Here nothing broadcasts, so an array must be cut as `x` is."""
    if isinstance(other, Ragged):
        return same_rows(op, x, other)
    if is_dense(other) and other.ndim > 0:
        raise refusals.dense_misfit(f"{op} takes no dense array here", x, other, broadcasts=False)
    return other


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) and given else [given]


def _axis(op: str, axis: Any, ndim: int) -> int:
    if isinstance(axis, (list, tuple)) and not axis:
        raise ValueError(f"{op}: the list of axes is empty. Name one, or leave the list out.")
    if isinstance(axis, bool):
        raise TypeError(f"{op}: the axis must be an integer, but is {axis}.")
    if not -ndim <= (axis := operator.index(axis)) < ndim:
        raise IndexError(f"{op}: axis {axis} is out of range for {ndim} axes.")
    return axis % ndim


def _is_innermost(op: str, x: Ragged, axis: Any) -> bool:
    return axis is not None and _axis(op, axis, x.ndim) == count_levels(x)


def _feature_axes(op: str, x: Ragged, axes: Any, ndim: int) -> Any:
    """Count from the end, where the values have the same axes."""
    if isinstance(axes, (list, tuple)) and axes:
        return tuple([_feature_axes(op, x, axis, ndim) for axis in axes])
    if axes is None:
        raise refusal(op, x, f"with no axis named, it would mix the sequences of shape {x.shape}")
    axis, levels = _axis(op, axes, ndim), count_levels(x)
    if 0 < axis < levels:  # taking each innermost sequence alone would answer another question
        raise ValueError(
            f"{op}: axis {axes} of shape {x.shape} is ragged, and counts sequences, not rows. "
            f"Reduce the last ragged axis first, as in r.sum({levels})."
        )
    if axis <= levels:
        kind = "ragged" if axis else "the batch"
        raise refusal(op, x, f"axis {axes} of shape {x.shape} is {kind}, not a feature axis")
    return axis - ndim
