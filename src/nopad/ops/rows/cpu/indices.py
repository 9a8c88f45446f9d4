"""Index vectors: checking and searching them, numbering their values, and sorting by counting."""

import numpy as np

from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.simd import any_lane, count_bits, lanes, load_as, lowest_bit
from nopad.ops.rows.cpu.long_loops import fill, poll_at
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import first_outside

NO_KEY = -1
# The modes that refuse negative indices too, each with the operator and argument that it names.
ID_MODES = {"embedding": ("Embedding", "input"), "embedding_bag": ("embedding_bag", "ids.values")}
_WORDS_PER_KEY = 8  # a longer bitmap costs more than sorting the keys does


def resolve(indices: HostArray, size: int, mode: str) -> HostArray:
    """Return the flat positions in `[0, size)` that `indices` stand for.

    `mode` is one of `take`'s, or of `ID_MODES`.
    """
    flat = indices.reshape(-1)
    if (bad := first_outside(flat, 0, size)) is None:
        return flat
    if mode in ID_MODES:
        op, name = ID_MODES[mode]
        raise IndexError(
            f"{op}: {_entry(name, indices, bad)}, but the table has {size} rows, so ids "
            f"must be in [0, {size}). Map unknown tokens to a reserved row, or use a larger table."
        )
    if size == 0:
        raise IndexError(
            f"take: the axis is empty, so none of the {flat.size} indices can be taken from it."
        )
    if mode == "clip":
        return flat.clip(0, size - 1)
    if mode == "raise" and (bad := first_outside(flat, -size, size)) is not None:
        raise IndexError(
            f"take: {_entry('indices', indices, bad)}, but the axis has size {size}, so indices "
            f"must be in [{-size}, {size}). Pass mode='clip' or 'wrap' to allow others."
        )
    return flat % size


def _entry(name: str, indices: HostArray, at: int) -> str:
    place = np.unravel_index(at, indices.shape)
    return f"{name}[{', '.join(map(str, place)) or '()'}] is {indices[place]}"


@inline
def all_below(call: Call, keys: HostArray, bound: int) -> bool:
    """Whether all of a vector is in `[0, bound)`."""
    step = lanes(np.int64)
    for at in range(0, len(keys), step):
        some = load_as(np.int64, keys, at, len(keys) - at)
        if any_lane((some < 0) | (some >= bound)):
            return False
        poll_at(call, at // step, 4)
    return True


@inline
def search(keys: HostArray, low: int, high: int, key: int) -> int:
    """The first place from `low` to `high` where the rising `keys` reach `key`."""
    while low < high:
        middle = (low + high) // 2
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def row_starts(call: Call, rows: int, stride: int) -> HostArray:
    starts = allocate(call, rows, np.int64)
    for row in range(rows):
        starts[row] = row * stride
    return starts


def renumber(indices: HostArray, size: int, mode: str = "raise") -> tuple[HostArray, HostArray]:
    """The distinct positions that `resolve` gives, rising, and each one's rank among them."""
    keys = indices.ravel()
    if size // 64 > _WORDS_PER_KEY * len(keys) + 1024:
        distinct, ranks = np.unique(resolve(indices, size, mode), return_inverse=True)
        return distinct.astype(np.int64, copy=False), ranks.astype(keys.dtype, copy=False)
    room, ranks = memory.empty(min(len(keys), size), np.int64), memory.empty(len(keys), keys.dtype)
    if (count := _renumber(keys, size, room, ranks)) < 0:
        count = _renumber(resolve(indices, size, mode), size, room, ranks)
    return room[:count].copy(), ranks


@entry
def _renumber(
    call: Call, keys: HostArray, bound: int, distinct: HostArray, ranks: HostArray
) -> int:
    if not all_below(call, keys, bound):
        return -1
    words, count = bound // 64 + 1, 0
    bitmap, before = allocate(call, words, np.int64), allocate(call, words, np.int64)
    fill(call, bitmap, 0)
    for at in range(len(keys)):
        bitmap[keys[at] >> 6] |= 1 << (keys[at] & 63)
        poll_at(call, at, 3)
    for word in range(words):
        before[word], bits = count, bitmap[word]
        while bits:
            distinct[count] = 64 * word + lowest_bit(bits)
            bits &= bits - 1
            count += 1
        poll_at(call, word, 20)
    for at in range(len(keys)):
        word, bit = keys[at] >> 6, keys[at] & 63
        ranks[at] = before[word] + count_bits(bitmap[word] & ~(-1 << bit))
        poll_at(call, at, 3)
    return count


def group(keys: HostArray, bound: int) -> tuple[HostArray, HostArray]:
    """Sort stably: key k is at positions `order[offsets[k] : offsets[k + 1]]`, in rising order."""
    offsets, order = memory.empty(bound + 1, np.int64), memory.empty(len(keys), np.int64)
    _group(keys, offsets, order)
    return offsets, order


@entry
def _group(call: Call, keys: HostArray, offsets: HostArray, order: HostArray) -> None:
    group_into(call, keys, NO_KEY, offsets, order)


@inline
def group_into(
    call: Call, keys: HostArray, skipped: int, offsets: HostArray, order: HostArray
) -> None:
    """`group`, with the group of key `skipped` left empty."""
    start_cursors(call, keys, skipped, offsets)
    for at in range(len(keys)):
        if keys[at] != skipped:
            order[advance(offsets, keys[at])] = at
        poll_at(call, at, 5)


@routine
def start_cursors(call: Call, keys: HostArray, skipped: int, offsets: HostArray) -> None:
    """Put where each group starts one place late, so that `advance` leaves the true offsets."""
    fill(call, offsets, 0)
    for at in range(len(keys)):
        offsets[keys[at] + 1] += keys[at] != skipped
        poll_at(call, at, 3)
    total = 0
    for at in range(len(offsets)):
        offsets[at], total = total, total + offsets[at]
        poll_at(call, at, 1)


@inline
def advance(offsets: HostArray, key: int) -> int:
    """Claim the next place in a key's group."""
    place = offsets[key + 1]
    offsets[key + 1] = place + 1
    return place
