"""The CRF's loss and marginals in plain torch operations, in log space."""

import torch
from torch import Tensor

from nopad.ops.crf.checks import check_paths_exist, check_same_lengths, check_tags
from nopad.ops.rows.scan import log_sum, scan, widened
from nopad.tensors.arrays import like
from nopad.tensors.checks import refuse_finite_masks
from nopad.tensors.shape import Shape
from nopad.torch_bridge.transfers import each_sample


def loss(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    shape: Shape,
    tags: Tensor,
    tag_shape: Shape,
    unknown_tag: int | None,
) -> Tensor:
    check_same_lengths(shape, tag_shape)
    for sample in each_sample(tags):
        check_tags(sample, shape.offsets, len(start), unknown_tag)
    fits = tags[:, None] == torch.arange(len(start), device=tags.device)
    if unknown_tag is not None:
        fits = fits | (tags[:, None] == unknown_tag)
    rows, *chain = map(widened, (emissions, transitions, start, end))
    _, total = _sum_paths(rows, *chain, shape=shape)
    _, gold = _sum_paths(torch.where(fits, rows, -torch.inf), *chain, shape=shape)
    for sample in each_sample(total if unknown_tag is None else gold):
        refuse_finite_masks("crf_loss", sample)
    is_forbidden = (gold == -torch.inf) & ~total.isnan()
    return torch.where(is_forbidden, torch.inf, total - gold).to(emissions.dtype)


def marginals(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, shape: Shape
) -> Tensor:
    rows, moves, first, last = map(widened, (emissions, transitions, start, end))
    before, total = _sum_paths(rows, moves, first, last, shape=shape)
    for sample in each_sample(total):
        check_paths_exist("crf_marginals", sample, sample[:0], shape.offsets)
    after, _ = _sum_paths(rows, moves.T, last, first, shape=shape, reverse=True)
    return (before + rows + after).softmax(1).to(emissions.dtype)


def _sum_paths(
    emissions: Tensor, *chain: Tensor, shape: Shape, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """The score of reaching each row and tag, without its emission; and each sequence's log Z."""
    transitions, start, end = chain

    def step(arriving: Tensor, _arrived: Tensor, _leaving: Tensor, row: Tensor) -> list[Tensor]:
        leaving = arriving + row
        return [log_sum(leaving[:, :, None] + transitions, 1), arriving, leaving]

    state = [start.expand(shape.sequences, len(start))] * 3
    (_, arrived, _), (_, _, leaving) = scan(step, state, [emissions], shape, reverse)
    return arrived, torch.where(like(shape.lengths > 0, end), log_sum(leaving + end, 1), 0)
