"""The steps that the modules take differently while they are exported to ONNX."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import unless_exported, unless_jit_traced


def run_packed(
    run: Callable[..., Any], packed: PackedSequence, hx: Any, with_cells: bool
) -> tuple[Any, Any, Any]:
    """`run`, which takes a `Ragged`, on a `PackedSequence` whose sizes are not yet known."""
    x, repack = _unpack(packed)
    y, cells, state = run(x, _reordered(hx, packed.sorted_indices), with_cells)

    def pack(part: Ragged) -> PackedSequence:
        data, sizes = repack(part.values)
        return PackedSequence(data, sizes, packed.sorted_indices, packed.unsorted_indices)

    return pack(y), pack(cells) if with_cells else None, _reordered(state, packed.unsorted_indices)


def _unpack_by_padding(packed: PackedSequence) -> tuple[Ragged, Callable[..., Any]]:
    """The tracing exporter has no packed form: it cancels each packing against an unpacking."""
    padded, lengths = pad_packed_sequence(PackedSequence(packed.data, packed.batch_sizes))
    lengths = lengths.long()  # in the file, they are int32
    live = torch.arange(padded.shape[0]) < lengths[:, None]
    sequence, step = live.nonzero(as_tuple=True)
    places = step * padded.shape[1] + sequence

    def repack(values: Tensor) -> Any:
        dense = spread(values, places.to(values.device), padded.shape[0], padded.shape[1], 0)
        return pack_padded_sequence(dense, lengths)[:2]

    return Ragged.from_lengths(padded.flatten(0, 1)[places], lengths), repack


@unless_jit_traced(_unpack_by_padding)
def _unpack(packed: PackedSequence) -> tuple[Ragged, Callable[..., Any]]:
    sizes, rows = packed.batch_sizes, packed.data.shape[0]
    if sizes.is_floating_point():  # as torch's shape rule for packing wrongly leaves them
        raise NotImplementedError(
            "torch.onnx.export: this exporter cannot translate pack_padded_sequence. Use "
            "Ragged.from_padded and to_padded, or pass dynamo=False."
        )
    starts, places = sizes.cumsum(0) - sizes, torch.arange(rows)
    marks = torch.zeros_like(places).scatter(0, starts, torch.ones_like(starts))
    step = marks.cumsum(0) - 1
    rank = places - starts[step]
    order = packed.sorted_indices
    count: Any = sizes[0].item() if order is None else order.shape[0]
    lengths = (torch.arange(count)[:, None] < sizes).sum(1)
    back = (lengths.cumsum(0) - lengths)[rank] + step
    x = packed.data[torch.zeros_like(places).scatter(0, back, places)]
    return Ragged.from_lengths(x, lengths), lambda values: (values[back], sizes)


def _reordered(state: Any, order: Tensor | None) -> Any:
    if isinstance(state, tuple | list):
        return tuple(_reordered(part, order) for part in state)
    return state if state is None or order is None else state.index_select(1, order)


def within_norm(table: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """The table with every row as a look-up with `max_norm` would leave it: a file edits none."""
    norms = torch.linalg.vector_norm(table, norm_type, dim=1, keepdim=True)
    return torch.where(norms > max_norm, table * (max_norm / (norms + 1e-7)), table)


def spread(values: Tensor, places: Tensor, first: int, second: int, filler: int) -> Tensor:
    """A `(first, second, ...)` tensor with `values` at the flat `places`, else `filler`."""
    flat = values.new_full((first * second, *values.shape[1:]), filler).index_put((places,), values)
    return folded(flat, first, second)


def _folded_by_index(rows: Tensor, first: int, second: int) -> Tensor:
    """ONNX's Reshape would take a size of 0 for "as before"."""
    starts = torch.arange(first, device=rows.device)[:, None] * second
    return rows[starts + torch.arange(second, device=rows.device)]


@unless_exported(_folded_by_index)
def folded(rows: Tensor, first: int, second: int) -> Tensor:
    """`rows` as `(first, second, ...)`."""
    return rows.view(first, second, *rows.shape[1:])
