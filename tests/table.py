"""The table of operators that drives the generic tests in `test_operators.py`.

Each family lists its rows as `ENTRIES` in `tests/<family>/entries.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from nopad import Ragged

LENGTHS = {
    "mixed": [3, 0, 9, 1, 20, 0, 4],
    "single": [5],
    "all-empty": [0, 0],
    "no-sequences": [],
}


@dataclass(frozen=True)
class Operator:
    name: str
    # Takes the sample's arguments. Returns an array, a Ragged, or tuples of those.
    call: Callable
    # The same in plain torch on float64 arguments, so that autograd gives its gradients.
    reference: Callable
    # (rng, lengths) -> a tuple of NumPy arguments. All the float64 ones are differentiated.
    sample: Callable
    # (*sample) -> cases of (arguments, exception, pattern of its message).
    bad: Callable
    differentiable: bool = True
    takes_numpy: bool = True
    # For second derivatives, where `reference` has only the first.
    smooth_reference: Callable | None = None

    def __str__(self):
        return self.name


def operators():
    families = sorted(path.parent.name for path in Path(__file__).parent.glob("ops/*/entries.py"))
    return [
        row for family in families for row in import_module(f"tests.ops.{family}.entries").ENTRIES
    ]


def map_arrays(function, tree):
    """Apply `function` to every array, also inside Ragged, tuples, lists and dicts."""
    if isinstance(tree, Ragged):
        return tree.with_values(function(tree.values))
    if isinstance(tree, dict):
        return {name: map_arrays(function, item) for name, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_arrays(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree) if isinstance(tree, np.ndarray | torch.Tensor) else tree


def arrays_of(tree):
    found = []
    map_arrays(lambda array: found.append(array) or array, tree)
    return found


def offsets_of(tree):
    if isinstance(tree, Ragged):
        return [level.tolist() for level in tree.lod]
    return [offsets_of(item) for item in tree] if isinstance(tree, tuple | list) else None


def is_float(array):
    return array.is_floating_point() if torch.is_tensor(array) else array.dtype.kind == "f"


def as_numpy(tree, dtype):
    return map_arrays(lambda a: a.astype(dtype) if is_float(a) else a.copy(), tree)


def as_torch(tree, dtype, device="cpu"):
    """Copy to tensors; the floats become leaves of `dtype` that require gradients."""

    def convert(array):
        tensor = torch.as_tensor(array).detach().to(device, copy=True)
        return tensor.to(getattr(torch, dtype)).requires_grad_() if is_float(array) else tensor

    return map_arrays(convert, tree)


def gradients(result, args):
    """The gradients of a fixed random weighting of the finite results, for the float arguments."""
    rng = np.random.default_rng(1)
    outputs = [array for array in arrays_of(result) if is_float(array)]
    weights = [torch.from_numpy(rng.integers(-8, 9, out.shape) / 8).to(out) for out in outputs]
    leaves = [array for array in arrays_of(args) if is_float(array)]
    live = [
        (out, weight) for out, weight in zip(outputs, weights, strict=True) if out.requires_grad
    ]
    if not live:  # a reference may not touch its input when the batch is empty
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, weights = zip(*live, strict=True)
    return list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))


def plain(array):
    if not torch.is_tensor(array):
        return array
    array = array.detach().cpu().to_dense()
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy()


def assert_close(got, expected, tolerance):
    """Equal offsets and shapes, and values within `tolerance * (1 + |expected|)`."""
    assert offsets_of(got) == offsets_of(expected)
    for ours, theirs in zip(arrays_of(got), arrays_of(expected), strict=True):
        assert tuple(ours.shape) == tuple(theirs.shape)
        np.testing.assert_allclose(plain(ours), plain(theirs), rtol=tolerance, atol=tolerance)


def assert_same_bits(got, expected):
    assert offsets_of(got) == offsets_of(expected)
    for ours, theirs in zip(arrays_of(got), arrays_of(expected), strict=True):
        np.testing.assert_array_equal(plain(ours), plain(theirs), strict=True)
