"""Sparse products beside SciPy and torch."""

from functools import partial

import numpy as np
import scipy.sparse
import torch

import nopad
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import floats


def _random_csr(rng, shape, density):
    # Not rng=, which the oldest supported SciPy lacks.
    csr = scipy.sparse.random_array(
        shape, density=density, format="csr", dtype=np.float32, random_state=rng
    )
    return csr, torch.sparse_csr_tensor(csr.indptr, csr.indices, csr.data, shape)


def dense_csr(rng, rows, inner, columns, density):
    a, (b, torch_b) = floats(rng, rows, inner), _random_csr(rng, (inner, columns), density)
    peers = {
        "scipy": partial(scipy.sparse.csr_array(a).__matmul__, b),
        "torch": partial(torch.matmul, torch.from_numpy(a).to_sparse_csr(), torch_b),
    }
    ours, expected = partial(nopad.dot, a, b, out_format="csr"), peers["scipy"]()
    traffic = expected.data.nbytes + expected.indices.nbytes
    layouts = {"torch": lambda product: nopad.to_format(product.to_dense().numpy(), "csr")}
    return Contest(ours, expected, peers, traffic=traffic, is_numpy=True, layouts=layouts)


def csr_dense(rng, shape, density, width, transpose=False):
    a, torch_a = _random_csr(rng, shape, density)
    b = floats(rng, shape[0 if transpose else 1], width)
    peers = {
        "scipy": partial((a.T if transpose else a).__matmul__, b),
        "torch": partial(torch.matmul, torch_a.t() if transpose else torch_a, torch.from_numpy(b)),
    }
    out_format = "row_sparse" if transpose else "dense"
    ours = partial(nopad.dot, a, b, transpose_a=transpose, out_format=out_format)
    return Contest(ours, peers["scipy"](), peers, is_numpy=True)


ROWS = {
    "dot-dense-csr": row(45, dense_csr, 256, 128, 1_000_000, 0.001),
    "dot-csr-dense": row(3.0, csr_dense, (20_000, 100_000), 0.0005, 64),
    "dot-csr-narrow": row(1.0, csr_dense, (20_000, 100_000), 0.0005, 17),
    "dot-csrT-dense": row(5.5, csr_dense, (4_000, 1_000_000), 0.00005, 64, transpose=True),
}
