"""Attention on a GPU: torch's variable-length kernel where it applies, else the portable form."""

import torch
from torch import Tensor

from nopad.ops.attention.checks import check_lengths
from nopad.ops.attention.definitions import ATTENTION
from nopad.tensors.arrays import like
from nopad.tensors.checks import as_floats, on_one_device
from nopad.tensors.ragged import Ragged, shape_of
from nopad.torch_bridge import portable
from nopad.torch_bridge.forms import uncompiled

_OP = "attention"


@uncompiled
def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    bias: Tensor | None,
    seed: Tensor | None,
    before: int,
    after: int,
    chunk: int,
    align: str | None,
    scale: float,
    dropout: float,
) -> Tensor:
    shape, k_shape, v_shape = (shape_of(_OP, "offsets", x) for x in (q, k, v))
    queries, keys, values = on_one_device(_OP, q=q.values, k=k.values, v=v.values).values()
    # With other lengths, that kernel would line up the ends of the sequences, not their starts.
    if (
        dropout
        or chunk
        or bias is not None
        or not _has_kernel(queries, keys, values)
        or not shape.has_offsets(k_shape.offsets)
    ):
        floats, shapes = (
            as_floats(_OP, q=queries, k=keys, v=values, bias=bias),
            (shape, k_shape, v_shape),
        )
        return portable.run(
            ATTENTION, (*floats, *shapes, seed, before, after, chunk, align, scale, dropout)
        )[0]
    from torch.nn.attention.varlen import varlen_attn

    check_lengths(shape, k_shape, v_shape, align)
    if (group := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    offsets, longest = like(shape.offsets.astype("int32"), queries), shape.longest
    left, right = (side if side < longest else -1 for side in (before, after))
    rows = (x.contiguous() for x in (queries, keys, values))
    sizes = offsets, offsets, longest, longest
    return varlen_attn(*rows, *sizes, scale=scale, window_size=(left, right))  # type: ignore


def _has_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        q.dtype == k.dtype == v.dtype
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape[2] == v.shape[2]
        and q.shape[2] in range(8, 129, 8)
        and 0 < q.numel() < 2**31
        and _has_flash_attention(q)
    )


def _has_flash_attention(x: Tensor) -> bool:
    return (
        x.is_cuda
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )
