"""`take` in plain torch, one index at a time."""

import torch


def take(a, indices, axis=0, mode="raise"):
    axis %= a.ndim
    size = a.shape[axis]
    place = {
        "raise": lambda i: range(size)[i],
        "clip": lambda i: min(max(i, 0), size - 1),
        "wrap": lambda i: i % size,
    }[mode]
    slices = [a.narrow(axis, place(i), 1) for i in indices.flatten().tolist()]
    joined = torch.cat([a.narrow(axis, 0, 0), *slices], axis)
    return joined.reshape(a.shape[:axis] + indices.shape + a.shape[axis + 1 :])
