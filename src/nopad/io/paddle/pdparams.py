"""The pickles of `paddle.save`, flattened to arrays by name."""

import logging
import math
from typing import Any

import numpy as np

from nopad.io.loaded import Loaded
from nopad.io.paddle.unpickle import PickledArray, unpickle
from nopad.io.source import Source, add_once, byte_size
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

MAGICS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

_NAME_MAP = "StructuredToParameterName@@"  # Paddle's internal name of each parameter
_SLICE_MAP = "UnpackBigParamInfor@@"  # under protocols 2 and 3, Paddle cuts up arrays above 1 GiB
_LONGEST_NAME = 1024  # which also bounds the depth of nesting
_MOST_REPEATS = 2**14  # of entries in shared containers, which could multiply without end

logger = logging.getLogger("nopad")


def read(source: Source, file_name: str) -> dict[str, Loaded]:
    """Name each array by its path through the containers, with dots between the steps."""
    root = unpickle(source)
    if isinstance(root, dict) and _is_name_map(root.get(_NAME_MAP)):
        del root[_NAME_MAP]
    if isinstance(root, dict) and _SLICE_MAP in root:
        _join_slices(root, room=2 * source.position)  # bfloat16 has doubled
    arrays: dict[str, Loaded] = {}
    skipped: list[str] = []
    visited: set[int] = set()
    repeats = 0
    pending: list[tuple[str | None, Any]] = [(None, root)]
    while pending:
        path, value = pending.pop()
        name = file_name if path is None else path
        if len(name) > _LONGEST_NAME:
            raise FormatError(f"the name {name[:40]!r}... has over {_LONGEST_NAME} characters.")
        match value:
            # Outside a state dict, Paddle saves a tensor as (internal name, array).
            case PickledArray(array) | (str(), PickledArray(array)):
                if array is None:
                    raise FormatError(f"the array {name!r} is never given its contents.")
                add_once(arrays, name, array)
            case int() | float():
                add_once(arrays, name, _scalar(name, value))
            case str() | bytearray() | None:
                skipped.append(name)
            case dict() | list() | tuple():
                repeats += len(value) * (id(value) in visited)
                if repeats > _MOST_REPEATS:
                    raise FormatError(f"its containers repeat over {_MOST_REPEATS} entries.")
                visited.add(id(value))
                items = value.items() if isinstance(value, dict) else enumerate(value)
                lead = "" if path is None else f"{path}."
                pending += [(_joined(lead, key), item) for key, item in items][::-1]
            case _:
                raise FormatError(f"{name!r} is neither an array nor a plain container.")
    if skipped:
        logger.warning("%s: left out %s, which hold no numbers", file_name, skipped)
    return arrays


def _join_slices(root: dict[str, Any], room: int) -> None:
    """Put cut-up arrays together again. All of them fit in `room` bytes."""
    plans = root.pop(_SLICE_MAP)
    if not isinstance(plans, dict):
        raise FormatError(f"its entry {_SLICE_MAP!r} is not a dict.")
    for name, plan in plans.items():
        what = f"the sliced array {name!r}"
        match plan:
            case {"OriginShape": [*shape], "slices": [_, *_] as names} if all(
                type(size) is int for size in shape
            ):
                parts = [_pop_slice(root, part, what) for part in names]
            case _:
                raise FormatError(f"{what} lacks its shape or its list of slices.")
        room -= byte_size(parts[0].dtype, shape, what)
        mixed = any(part.dtype != parts[0].dtype for part in parts)
        if room < 0 or mixed or sum(map(len, parts)) != math.prod(shape):
            raise FormatError(f"the slices of {what} do not make up its shape {tuple(shape)}.")
        add_once(root, name, PickledArray(np.concatenate(parts).reshape(shape)))


def _pop_slice(root: dict[str, Any], name: object, what: str) -> HostArray:
    match root.pop(name, None) if isinstance(name, str) else None:
        case PickledArray(np.ndarray(ndim=1) as array):
            return array
    raise FormatError(f"a slice of {what} is missing, or is not a vector.")


def _joined(lead: str, key: str | int) -> str:
    return lead + str(key)[: _LONGEST_NAME + 1]  # enough to be refused, and no more


def _is_name_map(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(name, str) for name in value.values())


def _scalar(name: str, value: float) -> HostArray:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise FormatError(f"{name!r} is an integer that does not fit in 64 bits.")
    return np.array(value)
