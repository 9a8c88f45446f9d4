"""What the machine can do at best: OpenBLAS's matrix product, and a plain copy."""

from functools import partial

import numpy as np
import torch

from benchmarks.contest import one_round

_SIDE = 1536


def timer(contest):
    """A function that times the contest's work at the limiting rate, if it has one."""
    if contest.flops:
        a, b, out = np.ones((3, _SIDE, _SIDE), contest.dtype)
        product = partial(np.matmul, a, b, out=out)
        return lambda: one_round(product) * contest.flops / (2 * _SIDE**3)
    if contest.traffic:
        # Torch's copy, because NumPy's has one thread.
        source, out = torch.ones(2, contest.traffic // 8)
        return partial(one_round, partial(out.copy_, source))
    return None
