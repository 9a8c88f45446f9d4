"""Attention in Triton. The arguments are the CPU back end's, but may be in half precision."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nopad.gpu.launch import launch
from nopad.ops.attention.checks import check_lengths
from nopad.ops.attention.dropout import threshold_and_gain
from nopad.ops.attention.gpu.backward import (
    Upstream,
    differentiate_distances,
    differentiate_keys,
    differentiate_queries,
)
from nopad.ops.attention.gpu.forward import attend
from nopad.ops.attention.gpu.plan import TILE, Plan, plan_for
from nopad.ops.attention.gpu.tiles import Call
from nopad.ops.attention.sight import Options
from nopad.tensors.shape import Shape

_SLAB_BYTES = 256  # of a row, so that the slabs of a program fit any card's shared memory
_PROGRAMS_PER_HEAD = 256  # that add up the gradient of a bias


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    q_shape: Shape,
    k_shape: Shape,
    v_shape: Shape,
    seed: Tensor | None,
    options: Options,
) -> tuple[Call, Plan, dict[str, int]]:
    before, after, chunk, align, scale, dropout = options
    check_lengths(q_shape, k_shape, v_shape, align)
    plan = plan_for(q_shape, k_shape, q.device, before, after, chunk, align)
    threshold, gain = threshold_and_gain(dropout)
    factors = q.new_full((2,), scale, dtype=torch.promote_types(q.dtype, torch.float32))
    factors[1:].fill_(gain)
    # An absent tensor has a stand-in that is never read, so one compilation serves all options.
    biases = (factors, -1) if bias is None else (bias, bias.shape[1] // 2)
    drops = (plan.sight, -1) if seed is None else (seed, threshold)
    call = Call(_heads(q), _heads(k), _heads(v), plan.sight, factors, *biases, *drops)
    widest = 1 << (max(q.shape[2], v.shape[2], 32) - 1).bit_length()
    return call, plan, {"TILE": TILE, "SLAB": min(widest, _SLAB_BYTES // q.itemsize)}


def _heads(x: Tensor) -> tuple[Tensor, int, int]:
    return x, x.shape[1], x.shape[2]


def _grid(tiles: Tensor, x: Tensor, width: int, sizes: dict[str, int]) -> tuple[int, int, int]:
    return len(tiles), x.shape[1], max(-(-width // sizes["SLAB"]), 1)


def forward(*args: Any) -> tuple[Tensor, Tensor]:
    (q, _, v), (call, plan, sizes) = args[:3], _prepare(*args)
    rows, heads, _ = q.shape
    out, norms = q.new_empty((rows, heads, v.shape[2])), call.factors.new_empty((heads, 2, rows))
    grid = _grid(plan.query_tiles, q, v.shape[2], sizes)
    launch(attend, grid, out, norms, plan.query_tiles, call, rows, **sizes)
    return out, norms


def backward(
    d_out: Tensor, out: Tensor, norms: Tensor, needs_bias: bool, *args: Any
) -> tuple[Tensor, ...]:
    (q, k, v), (call, plan, sizes) = args[:3], _prepare(*args)
    means = (out.to(norms.dtype) * d_out).sum(2)
    shared = call, Upstream(_heads(d_out), norms, means, d_out.any(2).to(torch.int32)), len(q)
    d_q, d_k, d_v = (torch.empty_like(x) for x in (q, k, v))
    grid = _grid(plan.query_tiles, q, q.shape[2], sizes)
    launch(differentiate_queries, grid, d_q, plan.query_tiles, *shared, **sizes)
    grid = _grid(plan.key_tiles, k, max(k.shape[2], v.shape[2]), sizes)
    launch(differentiate_keys, grid, d_k, d_v, plan.key_tiles, *shared, **sizes)
    if not needs_bias:
        return d_q, d_k, d_v, norms.new_empty((0, 0))
    heads, tiles, bands = q.shape[1], len(plan.query_tiles), len(plan.ahead) // TILE + 1
    groups = min(tiles, -(-_PROGRAMS_PER_HEAD // bands))
    sums = norms.new_zeros((groups, heads, TILE, (bands + 1) * TILE))
    arguments = sums, plan.query_tiles, *shared, tiles, plan.ahead.start
    launch(differentiate_distances, (bands, heads, groups), *arguments, **sizes)
    return d_q, d_k, d_v, _by_column(sums.sum((0, 2)), plan.ahead.start - TILE + 1, call.reach)


def _by_column(by_distance: Tensor, first: int, reach: int) -> Tensor:
    """The distances run from `first` on. Those past `reach` go to the outermost columns."""
    missing, columns = max(first + reach, 0), 2 * reach + 1
    padded, at = pad(by_distance, (missing, columns)), missing - first - reach
    d_bias = padded[:, at : at + columns].clone(memory_format=torch.contiguous_format)
    d_bias[:, 0] += padded[:, :at].sum(1)
    d_bias[:, -1] += padded[:, at + columns :].sum(1)
    return d_bias
