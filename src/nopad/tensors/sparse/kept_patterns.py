"""The patterns of sparse tensors on a device, fetched and checked once.

No version counter sees every edit of a pattern, so each use compares it with a copy, on the device.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nopad.tensors.sparse.csr import Csr, checked_csr
from nopad.torch_bridge.transfers import current_stream

_MOST_KEPT = 16


class _Kept(NamedTuple):
    owner: weakref.ref[Any]  # the storage of the caller's indices
    stream: Any  # streams share no memory: see `gpu.launch.kept_on`
    host: Csr  # without values
    indptr: Tensor  # int64 copies that nothing else can edit
    indices: Tensor


_kept: list[_Kept] = []


def checked_once(op: str, name: str, csr: Any) -> Csr:
    """`checked_csr`, for a matrix whose three parts are on a device."""
    storage, stream = csr.indices.untyped_storage(), current_stream(csr.indices.device)
    _kept[:] = [kept for kept in _kept[-_MOST_KEPT:] if kept.owner() is not None]
    for kept in reversed(tuple(_kept)):
        if kept.owner() is storage and kept.stream == stream and _holds(kept, csr):
            return kept.host._replace(values=csr.values)
    with torch.inference_mode(False):
        indptr, indices = (part.to(torch.int64, copy=True) for part in csr[:2])
    host = checked_csr(op, name, csr)
    _kept.append(_Kept(weakref.ref(storage), stream, host._replace(values=None), indptr, indices))
    return host


def on_device(indptr: Tensor, indices: Tensor, shape: Any, device: Any) -> tuple[Tensor, ...]:
    """The device's copy of a host pattern that `checked_once` gave, or () for any other.

    `shape` is the number of lines, and the length of one.
    """
    places = [(part.data_ptr(), part.shape, part.itemsize) for part in (indptr, indices)]
    for kept in tuple(_kept):
        if (
            [(part.ctypes.data, part.shape, part.itemsize) for part in kept.host[:2]] == places
            and (kept.host.T if kept.host.by_column else kept.host).shape == shape
            and (kept.indices.device, kept.stream) == (device, current_stream(device))
        ):
            return kept.indptr, kept.indices
    return ()


def _holds(kept: _Kept, csr: Any) -> bool:
    shapes = [part.shape for part in (csr.indptr, csr.indices, csr.values)]
    return (
        (csr.shape, csr.by_column) == (kept.host.shape, kept.host.by_column)
        and shapes == [kept.indptr.shape, kept.indices.shape, kept.indices.shape]
        and bool((kept.indptr == csr.indptr).all() & (kept.indices == csr.indices).all())
    )
