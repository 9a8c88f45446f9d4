"""The ways in which a function of dense arrays applies to a `Ragged`: each checks, then calls."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nopad.tensors.array import operands
from nopad.tensors.array.operands import is_dense, is_ragged
from nopad.tensors.arrays import astype, dtype_name, is_torch, like, namespace
from nopad.torch_bridge.modes import is_traced

_AXIS = "dim", "axis", "dims"
_POOLS = {"sum": "sum", "mean": "mean", "max": "max", "amax": "max", "min": "min", "amin": "min"}


class Call:
    """A call that has a `Ragged` among its arguments. `remedy` ends any refusal."""

    def __init__(
        self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any], remedy: str
    ) -> None:
        self.name, self.function, self.remedy = name, function, remedy
        self.args, self.kwargs = list(args), dict(kwargs)

    def operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def get(self, at: int, names: Sequence[str], default: Any = None) -> Any:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return self.args[at] if at < len(self.args) else default

    def replace(self, at: int, names: Sequence[str], value: Any) -> None:
        """Change an argument, if it was given."""
        for name in names:
            if name in self.kwargs:
                self.kwargs[name] = value
                return
        if at < len(self.args):
            self.args[at] = value

    def run(self, plain: Sequence[Any] | None = None) -> Any:
        """Call the function on the values, or with `plain` for its operands."""
        plain = operands.unwrap(self.operands()) if plain is None else plain
        count = len(self.args)
        return self.function(*plain[:count], **dict(zip(self.kwargs, plain[count:], strict=True)))

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.name}: {reason}. {self.remedy}")


Rule = Callable[[Call], Any]


def elementwise(call: Call) -> Any:
    return _wrap(*_broadcast(call))


def where(call: Call) -> Any:
    if len(call.operands()) == 1:
        raise call.refusal("the indices of a Ragged mask would count the rows of all sequences")
    return elementwise(call)


def rowwise(call: Call, features: int = 0) -> Any:
    """The first argument has the rows, and the function works on their last `features` axes."""
    x = _only_ragged(call)
    if features >= x.values.ndim:
        raise call.refusal(f"it would reach a ragged axis of shape {x.shape}")
    return x.with_values(call.run())


def linear(call: Call) -> Any:
    if (x := _only_ragged(call)).values.ndim > 1:
        operands.check_broadcast(call.name, x, call.get(2, ["bias"]))
    return rowwise(call, 1)


def layer_norm(call: Call) -> Any:
    return rowwise(call, len(call.get(1, ["normalized_shape"])))


def batch_norm(call: Call) -> Any:
    # `torch.batch_norm` orders its arguments otherwise, but has `training` in the same place.
    if call.get(5, ["training"], False):
        raise call.refusal("statistics of the batch would mix the rows of different sequences")
    if _only_ragged(call).values.ndim != 2:
        raise call.refusal("each row must be a vector of channels")
    return rowwise(call)


def prelu(call: Call) -> Any:
    if call.get(1, ["weight"]).numel() != 1 and _only_ragged(call).values.ndim != 2:
        raise call.refusal("with a slope per channel, each row must be a vector of channels")
    return rowwise(call)


def matmul(call: Call) -> Any:
    if len(call.operands()) != 2:
        raise TypeError(f"{call.name}: with a Ragged, it takes two operands and no options.")
    left, right = call.operands()
    if not is_ragged(left):
        raise call.refusal("the Ragged must come first, as in r @ weight")
    operands.lead_of(call.name, [left, right])
    features = left.values.ndim - 1
    if is_ragged(right):
        operands.check_same_rank(call.name, left, right)
        fits = features >= 2
    else:
        rank = right.ndim if is_dense(right) else np.ndim(right)
        fits = features >= 1 and rank <= max(features, 2)
    if not fits:
        raise call.refusal(f"the product would run along a ragged axis of shape {left.shape}")
    return left.with_values(call.run())


def along(*axes: tuple[int, Sequence[str], int | None], adds: int = 0) -> Rule:
    """For a function of feature axes, each `(position, names, default)`. Each `adds` one."""

    def rule(call: Call) -> Any:
        first = call.get(0, [])
        joins = isinstance(first, (list, tuple))
        arrays = [*first, *call.operands()[1:]] if joins else call.operands()
        if any(is_dense(array) and array.ndim > 0 for array in arrays) or (
            joins and not all(is_ragged(array) for array in first)
        ):
            raise TypeError(
                f"{call.name}: beside a Ragged, every array must be one. Wrap an array that has "
                "an item per row with r.with_values."
            )
        lead = operands.lead_of(call.name, arrays)
        for other in arrays:
            if is_ragged(other):
                operands.check_same_rank(call.name, lead, other)
        for at, names, default in axes:
            given = call.get(at, names, default)
            added = adds * len(given) if isinstance(given, (list, tuple)) else adds
            call.replace(at, names, _feature_axes(call, lead, given, lead.ndim + added))
        plain = [operands.unwrap(first), *call.operands()[1:]] if joins else None
        return _wrap(lead, call.run(plain))

    return rule


def axis_at(at: int, default: int | None = None, *, adds: int = 0) -> Rule:
    return along((at, _AXIS, default), adds=adds)


_along_second = axis_at(1)


def along_all_given(call: Call) -> Any:
    """Torch's methods also take their axes one by one, as in `r.flip(2, 3)`."""
    if len(call.args) > 2:
        call.args[1:] = [tuple(call.args[1:])]
    return _along_second(call)


