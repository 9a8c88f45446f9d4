"""The CRF operators on tensors. The arguments and the formulas are those of the CPU back end."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nopad.gpu import wide
from nopad.gpu.checks import refuse_finite_masks
from nopad.gpu.launch import device_offsets, launch
from nopad.ops.crf.checks import check_paths_exist, check_same_lengths, check_tags
from nopad.ops.crf.cpu.chain import padded_width
from nopad.ops.crf.gpu.flow import count_moves, flow_back, sum_parameters
from nopad.ops.crf.gpu.forward import expect_earlier, fill_lattices
from nopad.ops.crf.gpu.viterbi import best_paths
from nopad.tensors.arrays import like, to_host
from nopad.tensors.shape import Shape

_SMALL_TILE, _LARGE_TILE = 32, 64  # tags along each side
# Sequences are dealt into groups that count their moves apart, until there are this many counts.
_MOST_COUNTS = 1 << 21


class _Chain(NamedTuple):
    """What the kernels need beside the emissions, all on the device."""

    transitions: Tensor
    start: Tensor
    end: Tensor
    offsets: Tensor

    @property
    def size(self) -> int:
        return self.start.shape[0]

    @property
    def sequences(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def tile(self) -> dict[str, int]:
        """The options of a kernel that takes a sequence row by row."""
        tags = _SMALL_TILE if self.size <= _SMALL_TILE else _LARGE_TILE
        return {"TAGS": tags, "num_warps": 8}


def loss(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    shape: Shape,
    tags: Tensor,
    tag_shape: Shape,
    unknown_tag: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, and the lattices: of all paths, and of those that fit partial tags."""
    check_same_lengths(shape, tag_shape)
    check_tags(to_host(tags), shape.offsets, len(start), unknown_tag)
    chain, tags = _chain(transitions, start, end, shape), like(tags, start)
    losses = emissions.new_empty(chain.sequences)
    tables, totals = _fill_lattices(
        chain, emissions, wide.kind_for(start), losses, tags, unknown_tag
    )
    refuse_finite_masks("crf_loss", -totals)
    in_logs = losses.new_ones((len(tables), chain.sequences), dtype=torch.bool)
    return losses, tables.view(torch.float64), in_logs


def loss_backward(
    d_losses: Tensor,
    losses: Tensor,
    tables: Tensor,
    in_logs: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    shape: Shape,
    tags: Tensor,
    needs_transitions: bool,
) -> tuple[Tensor, ...]:
    """Each gradient is an expected count under the model, less the count under the gold tags."""
    # The caller's tags may have changed since. They are only compared, and never index anything.
    chain, tags = _chain(transitions, start, end, shape), like(tags, start)
    amounts = d_losses.masked_fill(losses == math.inf, 0)
    tables = tables.view(wide.kind_for(start))
    lattice = tables[0].unbind()
    if len(tables) == 1:
        d_emissions = start.new_empty((len(tags), chain.size))
        flow = _flow_back(chain, lattice, amounts, gold=tags, excess=d_emissions)
        counts = _count_moves(chain, lattice, flow, needs_transitions, gold=tags, amounts=amounts)
        return _gradients(chain, d_emissions, counts)
    fitting = tables[1].unbind()
    flow, gold_flow = _flow_back(chain, lattice, amounts), _flow_back(chain, fitting, amounts)
    counts = _count_moves(chain, lattice, flow, needs_transitions)
    counts -= _count_moves(chain, fitting, gold_flow, needs_transitions)
    return _gradients(chain, wide.as_float64(flow) - wide.as_float64(gold_flow), counts)


def marginals(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, shape: Shape
) -> Tensor:
    chain = _chain(transitions, start, end, shape)
    _, flow, log_z = _posterior(chain, emissions, wide.kind_for(start))
    result = wide.as_float64(flow).to(emissions.dtype)
    check_paths_exist("crf_marginals", to_host(log_z), emissions, shape.offsets, *chain[:3])
    return result


def marginals_backward(
    d_marginals: Tensor,
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    shape: Shape,
    needs_transitions: bool,
) -> tuple[Tensor, ...]:
    """Each gradient is the covariance of a count with a path's total of `d_marginals`."""
    chain = _chain(transitions, start, end, shape)
    lattice, flow, log_z = _posterior(chain, emissions, torch.float64)
    rewards = d_marginals - (flow * d_marginals).sum(1, keepdim=True)
    earlier = torch.zeros_like(flow)
    args = earlier, rewards, *lattice, transitions, chain.offsets, chain.size, lattice[0].shape[1]
    launch(expect_earlier, (chain.sequences,), *args, **chain.tile)
    later = _flow_back(chain, lattice, torch.zeros_like(log_z), seeds=flow * rewards)
    counts = _count_moves(chain, lattice, flow, needs_transitions, factors=earlier + rewards)
    counts += _count_moves(chain, lattice, later, needs_transitions)
    return _gradients(chain, flow * earlier + later, counts)


