"""The feature extractor as Python sees it: packed from plain weights, called, and stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nopad.cpu.formats import FLOAT, FORMATS
from nopad.cpu.runtime import memory
from nopad.models.speech.convolutions import (
    CONVOLUTION_EPSILON,
    TASK_FRAMES,
    Convolutions,
    extract,
)
from nopad.ops.linear.cpu.rows import ACTIVATIONS, MIXED
from nopad.ops.linear.cpu.weights import Matrix, pack, repack, rounded, unpack
from nopad.tensors.arrays import HostArray

Pair = tuple[HostArray, HostArray]
"""A weight and its bias, or a norm's gains and shifts."""

_VARIANCE_FLOOR = 1e-7  # of a waveform that is standardised


class Design(NamedTuple):
    """All of an extractor but its matrices, in plain terms."""

    taps: Sequence[int]
    strides: Sequence[int]
    channels: int  # of a frame
    standardises: bool  # whether each waveform first gets a mean of 0 and a variance of 1
    group_norm: Pair | None  # of the first layer: each channel, over the whole waveform
    norms: Sequence[Pair | None]  # of each row: one before each activation, and one at the end
    epsilon: float  # of the last
    activation: str


class Extractor:
    """Frame i is made of `reach` samples, from `i * hop` on. There are at least two layers."""

    def __init__(self, design: Design, matrices: Sequence[Matrix], precision: str) -> None:
        self._design, self._precision, (first, *later) = design, precision, matrices
        taps, strides, width = design.taps, design.strides, first.units
        self.hop = math.prod(strides)
        self.reach = 1 + sum((size - 1) * math.prod(strides[:at]) for at, size in enumerate(taps))
        self._filters = unpack(first)[0]["words"].astype(np.float64)
        longest = max(it.length for it in later)
        panels = memory.aligned((len(later), width * longest), later[0].panels.dtype)
        factors = np.zeros((len(later), width * max(taps[1:])), np.float32)
        for at, matrix in enumerate(later):
            panels[at, : matrix.panels.size] = matrix.panels[0]
            factors[at, : matrix.factors.size] = matrix.factors[0]
        norms = [np.array(it or ([], []), np.float32) for it in design.norms]
        self._net = Convolutions(
            first=first,
            panels=panels,
            bias=np.concatenate([it.bias for it in later]),
            factors=factors,
            lengths=np.array([it.length for it in later], np.int64),
            taps=np.array(taps, np.int64),
            strides=np.array(strides, np.int64),
            norms=np.array([_padded(it, 2, width) for it in norms]),
            normed=np.array([it.shape[1] for it in norms], np.int64),
            epsilon=float(design.epsilon),
            activation=ACTIVATIONS.index(design.activation),
        )
        # The same matrices, for a pickle, with no second copy of their panels.
        self._matrices = [first] + [
            it._replace(panels=panels[at : at + 1, : it.panels.size]) for at, it in enumerate(later)
        ]

    @classmethod
    def of_weights(cls, design: Design, layers: Sequence[Pair], precision: str) -> "Extractor":
        """Each weight is `(outputs, inputs, taps)`."""
        # Whole panels on any processor, so that the rows of a product's result lie end to end.
        width, matrices = -(-max(len(bias) for _, bias in layers) // MIXED) * MIXED, []
        for at, (weight, bias) in enumerate(layers):
            inputs, form = (width, FORMATS[precision]) if at else (1, FLOAT)
            by_tap = _padded(weight, width, inputs, weight.shape[2]).swapaxes(1, 2)
            matrix = np.ascontiguousarray(by_tap).reshape(width, -1)
            words = rounded(f"convolution {at}", "weight", matrix, _padded(bias, width), form)
            matrices.append(pack([words], 1))
        return cls(design, matrices, precision)

    def count_frames(self, samples: HostArray) -> HostArray:
        return np.maximum((samples - self.reach) // self.hop + 1, 0)

    def __call__(self, waveforms: Sequence[HostArray]) -> HostArray:
        """`(frames, channels)`, of waveforms that each make a frame or more."""
        design = self._design
        with np.errstate(all="ignore"):  # a sample that is not finite spoils its waveform, no more
            heard = [_standardised(it) if design.standardises else it for it in waveforms]
            scales = [self._scales(it, *design.group_norm) for it in heard if design.group_norm]
            samples = np.concatenate(heard, dtype=np.float32)
        tasks, sample, frame = [], 0, 0
        for number, waveform in enumerate(heard):
            frames = (len(waveform) - self.reach) // self.hop + 1
            for first in range(0, frames, TASK_FRAMES):
                count = min(TASK_FRAMES, frames - first)
                tasks.append((number, sample + first * self.hop, frame + first, count))
            sample, frame = sample + len(waveform), frame + frames
        out = memory.empty((frame, design.channels), np.float32)
        table = np.array(scales, np.float32).reshape(-1, 2, len(self._filters))
        extract(self._net, samples, np.array(tasks, np.int64), table, out)
        return out

    def _scales(self, waveform: HostArray, gains: HostArray, shifts: HostArray) -> HostArray:
        """What the group norm does to each channel of this waveform.

        The layer is linear, so its means and variances follow from those of the few taps, with no
        pass over its rows. BLAS would give other bits at other thread counts.
        """
        filters, (taps, *_), (stride, *_) = self._filters, self._design.taps, self._design.strides
        by_tap = sliding_window_view(waveform, taps)[::stride].T.astype(np.float64, order="C")
        centre = by_tap.mean(axis=1)
        by_tap -= centre[:, None]
        covariance = np.einsum("in,jn->ij", by_tap, by_tap) / by_tap.shape[1]
        means = np.einsum("ci,i->c", filters, centre) + self._net.first.bias[0]
        variances = (np.einsum("ci,ij->cj", filters, covariance) * filters).sum(axis=1)
        factors = _padded(gains, len(filters)) / np.sqrt(variances.clip(0) + CONVOLUTION_EPSILON)
        return np.array([factors, _padded(shifts, len(filters)) - means * factors])

    def stored(self) -> dict[str, Any]:
        design, matrices = self._design._asdict(), [*map(unpack, self._matrices)]
        return {"design": design, "matrices": matrices, "precision": self._precision}

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> "Extractor":
        (first, *later), precision = stored["matrices"], stored["precision"]
        matrices = [repack(first), *(repack(it, FORMATS[precision]) for it in later)]
        return cls(Design(**stored["design"]), matrices, precision)


def _padded(array: HostArray, *shape: int) -> HostArray:
    return np.pad(array, [(0, size - own) for size, own in zip(shape, array.shape, strict=True)])


def _standardised(waveform: HostArray) -> HostArray:
    wide = waveform.astype(np.float64)
    return ((wide - wide.mean()) / np.sqrt(wide.var() + _VARIANCE_FLOOR)).astype(np.float32)
