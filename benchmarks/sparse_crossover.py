"""Find the density above which NumPy's dense product beats each sparse one.

    python benchmarks/sparse_crossover.py [--size 4096] [--width 256]

Sparse operands are square, and the time to make them dense is not counted. NumPy and nopad both
take their thread count from OMP_NUM_THREADS.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import nopad

# The storage of a and of b (".T" if transposed), and of the result.
PRODUCTS = [
    ("csr", "dense", "dense"),
    ("csr.T", "dense", "dense"),
    ("csr.T", "dense", "row_sparse"),
    ("dense", "csr", "dense"),
    ("dense", "csr", "csr"),
    ("dense", "csr.T", "dense"),
    ("csr", "row_sparse", "dense"),
    ("csr.T", "row_sparse", "dense"),
    ("csr", "csr", "csr"),
    ("row_sparse", "dense", "dense"),
    ("dense", "row_sparse", "dense"),
]
LOWEST_DENSITY = 0.001
BISECTIONS = 5


def operand(storage: str, shape: tuple[int, int], density: float) -> Any:
    rng = np.random.default_rng(0)
    if storage.startswith("csr"):
        return scipy.sparse.csr_array(rng.random(shape, np.float32) < density, dtype=np.float32)
    values = rng.standard_normal(shape, np.float32)
    if storage == "dense":
        return values
    rows = np.flatnonzero(rng.random(shape[0]) < density)
    return nopad.RowSparse(values[rows], rows, shape)


def seconds(call: Callable[[], object], budget: float) -> float:
    time.sleep(budget)  # the other library's threads are still spinning
    call()
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def dense_wins(product: tuple[str, str, str], density: float, args: argparse.Namespace) -> bool:
    left, right, out_format = product
    rows = args.width if left == "dense" else args.size
    columns = args.size if left == "dense" or right == "csr" else args.width
    a = operand(left, (rows, args.size), density)
    # Beside a CSR matrix, whose density is the one sought, half of the rows are stored.
    b_density = 0.5 if left.startswith("csr") and right == "row_sparse" else density
    b = operand(right, (args.size, columns), b_density)
    options = {"transpose_a": left.endswith(".T"), "transpose_b": right.endswith(".T")}
    sparse = partial(nopad.dot, a, b, out_format=out_format, **options)
    dense = partial(nopad.dot, nopad.to_format(a, "dense"), nopad.to_format(b, "dense"), **options)
    return seconds(dense, args.seconds) < seconds(sparse, args.seconds)


def crossover(loses: Callable[[float], bool]) -> str:
    # Climb from below, since a sparse product can take minutes on a full matrix.
    low, high = 0.0, LOWEST_DENSITY
    while not loses(high):
        if high == 1:
            return "never"
        low, high = high, min(4 * high, 1)
    if not low:
        return f"below {LOWEST_DENSITY:.1%}"
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if loses(middle) else (middle, high)
    return f"{math.sqrt(low * high):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096, help="side of a sparse operand")
    parser.add_argument("--width", type=int, default=256, help="other side of a dense operand")
    parser.add_argument("--seconds", type=float, default=0.15, help="time for each measurement")
    args = parser.parse_args()
    print("| `a` | `b` | Result | Dense wins above |\n| --- | --- | --- | --- |")
    for product in PRODUCTS:
        density = crossover(partial(dense_wins, product, args=args))
        print(f"| {' | '.join(product)} | {density} |", flush=True)


if __name__ == "__main__":
    main()
