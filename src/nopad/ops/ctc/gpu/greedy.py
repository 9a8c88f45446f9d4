"""Best-path decoding, on torch's own operators."""

import torch
from torch import Tensor

from nopad.gpu.launch import device_copy
from nopad.tensors.arrays import HostArray, to_host
from nopad.tensors.offsets import check_offsets


def decode(logits: Tensor, offsets: HostArray, blank: int) -> tuple[Tensor, HostArray]:
    """Return the labels, on the device, and their offsets, on the host."""
    check_offsets("ctc_greedy_decode", "logits.offsets", offsets, len(logits))
    bounds = device_copy(offsets, logits.device)
    path = logits.argmax(1)
    zero = path.new_zeros(1)
    previous = torch.cat([zero, path]).index_fill_(0, bounds, blank)[:-1]
    spells = (path != blank) & (path != previous)
    return path[spells], to_host(torch.cat([zero, spells.cumsum(0)])[bounds])
