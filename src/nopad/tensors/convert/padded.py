"""Between `Ragged` and a padded array, `(batch, steps, ...)`."""

from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, check_room, dtype_name, full, like, namespace, to_host
from nopad.tensors.checks import as_array, as_int, as_integers, check_shape, first_outside
from nopad.tensors.shape import Shape
from nopad.torch_bridge.forms import NO_SUCH_ROW, as_size, provided, unless_exported

_FROM, _TO = "Ragged.from_padded", "Ragged.to_padded"


def unpad(padded: Any, lengths: Any) -> tuple[Array, Array]:
    """Return the rows within `lengths`, and their offsets."""
    padded = as_array(_FROM, "padded", padded)
    check_shape(_FROM, "padded", padded, "batch", "steps", *padded.shape[2:])
    lengths = as_integers(_FROM, "lengths", lengths)
    check_shape(_FROM, "lengths", lengths, padded.shape[0])
    return _unpad(padded, lengths)


def unmask(padded: Any, mask: Any) -> tuple[Array, Array]:
    """Return the rows where `mask` is true, and how many each sequence has."""
    padded, mask = as_array(_FROM, "padded", padded), as_array(_FROM, "mask", mask)
    check_shape(_FROM, "padded", padded, "batch", "steps", *padded.shape[2:])
    check_shape(_FROM, "mask", mask, *padded.shape[:2])
    keeps = like(mask, padded)
    if dtype_name(mask) != "bool":
        # Of a mask that is added to scores, 0 marks the rows to keep.
        message = f"{_FROM}: mask must hold only 0 and 1. Pass booleans, true for the rows to keep."
        keeps = provided((keeps == 0) | (keeps == 1), keeps, ValueError, message) == 1
    check_room(padded.shape[2:], padded)
    return padded[keeps], keeps.sum(1)


def _unpad_in_graph(padded: Any, lengths: Any) -> tuple[Array, Array]:
    """For an export to ONNX. A length that does not fit makes the file fail."""
    torch, lengths = namespace(padded), like(lengths, padded)
    live = torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]
    faults = (live.sum(1) != lengths).sum()
    places = live.flatten().nonzero()[:, 0] + faults.clip(max=1) * NO_SUCH_ROW
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cpu()
    return padded.flatten(0, 1).index_select(0, places), offsets


@unless_exported(_unpad_in_graph)
def _unpad(padded: Any, lengths: Any) -> tuple[Array, Array]:
    lengths = to_host(lengths)
    if (bad := first_outside(lengths, 0, padded.shape[1] + 1)) is not None:
        raise ValueError(
            f"{_FROM}: sequence {bad} has length {lengths[bad]}, but padded has "
            f"{padded.shape[1]} steps. padded must be (batch, steps, ...)."
        )
    offsets = plans.from_lengths(lengths)
    check_room((int(offsets[-1]), *padded.shape[2:]), padded)
    return padded[plans.padded_positions(offsets)], offsets


def pad_in_graph(x: Any, pad_value: Any, length: int | None) -> Any:
    """`pad`, for an export to ONNX. A sequence longer than `length` makes the file fail."""
    values, torch = x.values, namespace(x.values)
    if length is None:
        length = as_size(torch.cat([x.lengths, x.offsets[:1]]).max())
    filler = _as_filler(pad_value, values)
    blank = values.new_zeros(1, *values.shape[1:]) + like(filler, values).to(values.dtype)
    steps, lengths = torch.arange(length, device="cpu"), x.lengths[:, None]
    rows = torch.where(steps < lengths, x.offsets[:-1, None] + steps, values.shape[0])
    rows = torch.where(lengths > length, NO_SUCH_ROW, rows)
    return torch.cat([values, blank])[like(rows, values)]


def pad(values: Array, shape: Shape, pad_value: Any, length: int | None) -> Any:
    lengths, longest = shape.lengths, shape.longest
    length = longest if length is None else as_int(_TO, "length", length, least=0)
    if length < longest:
        raise ValueError(
            f"{_TO}: length is {length}, but sequence {lengths.argmax()} has {longest} rows."
        )
    filler = _as_filler(pad_value, values)
    padded = full((len(lengths), length, *values.shape[1:]), 0, values)
    padded[...] = pad_value if isinstance(pad_value, int | float) else like(filler, padded)
    padded[like(shape.sequence_ids, padded), like(shape.positions, padded)] = values
    return padded


def _as_filler(pad_value: Any, values: Array) -> Any:
    filler = as_array(_TO, "pad_value", pad_value)
    row_shape, dtype = tuple(values.shape[1:]), dtype_name(values)
    sizes = zip(reversed(filler.shape), reversed(row_shape), strict=False)
    if filler.ndim > len(row_shape) or any(size not in (1, want) for size, want in sizes):
        raise ValueError(f"{_TO}: pad_value has shape {tuple(filler.shape)}; rows are {row_shape}.")
    if not dtype.startswith(("int", "uint", "bool")):
        return filler
    # Assignment would wrap -100 around to a valid token, or cut 0.5 down to 0.
    given = np.array(filler.tolist())
    with np.errstate(invalid="ignore"):
        if (given.astype(dtype) != given).any():
            raise ValueError(
                f"{_TO}: pad_value is {given}, which {dtype} cannot hold. "
                "Choose another, or convert the values first."
            )
    return filler
