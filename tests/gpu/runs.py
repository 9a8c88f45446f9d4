"""The runs of the operator table on the GPU. Each is made once, whichever test asks first."""

import functools

import numpy as np

from tests.table import LENGTHS, as_torch, gradients, operators

OPERATORS = operators()
# The interpreter is slow, and most kernels loop over steps, so sequences are short.
BATCHES = LENGTHS | {"uneven": [3, 0, 9, 1, 0, 4], "short": [2, 0, 3]}
CASES = [
    ("uneven", "float32"),
    ("short", "float64"),
    ("short", "bfloat16"),
    ("all-empty", "float32"),
    ("no-sequences", "float32"),
]


def sample(op, batch):
    return op.sample(np.random.default_rng(0), BATCHES[batch])


def placed(op, args, dtype, device):
    moved = as_torch(args, dtype, device)
    if op.name.startswith("dot-"):  # these rows build their matrix from a pattern on the host
        return moved[0], moved[1].cpu(), moved[2]
    return moved


@functools.cache
def run(op, batch, dtype, device):
    """The arguments, the result and the gradients."""
    args = placed(op, sample(op, batch), dtype, device)
    result = op.call(*args)
    return args, result, gradients(result, args) if op.differentiable else []
