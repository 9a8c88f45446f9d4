"""Which rows a result's row reads. The input's gradient is a convolution too, so both use this."""

from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime.call import Call, allocate
from nopad.tensors.arrays import HostArray

NANOSECONDS_PER_MULTIPLY_ADD = 1 / 40
# The columns of `locate`: where a row's first tap falls, the first row and the length of the
# sequence that it reads, and the end of the row's own sequence.
FIRST_TAP, SOURCE, LENGTH, END = range(4)


class Windows(NamedTuple):
    """Tap t of position i falls at `i * stride + t * dilation + shift`.

    The source's rows lie `spacing` apart from 0 on, with zeros between and around them.
    """

    source_offsets: HostArray
    offsets: HostArray
    taps: int
    stride: int
    dilation: int
    shift: int
    spacing: int


@inline
def locate(call: Call, windows: Windows) -> HostArray:
    offsets, sources = windows.offsets, windows.source_offsets
    places = allocate(call, (offsets[len(offsets) - 1], 4), np.int64)
    for i in range(len(offsets) - 1):
        first, end = offsets[i], offsets[i + 1]
        source, length = sources[i], sources[i + 1] - sources[i]
        for row in range(first, end):
            place = places[row]
            place[FIRST_TAP] = (row - first) * windows.stride + windows.shift
            place[SOURCE], place[LENGTH], place[END] = source, length, end
    return places


@inline
def source_row(windows: Windows, place: HostArray, distance: int) -> int:
    """The row that lies `distance` past a first tap, or -1 for a zero."""
    at, between = place[FIRST_TAP] + distance, 0
    if windows.spacing > 1:
        at, between = divmod(at, windows.spacing)
    return place[SOURCE] + at if between == 0 and 0 <= at < place[LENGTH] else -1
