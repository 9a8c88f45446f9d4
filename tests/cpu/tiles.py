"""The inner loops of the matrix product, as the compiler leaves them."""

import re

import numpy as np

from nopad.cpu.compiler import linker
from nopad.cpu.compiler.boundary import kind_of
from nopad.cpu.gemm import Rows, leading, multiply

_TIGHT_LOOP = r"(?ms)^(\.?LBB\w+):((?:(?!^\.?LBB).)*?)(?:j\w+|b\.\w+)\s+\1$"


def assembly(word):
    """For operands whose words have that dtype."""
    sums, words, at = np.empty(0, np.float32), np.empty(0, word), np.empty(0, np.int64)
    args = Rows(sums, at, 0), Rows(sums, at, 0), Rows(words, at, 0), 1, words, 0, 0, leading(0)
    return linker.assembly(multiply.build(tuple(map(kind_of, args))))


def loops(word, instruction, least):
    """Describe each x86 loop that has the instruction at least so often."""
    for _, body in re.findall(_TIGHT_LOOP, assembly(word)):
        if len(re.findall(instruction, body)) >= least:
            spills = re.search(r"mm\d+, .*\(%r[sb]p\)", body)
            yield f"{max(re.findall('[xyz]mm', body))}, {'spills' if spills else 'no spill'}"