def decode(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, shape: Shape
) -> Tensor:
    chain = _chain(transitions, start, end, shape)
    path = chain.offsets.new_empty(len(emissions))
    scores = emissions.new_empty(chain.sequences, dtype=torch.float64)
    recent = scores.new_empty((chain.sequences, 2, chain.size))
    origins = torch.empty_like(emissions, dtype=torch.int32)
    args = emissions, *chain, recent, origins, path, scores, chain.size
    launch(best_paths, (chain.sequences,), *args, **chain.tile)
    check_paths_exist("crf_decode", to_host(scores), emissions, shape.offsets, *chain[:3])
    return path


def _chain(transitions: Tensor, start: Tensor, end: Tensor, shape: Shape) -> _Chain:
    return _Chain(transitions, start, end, device_offsets(shape, start.device))


def _fill_lattices(
    chain: _Chain,
    emissions: Tensor,
    kind: torch.dtype,
    losses: Tensor | None = None,
    gold: Tensor | None = None,
    unknown_tag: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The lattices, and the log Z of the last."""
    rows, width, partial = len(emissions), padded_width(chain.size), unknown_tag is not None
    tables = emissions.new_empty((1 + partial, 2, rows, width), dtype=kind)
    totals = emissions.new_empty(chain.sequences, dtype=torch.float64)
    args = tables, totals, losses, gold, rows, chain.size, width, unknown_tag or 0
    launch(
        fill_lattices, (chain.sequences,), emissions, *chain, *args, PARTIAL=partial, **chain.tile
    )
    return tables, totals


def _posterior(
    chain: _Chain, emissions: Tensor, kind: torch.dtype
) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """The lattice, the marginals and log Z."""
    tables, log_z = _fill_lattices(chain, emissions, kind)
    lattice = tables[0].unbind()
    return lattice, _flow_back(chain, lattice, torch.ones_like(log_z)), log_z


def _flow_back(
    chain: _Chain,
    lattice: tuple[Tensor, ...],
    amounts: Tensor,
    *,
    seeds: Tensor | None = None,
    gold: Tensor | None = None,
    excess: Tensor | None = None,
) -> Tensor:
    rows, width = lattice[0].shape
    flow = lattice[0].new_empty((rows, chain.size))
    # A sum down a tile's columns stays within threads, unlike one along its rows.
    moves_into = chain.transitions.T.contiguous()
    args = flow, *lattice, moves_into, chain.end, chain.offsets, amounts, seeds, gold, excess
    launch(flow_back, (chain.sequences,), *args, chain.size, width, **chain.tile)
    return flow


def _count_moves(
    chain: _Chain,
    lattice: tuple[Tensor, ...],
    flow: Tensor,
    needed: bool,
    *,
    factors: Tensor | None = None,
    gold: Tensor | None = None,
    amounts: Tensor | None = None,
) -> Tensor:
    """`(groups, size, size)` counts, with no groups unless they are needed."""
    size, tiles = chain.size, -(-chain.size // _SMALL_TILE)
    groups = min(chain.sequences, max(1, _MOST_COUNTS // size**2)) if needed else 0
    counts = flow.new_empty((groups, size, size), dtype=torch.float64)
    args = counts, flow, *lattice, chain.transitions, chain.offsets, factors, gold, amounts
    sizes = chain.sequences, size, lattice[0].shape[1]
    launch(count_moves, (groups, tiles, tiles), *args, *sizes, TAGS=_SMALL_TILE, num_warps=8)
    return counts


def _gradients(chain: _Chain, d_emissions: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    """The gradients of emissions, transitions, start and end."""
    gradients = [torch.empty_like(scores) for scores in chain[:3]]
    args = *gradients, counts, d_emissions, chain.offsets, len(counts), chain.sequences, chain.size
    grid = chain.size + 2, -(-chain.size // _SMALL_TILE)
    launch(sum_parameters, grid, *args, TAGS=_SMALL_TILE)
    return d_emissions.to(chain.start.dtype), *gradients