def reduction(call: Call) -> Any:
    """Over everything, over features, or along each innermost sequence."""
    axis = call.get(1, [*_AXIS, "other"])
    if call.name in ("max", "min") and (is_ragged(axis) or is_torch(axis)):
        return elementwise(call)
    x = _only_ragged(call)
    if axis is None:
        if (result := call.run()).ndim:
            raise call.refusal("a reduction of everything cannot keep the ragged axes")
        return result
    if isinstance(axis, (list, tuple)) and len(axis) == 1:
        axis = axis[0]
    if isinstance(axis, (list, tuple)) or _axis(call, axis, x.ndim) != len(x.lod):
        return _along_second(call)
    options = {name: value for name, value in call.kwargs.items() if name not in _AXIS}
    keep = options.pop("keepdim", False) or options.pop("keepdims", False)
    if len(call.args) == 3 and isinstance(call.args[2], bool):
        keep = call.args[2]
    elif len(call.args) > 2 or options:
        raise TypeError(f"{call.name}: along a sequence, the only option is keepdim.")
    pooled = _pool(call, x)
    if not keep:
        return pooled
    return pooled.with_values(pooled.values[:, None]) if is_ragged(pooled) else pooled[:, None]


def _pool(call: Call, x: Any) -> Any:
    import nopad  # the operators are built on `Ragged`, so they are found when called

    if call.name in ("any", "all"):
        return _count(x != 0) > 0 if call.name == "any" else _count(x == 0) == 0
    if call.name == "sum" and dtype_name(x.values).startswith(("bool", "int", "uint")):
        return _count(x)
    if call.name in ("max", "min") and is_torch(x.values):
        raise call.refusal(f"torch's also gives indices. For the values, call a{call.name}")
    if call.name not in _POOLS:
        raise call.refusal("it is not defined along a sequence")
    return nopad.sequence_pool(x, _POOLS[call.name])


def _count(x: Any) -> Any:
    """Sum integers exactly, which pooling in floats would not."""
    values, xp = astype(x.values, "int64"), namespace(x.values)
    zero = xp.zeros((1, *values.shape[1:]), dtype=values.dtype, device=values.device)
    running = xp.concatenate([zero, values.cumsum(0)])[like(x.offsets, values)]
    sums = running[1:] - running[:-1]
    return type(x)(sums, *x.lod[:-1]) if len(x.lod) > 1 else sums


