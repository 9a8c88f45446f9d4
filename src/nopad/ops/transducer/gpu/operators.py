"""The two losses and their gradients. The arguments are the CPU back end's.

Cells go through the joiner a chunk at a time, so that only a chunk's logits are ever held. The
products are torch's, written into buffers, which autocast leaves alone.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nopad.gpu.checks import refuse_finite_masks, refuse_probabilities
from nopad.gpu.launch import device_copy, device_offsets, launch
from nopad.ops.transducer.gpu.cells import fill_slopes, record
from nopad.ops.transducer.gpu.lattice import advance, retreat
from nopad.ops.transducer.inputs import Joined, Logits
from nopad.ops.transducer.tape import BLANK, LABEL, NO_LABEL, PLANES, cell_offsets, least_share
from nopad.tensors.arrays import like, to_host

_CHUNK_BYTES = 128 << 20
_INDEX_BYTES = 128  # for each cell of a chunk, with what it takes to compute them
_STRIPS = (32, 128, 512)  # a thread for each prefix
_TILE_SCORES, _TILE_CLASSES, _TILE_CELLS = 2048, 512, 128


class _Cells(NamedTuple):
    """A vector for each field. Numbers, frames and prefixes count through the batch."""

    places: Tensor
    nexts: Tensor
    utterances: Tensor
    numbers: Tensor
    frames: Tensor
    prefixes: Tensor


class _Batch:
    def __init__(self, given: Logits | Joined) -> None:
        self.frames, self.labels, self.blank = given.frames, given.labels, given.blank
        device, cells = given[0].device, cell_offsets(self.frames, self.labels)
        self.cells, self.targets = int(cells[-1]), pad(like(given.targets, given[0]), (0, 1))
        self.offsets = (
            device_offsets(self.frames, device),
            device_offsets(self.labels, device),
            device_copy(cells, device),
        )

    def chunks(self, cell_bytes: int, places: Tensor | None = None) -> Iterator[_Cells]:
        """The cells at `places` of the tape, or else all."""
        size = max(1, _CHUNK_BYTES // (cell_bytes + _INDEX_BYTES))
        count = self.cells if places is None else len(places)
        for first in range(0, count, size):
            last = min(first + size, count)
            if places is None:
                yield self._locate(torch.arange(first, last, device=self.targets.device))
            else:
                yield self._locate(places[first:last])

    def _locate(self, places: Tensor) -> _Cells:
        frame_offsets, label_offsets, offsets = self.offsets
        utterances = torch.searchsorted(offsets[1:], places, right=True)
        first_frame, first_label, first_cell = (each[utterances] for each in self.offsets)
        frames, size = frame_offsets.diff()[utterances], label_offsets.diff()[utterances]
        row, u = (places - first_cell) // (size + 1), (places - first_cell) % (size + 1)
        t, label = (row - u) % frames, first_label + u
        nexts = self.targets[label].masked_fill_(u == size, NO_LABEL)
        numbers = first_cell + t * (size + 1) + u
        return _Cells(places, nexts, utterances, numbers, first_frame + t, label + utterances)

    def sweep(self, kernel: object, *arrays: Tensor, cells: _Cells) -> None:
        """Start a kernel of `cells.py`, whose `arrays` end with the logits and their rows."""
        count, classes = len(cells.places), arrays[-2].shape[1]
        width = min(1 << (classes - 1).bit_length(), _TILE_CLASSES)
        height = min(_TILE_SCORES // width, _TILE_CELLS)
        args = *arrays, cells.places, cells.nexts, count, self.cells, classes, self.blank
        launch(kernel, (-(-count // height),), *args, CELLS=height, CLASSES=width)

    def sum_paths(self, op: str, tape: Tensor, goes_back: bool) -> Tensor:
        """Return the losses, and if `goes_back`, replace the tape's scores by shares."""
        count, frames = self.frames.sequences, self.frames.rows
        trail, edges = tape.new_empty((2, self.cells * goes_back)), tape.new_empty((2, 2, frames))
        totals = tape.new_empty((count, 2))
        size = next((size for size in _STRIPS if size > self.labels.longest), _STRIPS[-1])
        args = tape, trail, edges, totals, self.offsets, self.cells, frames
        strip = {"PREFIXES": size, "num_warps": -(-size // 32)}
        launch(advance, (count,), *args, int(goes_back), **strip)
        if goes_back:  # the loss itself is right
            refuse_finite_masks(op, totals[:, 0])
            launch(retreat, (count,), *args, **strip)
        return totals[:, 0].clone(memory_format=torch.contiguous_format)


def loss(*args: Any) -> tuple[Tensor, Tensor]:
    given, goes_back = Logits(*args[:-1]), args[-1]
    given.check(to_host(given.targets))
    batch, logits = _Batch(given), given.logits
    refuse_probabilities("rnnt_loss", logits)
    tape = logits.new_empty((PLANES, batch.cells))
    for cells in batch.chunks(0):
        batch.sweep(record, tape, logits, cells.numbers, cells=cells)
    return batch.sum_paths("rnnt_loss", tape, goes_back), tape


def loss_backward(weights: Tensor, tape: Tensor, *args: Any) -> Tensor:
    """The caller's targets may have changed since. The kernel only compares them."""
    batch = _Batch(given := Logits(*args))
    gradient = torch.empty_like(given.logits)
    for cells in batch.chunks(0):
        arrays = gradient, weights[cells.utterances], tape, given.logits, cells.numbers
        batch.sweep(fill_slopes, *arrays, cells=cells)
    return gradient


def joined_loss(*args: Any) -> tuple[Tensor, Tensor]:
    given, goes_back = Joined(*args[:-1]), args[-1]
    given.check(to_host(given.targets))
    batch = _Batch(given)
    tape = given.encoded.new_empty((PLANES, batch.cells))
    for cells in batch.chunks(_bytes_per_cell(given.weight)):
        logits, rows = _join(cells, given)[1:]
        batch.sweep(record, tape, logits, rows, cells=cells)
        del logits  # before the next chunk's are made
    return batch.sum_paths("transducer_loss", tape, goes_back), tape


def joined_loss_backward(weights: Tensor, tape: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The host waits once, to learn how many cells matter."""
    given, needs_weight = Joined(*args[:-1]), args[-1]
    batch, weight = _Batch(given), given.weight
    d_encoded, d_predicted, d_weight = map(torch.zeros_like, given[:3])
    d_bias = weight.new_zeros(len(weight))
    is_negligible = tape[BLANK] + tape[LABEL] < least_share(tape.itemsize)  # NaN is not
    for cells in batch.chunks(_bytes_per_cell(weight), (~is_negligible).nonzero()[:, 0]):
        hidden, slopes, rows = _join(cells, given)
        batch.sweep(fill_slopes, slopes, weights[cells.utterances], tape, slopes, rows, cells=cells)
        d_bias += slopes.sum(0)
        if needs_weight:
            d_weight.addmm_(slopes.T, hidden)
        d_hidden = torch.mm(slopes, weight, out=torch.empty_like(hidden))
        if given.activation == "tanh":
            d_hidden.addcmul_(d_hidden, hidden.square_(), value=-1)
        else:
            d_hidden.masked_fill_(hidden <= 0, 0)
        # Unlike `index_add_`, this adds in a fixed order.
        d_encoded.index_put_((cells.frames,), d_hidden, accumulate=True)
        d_predicted.index_put_((cells.prefixes,), d_hidden, accumulate=True)
        del hidden, slopes, d_hidden  # before the next chunk's are made
    return d_encoded, d_predicted, d_weight, d_bias


def _bytes_per_cell(weight: Tensor) -> int:
    return (weight.shape[0] + 2 * weight.shape[1]) * weight.itemsize


def _join(cells: _Cells, given: Joined) -> tuple[Tensor, Tensor, Tensor]:
    """The cells' hidden rows and logits, and the numbers of those rows."""
    encoded, predicted, weight, bias = given[:4]
    hidden = encoded.index_select(0, cells.frames).add_(predicted.index_select(0, cells.prefixes))
    hidden = hidden.tanh_() if given.activation == "tanh" else hidden.relu_()
    logits = hidden.new_empty((len(hidden), len(weight)))
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    torch.addmm(bias, hidden, weight.T, out=logits)
    return hidden, logits, torch.arange(len(hidden), device=hidden.device)
