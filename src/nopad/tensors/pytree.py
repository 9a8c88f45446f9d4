"""Registers `Ragged` with torch, as a pytree and as safe to load. Importing this does it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree

from nopad.tensors.ragged import Ragged


def _flatten(ragged: Ragged) -> tuple[list[Any], None]:
    return [ragged.values, ragged.lod], None


def _flatten_with_keys(ragged: Ragged) -> tuple[list[tuple[Any, Any]], None]:
    return [(_pytree.GetAttrKey(name), getattr(ragged, name)) for name in ("values", "lod")], None


def _unflatten(children: Iterable[Any], _context: None) -> Ragged:
    # Nothing is checked: torch puts placeholders of any type in the leaves.
    ragged = object.__new__(Ragged)
    values, lod = children
    ragged._values, ragged._lod = values, tuple([_on_host(level) for level in lod])
    return ragged


def _on_host(level: Any) -> Any:
    movable = isinstance(level, torch.Tensor) and not level.is_meta
    return level.cpu() if movable else level


_pytree.register_pytree_node(
    Ragged,
    _flatten,
    _unflatten,
    serialized_type_name="nopad.Ragged",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Ragged])
