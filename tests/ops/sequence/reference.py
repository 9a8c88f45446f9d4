"""The sequence operators on nested Python lists of torch rows."""

from itertools import accumulate, pairwise

import torch

from nopad import Ragged

POOLS = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "sqrt": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "max": lambda rows: rows.max(0).values,
    "min": lambda rows: rows.min(0).values,
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def nest(values, lod=()):
    items = list(values)
    for offsets in reversed(lod):
        items = [items[first:last] for first, last in pairwise(offsets.tolist())]
    return items


def unnest(items, depth, model):
    lod = []
    for _ in range(depth):
        lod.append([0, *accumulate(map(len, items))])
        items = [child for item in items for child in item]
    values = torch.stack(items) if items else model[:0]
    return Ragged(values, *lod) if lod else values


def parts(x):
    return (x.values, x.lod) if isinstance(x, Ragged) else (x, ())


def sequences(x):
    return [x.values[first:last] for first, last in pairwise(x.offsets.tolist())]


def pool(x, mode, pad_value=0.0):
    pad = x.values.new_full(x.values.shape[1:], pad_value)
    pooled = unnest([POOLS[mode](s) if len(s) else pad for s in sequences(x)], 0, x.values)
    return Ragged(pooled, *x.lod[:-1]) if x.lod[:-1] else pooled


def running_sums(x):
    return x.with_values(torch.cat([x.values[:0], *[rows.cumsum(0) for rows in sequences(x)]]))


def softmax(x):
    return x.with_values(torch.cat([x.values[:0], *(s.softmax(0) for s in sequences(x))]))


def reverse(x):
    return x.with_values(torch.cat([x.values[:0], *(s.flip(0) for s in sequences(x))]))


def expand(x, y, level=-1):
    values, lod = parts(x)
    pairs = zip(nest(values, lod), y.lod[level].diff().tolist(), strict=True)
    return unnest([item for item, count in pairs for _ in range(count)], len(lod), values)


def concat(inputs):
    groups = zip(*map(sequences, inputs), strict=True)
    joined = unnest([list(torch.cat(group)) for group in groups], 1, inputs[0].values)
    return Ragged(joined.values, *inputs[0].lod[:-1], joined.offsets)


def split(x, mask, level=0):
    values, lod = parts(x)
    pairs = list(zip(nest(values, lod[level:]), mask.tolist(), strict=True))
    sides = [[item for item, flag in pairs if flag == side] for side in (True, False)]
    return tuple(unnest(side, len(lod) - level, values) for side in sides)


def merge(if_true, if_false, mask):
    values, lod = parts(if_true)
    sides = {True: iter(nest(values, lod)), False: iter(nest(*parts(if_false)))}
    return unnest([next(sides[flag]) for flag in mask.tolist()], len(lod), values)


def steps(x, level=0):
    ranked = sorted(nest(x.values, x.lod[level:]), key=len, reverse=True)
    count = max([1, *map(len, ranked)])
    columns = [[item[t] for item in ranked if len(item) > t] for t in range(count)]
    return [unnest(column, len(x.lod) - level - 1, x.values) for column in columns]
