"""The CTC loss, its gradient and best-path decoding. The arguments are the CPU back end's."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nopad.gpu import wide
from nopad.gpu.checks import refuse_finite_masks, refuse_probabilities
from nopad.gpu.launch import device_copy, device_offsets, launch
from nopad.ops.ctc.checks import as_slots, check_labels
from nopad.ops.ctc.gpu.frames import fill_gradient, fill_norms, fill_occupancy
from nopad.ops.ctc.gpu.recursion import sweep
from nopad.tensors.arrays import HostArray, like, to_host
from nopad.tensors.offsets import from_lengths
from nopad.tensors.shape import Shape

# Above this, the frames are cut into segments, each recomputed from a checkpoint on the way back.
# The bits are the same either way.
_WORKSPACE_BYTES = 256 << 20
_PAIR_BLOCKS = (64, 256, 512)  # a thread for each pair
_OCCUPANCY_TILE = {"FRAMES": 16, "LABELS": 32, "SLOTS": 64}
_TILE_SCORES, _TILE_CLASSES = 1024, 512
_MOST_PROGRAMS = 65535  # on a grid's second axis


def forward(
    logits: Tensor,
    shape: Shape,
    labels: Tensor,
    label_shape: Shape,
    blank: int,
    normalize: bool,
    zero_infinity: bool,
    slots: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, and the norms and `(frames, slots)` occupancy that `backward` needs."""
    (rows, classes), device = logits.shape, logits.device
    check_labels("ctc_loss", to_host(labels), label_shape.offsets, classes, blank)
    frames, sizes = shape.lengths, label_shape.lengths
    count, most_pairs = len(frames), int(sizes.max(initial=0)) + 1
    slots = as_slots(slots, classes, label_shape)
    refuse_probabilities("ctc_loss", logits)

    trail_widths = sizes if slots else np.zeros_like(sizes)
    segment, segments = _cut(frames, trail_widths)
    trail_bounds = from_lengths(np.minimum(frames, segment) * trail_widths)
    trail_size, all_pairs = int(trail_bounds[-1]), len(labels) + count
    batch = device_offsets(shape, device), like(labels, logits), device_offsets(label_shape, device)
    trail_offsets = device_copy(trail_bounds, device)
    norms = _frame_norms(logits) if normalize else logits.new_zeros((rows, 2), dtype=torch.float64)
    losses, occupancy = logits.new_empty(count), logits.new_empty((rows, slots))
    table = partial(logits.new_empty, dtype=wide.kind_for(logits))
    states, edges = table((3 + segments, 2, all_pairs)), table((2, 2, rows))
    results = table((2, trail_size)), trail_offsets, table(count)
    narrow_norms = norms.to(logits.dtype)  # so that no step converts a float64
    pairs = next((block for block in _PAIR_BLOCKS if block >= most_pairs), _PAIR_BLOCKS[-1])

    def run_sweep(index: int, directions: int) -> None:
        arrays = logits, narrow_norms, batch, states, edges, *results, losses
        numbers = rows, classes, blank, all_pairs, trail_size, segment, index, int(zero_infinity)
        launch(
            sweep, (count, directions), *arrays, *numbers, PAIRS=pairs, num_warps=-(-pairs // 32)
        )

    for index in range(segments - 1 if slots else segments):
        run_sweep(index, directions=1)
    for index in reversed(range(segments if slots else 0)):
        run_sweep(index, directions=2)
        grid = _frame_grid(count, min(rows, count * segment), _OCCUPANCY_TILE["FRAMES"])
        numbers = classes, blank, slots, trail_size, segment, index
        launch(fill_occupancy, grid, occupancy, norms, batch, *results, *numbers, **_OCCUPANCY_TILE)
    if slots:  # the loss itself is right
        refuse_finite_masks("ctc_loss", losses)
    return losses, norms, occupancy


def backward(
    weights: Tensor,
    logits: Tensor,
    shape: Shape,
    labels: Tensor,
    label_shape: Shape,
    norms: Tensor,
    occupancy: Tensor,
    blank: int,
    normalize: bool,
) -> Tensor:
    """The gradient of the losses times `weights`: the softmax, if any, minus the occupancy."""
    (rows, classes), device = logits.shape, logits.device
    gradient, tile = torch.empty_like(logits), _score_tile(classes)
    # The caller's labels may have changed since. The kernel skips a label that is not a class.
    batch = device_offsets(shape, device), like(labels, logits), device_offsets(label_shape, device)
    args = gradient, weights, logits, norms, occupancy, batch, classes, blank, occupancy.shape[1]
    grid = _frame_grid(len(weights), rows, tile["FRAMES"])
    launch(fill_gradient, grid, *args, NORMALIZE=normalize, **tile)
    return gradient


def _cut(frames: HostArray, trail_widths: HostArray) -> tuple[int, int]:
    """The length of a segment, and how many the longest sequence has."""
    longest, cells = int(frames.max(initial=1)), _WORKSPACE_BYTES // 16  # a wide number each way
    if frames @ trail_widths <= cells:
        return longest, 1
    # Below the square root, checkpoints would outweigh the trail that they save.
    segment = max(cells // int(trail_widths.sum()), math.isqrt(longest))
    return segment, -(-longest // segment)


def _frame_norms(logits: Tensor) -> Tensor:
    rows, classes = logits.shape
    norms, tile = logits.new_empty((rows, 2), dtype=torch.float64), _score_tile(classes)
    grid, is_paired = (-(-rows // tile["FRAMES"]),), wide.kind_for(logits) != norms.dtype
    launch(fill_norms, grid, logits, norms, rows, classes, PAIRED=is_paired, **tile)
    return norms


def _score_tile(classes: int) -> dict[str, int]:
    width = min(1 << (classes - 1).bit_length(), _TILE_CLASSES)
    return {"FRAMES": _TILE_SCORES // width, "CLASSES": width}


def _frame_grid(sequences: int, rows: int, tile_frames: int) -> tuple[int, int]:
    """For each sequence, enough programs for twice the mean length. They loop if it is longer."""
    return sequences, min(-(-2 * rows // max(1, sequences * tile_frames)), _MOST_PROGRAMS)


def greedy_decode(logits: Tensor, shape: Shape, blank: int) -> tuple[Tensor, Tensor]:
    """Return the labels, on the device, and their offsets, on the host."""
    bounds = device_offsets(shape, logits.device)
    path = logits.argmax(1)
    zero = path.new_zeros(1)
    previous = torch.cat([zero, path]).index_fill_(0, bounds, blank)[:-1]
    spells = (path != blank) & (path != previous)
    return path[spells], torch.cat([zero, spells.cumsum(0)])[bounds].cpu()