def reshape(call: Call) -> Any:
    x, sizes = _only_ragged(call), call.operands()[1:]
    sizes = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes)
    first = len(x.lod) + 1
    is_kept = len(sizes) >= first and sizes[0] == x.shape[0]
    if not is_kept or any(size not in (None, -1) for size in sizes[1:first]):
        raise call.refusal(f"the new shape must start with {x.shape[:first]}, as the old one does")
    row, known = sizes[first:], -math.prod(sizes[first:])
    if known > 0:  # with no rows, the array could not work out what -1 stands for
        row = [math.prod(x.values.shape[1:]) // known if size == -1 else size for size in row]
    return x.with_values(x.values.reshape(x.values.shape[0], *row))


def loss(call: Call) -> Any:
    """A loss of each element, which may then be reduced over all."""
    if any(isinstance(item, str) and item == "batchmean" for item in call.operands()):
        raise call.refusal("'batchmean' is ambiguous. Divide the 'sum' by the rows or sequences")
    lead, result = _broadcast(call)
    return lead.with_values(result) if result.ndim else result


def class_loss(call: Call) -> Any:
    """A loss of each row, whose features are the classes."""
    scores, target = call.get(0, []), call.get(1, ["target"])
    if not is_ragged(scores) or not is_ragged(target):
        raise TypeError(
            f"{call.name}: the input and the target must both be Ragged. Wrap an array that has "
            "an item per row with r.with_values."
        )
    operands.lead_of(call.name, call.operands())
    if scores.values.ndim != 2:
        raise call.refusal(f"each row must be a vector of classes, but the shape is {scores.shape}")
    if is_traced(scores.values):
        import nopad.torch_bridge.internals as internals

        internals.assume_equal(scores.values.shape[0], target.values.shape[0])
    result = call.run()
    return scores.with_values(result) if result.ndim else result


def _broadcast(call: Call) -> tuple[Any, Any]:
    given = [np.asarray(x) if isinstance(x, (list, tuple, range)) else x for x in call.operands()]
    lead = operands.lead_of(call.name, given)
    for at, other in enumerate(given):
        if not is_ragged(other) and not is_dense(other) and hasattr(other, "__len__"):
            if not isinstance(other, (str, np.dtype)):
                raise TypeError(f"{call.name}: a Ragged does not combine with {type(other)}.")
            continue
        operands.check_broadcast(call.name, lead, other)
        if is_dense(other) and other.ndim > lead.values.ndim:
            given[at] = other.reshape(other.shape[other.ndim - lead.values.ndim :])
    return lead, call.run(operands.unwrap(given))


def _only_ragged(call: Call) -> Any:
    first, *others = call.operands()
    if not is_ragged(first) or any(is_ragged(other) for other in others):
        raise TypeError(f"{call.name}: only the first argument may be a Ragged.")
    return first


def _axis(call: Call, axis: Any, ndim: int) -> int:
    if isinstance(axis, bool):
        raise TypeError(f"{call.name}: the axis must be an integer, but is {axis}.")
    if not -ndim <= (axis := operator.index(axis)) < ndim:
        raise IndexError(f"{call.name}: axis {axis} is out of range for {ndim} axes.")
    return axis % ndim


def _feature_axes(call: Call, x: Any, axes: Any, ndim: int) -> Any:
    """Count from the end, where the values have the same axes."""
    if isinstance(axes, (list, tuple)) and axes:
        return tuple([_feature_axes(call, x, axis, ndim) for axis in axes])
    if axes is None or isinstance(axes, (list, tuple)):
        raise call.refusal(f"name one of the feature axes of shape {x.shape}, such as -1")
    if (axis := _axis(call, axes, ndim)) <= len(x.lod):
        kind = "ragged" if axis else "the batch"
        raise call.refusal(f"axis {axes} of shape {x.shape} is {kind}, not a feature axis")
    return axis - ndim


def _wrap(lead: Any, result: Any) -> Any:
    if isinstance(result, (list, tuple)):
        return type(result)([_wrap(lead, part) for part in result])
    if result is NotImplemented:
        return result
    ragged = lead.with_values(result)
    ragged._is_comparison = dtype_name(result) == "bool"
    return ragged
