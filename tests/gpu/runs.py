"""The runs of the operator table on the GPU. Each is made once, whichever test asks first."""

import functools

import numpy as np
import torch

from tests.table import LENGTHS, as_torch, gradients, operators

OPERATORS = operators()
BATCHES = LENGTHS | {"uneven": LENGTHS["mixed"], "short": [2, 0, 3]}
if not torch.cuda.is_available():  # the interpreter is slow, and most kernels loop over steps
    BATCHES |= {"uneven": [1, 0, 4, 2], "short": [1, 2], "single": [1]}
CASES = [
    ("uneven", "float32"),
    ("short", "float64"),
    ("single", "bfloat16"),
    ("all-empty", "float32"),
    ("no-sequences", "float32"),
]


def sample(op, batch):
    return op.sample(np.random.default_rng(0), BATCHES[batch])


@functools.cache
def run(op, batch, dtype, device):
    """The arguments, the result and the gradients."""
    args = as_torch(sample(op, batch), dtype, device)
    result = op.call(*args)
    return args, result, gradients(result, args) if op.differentiable else []
