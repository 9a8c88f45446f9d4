"""Ways to get one argument wrong. Each takes an array or a `Ragged`, and a random generator."""

import numpy as np
import torch

from nopad import Ragged
from tests.table import is_float

JUNK = [None, "text", -1, 0, 1.5, True, 2**40, 2**62, 2**63, -(2**70), [], [[1], [2, 3]], {}]
_EXTREME_FLOATS = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324]
_EXTREME_INTEGERS = [-1, 0, 11, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]


def replace_one(tree, damage, rng):
    """Damage one array or `Ragged` of the arguments. Weights, being many, count as one."""
    if isinstance(tree, dict):
        name = list(tree)[rng.integers(len(tree))]
        return tree | {name: damage(tree[name], rng)}
    if isinstance(tree, tuple | list):
        items, at = list(tree), rng.integers(len(tree))
        items[at] = replace_one(items[at], damage, rng)
        return type(tree)(items)
    return damage(tree, rng)


def _values(x):
    return x.values if isinstance(x, Ragged) else x


def _holding(x, values):
    fits = isinstance(x, Ragged) and values.shape[:1] == x.values.shape[:1]
    return x.with_values(values) if fits else values


def _cuts(total, count, rng):
    return [0, *np.sort(rng.integers(0, total + 1, max(count - 1, 0))), total]


def _recut(x, rng):
    return Ragged(_values(x), _cuts(len(_values(x)), len(x), rng))


def resized(x, rng):
    axis = rng.integers(_values(x).ndim)
    if axis == 0 and isinstance(x, Ragged):
        return x[rng.integers(0, len(x), rng.integers(0, len(x) + 2))] if len(x) else x
    size = _values(x).shape[axis]
    kept = np.arange(rng.choice([0, 1, max(size - 1, 0), size + 1]) if size else 0) % max(size, 1)
    return _holding(x, _values(x)[(slice(None),) * axis + (kept,)])


def other_rank(x, rng):
    values = _values(x)
    return _holding(x, values[..., None] if values.ndim < 2 or rng.integers(2) else values.sum(-1))


def other_dtype(x, rng):
    values = _values(x)
    name = rng.choice(["int64" if is_float(values) else "float64", "bool", "complex128"])
    if torch.is_tensor(values):
        return _holding(x, values.detach().to(getattr(torch, name)))
    return _holding(x, values.astype(name))


def other_kind(x, rng):
    values = _values(x)
    swapped = values.detach().numpy() if torch.is_tensor(values) else torch.tensor(values)
    return _holding(x, swapped)


def extreme_values(x, rng):
    values = _values(x)
    array = values.detach().numpy().copy() if torch.is_tensor(values) else values.copy()
    extremes = _EXTREME_FLOATS if is_float(array) else _EXTREME_INTEGERS
    array[rng.random(array.shape) < rng.choice([0.05, 0.5, 1])] = rng.choice(extremes)
    if torch.is_tensor(values):
        array = torch.from_numpy(array).requires_grad_(values.requires_grad)
    return _holding(x, array)


def other_offsets(x, rng):
    return _recut(x, rng) if isinstance(x, Ragged) else x


def another_level(x, rng):
    x = x if isinstance(x, Ragged) else _recut(x, rng)
    return x.with_lod(_cuts(len(x), 2, rng), *x.lod)


def edited_offsets(x, rng):
    """Beside a tensor the offsets are one too, which nothing can make read-only."""
    x = x.with_lod(*x.lod) if isinstance(x, Ragged) else _recut(x, rng)
    if torch.is_tensor(x.offsets):
        x.offsets[rng.integers(len(x.offsets))] = int(rng.choice([-1, 999, 2**62]))
    return x


def junk(x, rng):
    choices = [*JUNK, _values(x), _values(x).tolist()]
    return choices[rng.integers(len(choices))]


# Whatever an operator accepts after these, its reference must accept too. The others can make
# valid input that the references do not cover, such as lists, more levels, or NaN.
COMPARABLE = [resized, other_rank, other_kind, other_offsets]
DAMAGES = [*COMPARABLE, other_dtype, extreme_values, another_level, edited_offsets, junk]
