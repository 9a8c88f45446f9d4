"""The pickles of `paddle.save`, flattened to arrays by name."""

import logging
from typing import Any

import numpy as np

from nopad.io.source import FormatError, Source, add_once
from nopad.io.unpickle import PickledArray, unpickle
from nopad.tensors.arrays import HostArray

MAGICS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

_NAME_MAP = "StructuredToParameterName@@"  # Paddle's internal name of each parameter
_LONGEST_NAME = 1024  # which also bounds the depth of nesting

logger = logging.getLogger("nopad")


def read(source: Source, file_name: str) -> dict[str, Any]:
    """Name each array by its path through the containers, with dots between the steps."""
    root = unpickle(source)
    if isinstance(root, dict) and _is_name_map(root.get(_NAME_MAP)):
        del root[_NAME_MAP]
    arrays: dict[str, Any] = {}
    skipped: list[str] = []
    visited: set[int] = set()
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
                if value and id(value) in visited:  # a cycle, or a way to multiply the entries
                    raise FormatError(f"{name!r} is a container that the file holds twice.")
                visited.add(id(value))
                items = value.items() if isinstance(value, dict) else enumerate(value)
                lead = "" if path is None else f"{path}."
                pending += [(_joined(lead, key), item) for key, item in items][::-1]
            case _:
                raise FormatError(f"{name!r} is neither an array nor a plain container.")
    if skipped:
        logger.warning("%s: left out %s, which hold no numbers", file_name, skipped)
    return arrays


def _joined(lead: str, key: str | int) -> str:
    return lead + str(key)[: _LONGEST_NAME + 1]  # enough to be refused, and no more


def _is_name_map(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(name, str) for name in value.values())


def _scalar(name: str, value: float) -> HostArray:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise FormatError(f"{name!r} is an integer that does not fit in 64 bits.")
    return np.array(value)
