"""Half precision on a GPU: torch's flash kernel where it applies, and else our own."""

import math

import torch
from torch import Tensor

from nopad.ops.attention.checks import check_lengths
from nopad.ops.attention.definitions import ATTENTION
from nopad.ops.attention.gpu.plan import plan_for
from nopad.ops.attention.portable import sees_any
from nopad.ops.attention.sight import Options
from nopad.tensors.arrays import like
from nopad.tensors.checks import as_floats, on_one_device
from nopad.tensors.ragged import Ragged, shape_of
from nopad.tensors.shape import Shape
from nopad.torch_bridge.forms import may_train, uncompiled

_OP = "attention"
_MOST_SEQUENCES = 65_535  # of a flash call: they lie along the second axis of its grid
_SPARE_ROWS = 128  # of float32 for each sequence, however short, in that kernel's backward pass
_MOST_SPARE_BYTES = 256 << 20


def attention(
    q: Ragged, k: Ragged, v: Ragged, bias: Tensor | None, seed: Tensor | None, options: Options
) -> Tensor:
    *rows, bias = on_one_device(_OP, q=q.values, k=k.values, v=v.values, bias=bias).values()
    if rows[0].is_floating_point() and rows[0].dtype == rows[1].dtype == rows[2].dtype:
        bias = None if bias is None else as_floats(_OP, bias=bias)[0].float()
    else:
        *rows, bias = as_floats(_OP, q=rows[0], k=rows[1], v=rows[2], bias=bias)
    if bias is None and not (options.chunk or options.dropout) and _has_kernel(rows[0], rows[2]):
        out = _flash_if_paired(rows, (q, k, v), options)
        if out is not None:
            return out
    return ATTENTION(*rows, bias, q, k, v, seed, options)[0]


@uncompiled
def _flash_if_paired(
    rows: list[Tensor], batches: tuple[Ragged, ...], options: Options
) -> Tensor | None:
    """None unless each sequence has as many keys as queries."""
    before, after, _, align, scale, _ = options
    (q, k, v), (shape, k_shape, v_shape) = rows, (shape_of(_OP, "offsets", x) for x in batches)
    check_lengths(shape, k_shape, v_shape, align)
    if not shape.has_offsets(k_shape.offsets):
        return None
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    left, right = (side if side < shape.longest else -1 for side in (before, after))
    if left == right == -1:
        return _flash([q, k, v], shape, (left, right), scale)
    # That kernel would let a hidden NaN through. To look for one first would make the host wait.
    sight = plan_for(shape, shape, q.device, before, after, 0, align).sight
    is_wild = ~(k.isfinite() & v.isfinite()).all(2, keepdim=True)
    out = _flash([q, k.nan_to_num(0, 0, 0), v.nan_to_num(0, 0, 0)], shape, (left, right), scale)
    return out + torch.where(sees_any(is_wild, sight[:, 1], sight[:, 2]), math.nan, 0).to(out.dtype)


def _flash(rows: list[Tensor], shape: Shape, window: tuple[int, int], scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    count = _sequences_per_call(rows)
    runs = [shape.offsets[first : first + count + 1] for first in range(0, shape.sequences, count)]
    # Slices would each cost a whole array in the backward pass.
    lengths = [int(bounds[-1] - bounds[0]) for bounds in runs]
    pieces = (x.split(lengths) if len(runs) > 1 else (x,) for x in rows)
    parts: list[Tensor] = []
    for bounds, *piece in zip(runs, *pieces, strict=True):
        if bounds[0] < bounds[-1]:
            q, k, v = (x.contiguous() for x in piece)
            offsets = like((bounds - bounds[0]).astype("int32"), q)
            sizes = offsets, offsets, shape.longest, shape.longest
            parts.append(varlen_attn(q, k, v, *sizes, scale=scale, window_size=window))  # type: ignore
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _sequences_per_call(rows: list[Tensor]) -> int:
    if not any(may_train(x) for x in rows):
        return _MOST_SEQUENCES
    _, heads, width = rows[0].shape
    spare = _SPARE_ROWS * heads * -(-width // 32) * 32 * 4  # it rounds the width up
    return max(_MOST_SPARE_BYTES // spare, 1)


def _has_kernel(q: Tensor, v: Tensor) -> bool:
    return (
        q.dtype in (torch.float16, torch.bfloat16)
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
