"""The rules for functions that treat all rows alike: each checks, then calls it on the values.

A rule takes the function's name, the function, and the call's own arguments. These are the calls
of every layer, so each does no more than its function needs. A `Ragged` that a rule leaves among
the arguments brings the call back, where it is refused.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nopad.array import refusals
from nopad.array.operands import beside_tensors, is_dense, line_up, same_rows, values_of, wrap
from nopad.array.refusals import refusal
from nopad.tensors.alignment import aligned
from nopad.tensors.arrays import like
from nopad.tensors.ragged import Ragged, count_levels, with_rows
from nopad.torch_bridge.forms import assume_equal

Function = Callable[..., Any]

_OF_CHECKPOINT = "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop"


def elementwise(op: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        lead, rows = line_up(op, [*args, *kwargs.values()])
        options = dict(zip(kwargs, rows[len(args) :], strict=True))
        return wrap(lead, function(*rows[: len(args)], **options))
    lead, rows = line_up(op, args)
    return wrap(lead, function(*rows))


def where(op: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        mask = [*args, *kwargs.values()][0]
        raise refusal(op, mask, "the indices of a mask would count the rows of all sequences")
    return elementwise(op, function, *args, **kwargs)


def rowwise(op: str, function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Ragged:
    """The first argument has the rows."""
    if type(x) is not Ragged or type(x._values) is np.ndarray:
        x = _with_features(op, x, 0, [*args, *kwargs.values()])
    return with_rows(x, function(x._values, *args, **kwargs))


def linear(op: str, function: Function, x: Any, /, weight: Any, bias: Any = None) -> Ragged:
    if type(x) is not Ragged or type(x._values) is np.ndarray or x._values.ndim < 2:
        x = _with_features(op, x, 1, [weight])
    if bias is not None and bias.ndim > 1:
        return with_rows(x, function(x._values, weight)) + bias
    return with_rows(x, function(x._values, weight, bias))


def layer_norm(
    op: str, function: Function, x: Any, /, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Ragged:
    count = len(normalized_shape)
    if type(x) is not Ragged or type(x._values) is np.ndarray or x._values.ndim <= count:
        x = _with_features(op, x, count, [*args, *kwargs.values()])
    return with_rows(x, function(x._values, normalized_shape, *args, **kwargs))


def _with_features(op: str, x: Any, count: int, others: Sequence[Any]) -> Ragged:
    """Refuse a first argument whose rows lack `count` axes, or bring it to the kind of the rest."""
    if not isinstance(x, Ragged):
        raise refusals.only_first(op)
    if x.values.ndim <= count:
        raise refusal(op, x, f"it would reach a ragged axis of shape {x.shape}")
    return beside_tensors(x, others)


def matmul(op: str, function: Function, /, *args: Any, **kwargs: Any) -> Ragged:
    if len(args) + len(kwargs) != 2:
        raise TypeError(f"{op}: with a Ragged, it takes two operands and no options.")
    left, right = *args, *kwargs.values()
    if not isinstance(left, Ragged):
        raise refusal(op, right, "the Ragged must come first, as in r @ weight")
    left, features = beside_tensors(left, [right]), left.values.ndim - 1
    if isinstance(right, Ragged):
        rows, fits = same_rows(op, left, right), features >= 2
    else:
        rows = right if is_dense(right) else np.asarray(right)
        rows = like(rows, left.values) if isinstance(rows, np.ndarray) else rows
        fits = features >= 1 and rows.ndim <= max(features, 2)
    if not fits:
        raise refusal(op, left, f"the product would run along a ragged axis of shape {left.shape}")
    return with_rows(left, function(left.values, rows))


def reshape(op: str, _: Function, x: Any, /, *args: Any, **kwargs: Any) -> Ragged:
    if not isinstance(x, Ragged):
        raise refusals.only_first(op)
    given = [*args, *kwargs.values()]
    sizes: Sequence[Any] = (
        given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given
    )
    first = count_levels(x) + 1
    is_kept = len(sizes) >= first and sizes[0] is not None and sizes[0] == x.shape[0]
    if not is_kept or any(size is not None and size != -1 for size in sizes[1:first]):
        raise ValueError(f"{op}: the new shape must start with {x.shape[:first]}, as the old does.")
    row, known = sizes[first:], -math.prod(sizes[first:])
    if known > 0:  # with no rows, the array could not work out what -1 stands for
        row = [math.prod(x.values.shape[1:]) // known if size == -1 else size for size in row]
    return with_rows(x, x.values.reshape(x.values.shape[0], *row))


def about_values(op: str, function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result has no rows: it tells of the values, or is a new array of their kind."""
    return function(_with_features(op, x, 0, ()).values, *args, **kwargs)


def type_as(op: str, function: Function, x: Any, /, other: Any, **kwargs: Any) -> Any:
    if isinstance(x, Ragged):
        return rowwise(op, function, x, values_of(other), **kwargs)
    return function(x, other.values, **kwargs)


def loss(op: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A loss of each element, which may then be reduced over all."""
    operands = [*args, *kwargs.values()]
    if any(isinstance(it, str) and it == "batchmean" for it in operands):
        raise ValueError(f"{op}: 'batchmean' is ambiguous. Divide the 'sum' by rows or sequences.")
    lead, rows = line_up(op, operands)
    result = function(*rows[: len(args)], **dict(zip(kwargs, rows[len(args) :], strict=True)))
    return with_rows(lead, result) if result.ndim else result


def class_loss(
    op: str, function: Function, scores: Any, /, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """A loss of each row, whose features are the classes."""
    if isinstance(scores, Ragged) != isinstance(target, Ragged):
        x, dense = (scores, target) if isinstance(scores, Ragged) else (target, scores)
        raise refusals.dense_misfit(f"{op} takes two Ragged", x, dense, broadcasts=False)
    if not isinstance(scores, Ragged):
        raise TypeError(f"{op}: only the input and the target may be Ragged.")
    scores = beside_tensors(scores, [target, *args, *kwargs.values()])
    target = beside_tensors(aligned(op, scores, target), [scores])
    if scores.values.ndim != 2:
        raise ValueError(f"{op}: each row must be a vector of classes, in shape {scores.shape}.")
    assume_equal(scores.values.shape[0], target.values.shape[0])
    result = function(scores.values, target.values, *args, **kwargs)
    return with_rows(scores, result) if result.ndim else result


def checkpoint(_: str, function: Function, block: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler asks about a checkpoint's arguments, but not about those of a closure."""
    options = {name: kwargs.pop(name) for name in _OF_CHECKPOINT.split() if name in kwargs}
    return function(lambda: block(*args, **kwargs), **options)
