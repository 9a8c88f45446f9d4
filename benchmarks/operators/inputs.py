"""Random inputs that the families share."""

import numpy as np
import torch

import nopad.nn


def text(rng, count):
    """Sentence lengths like those of web text: mean 17, long tail."""
    return np.clip(rng.lognormal(2.55, 0.75, count).astype(np.int64), 1, 150)


def between(low, high):
    return lambda rng, count: rng.integers(low, high + 1, count)


def floats(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def leaf(array, device):
    return torch.from_numpy(array).to(device).requires_grad_()


def sequences(values, lengths):
    return torch.as_tensor(values).detach().split(lengths.tolist())


def unpadded(padded, lengths):
    """The rows of a `(steps, batch, ...)` array, one sequence after another."""
    return torch.cat([torch.as_tensor(padded)[:n, i] for i, n in enumerate(lengths)])


def gradients(loss, *leaves):
    return torch.autograd.grad(loss, leaves)


def twins(name, *sizes, **options):
    """Torch's module and ours, with the same weights."""
    theirs, ours = (getattr(nn, name)(*sizes, **options) for nn in (torch.nn, nopad.nn))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours
