"""A padded batch as one long sequence, and the attention that keeps its sequences apart."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from nopad.ops.attention.api import attention
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import uncompiled

IMPLEMENTATION = "nopad"


class Packing:
    """Where the rows of a padded batch go.

    Args:
        mask: `(batch, length)`, true at the tokens.
        kept: True at those, and at any padding whose rows are read. That attends, but is not seen.
    """

    @uncompiled
    def __init__(self, mask: Tensor, kept: Tensor) -> None:
        self.shape = mask.shape
        self.places = Ragged.from_lengths(kept.flatten().nonzero()[:, 0], kept.sum(1).cpu())
        self.seen: Ragged | None = None  # the rows that are tokens, unless all are
        if not torch.equal(mask, kept):
            self.seen = Ragged.from_lengths(mask[kept].nonzero()[:, 0], mask.sum(1).cpu())

    def pack(self, padded: Tensor) -> Tensor:
        """From `(batch, length, ...)`, or what broadcasts to it, to `(1, rows, ...)`."""
        rows = padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1)
        return rows.index_select(0, self.places.values.to(rows.device))[None]

    def pad(self, packed: Tensor) -> Tensor:
        rows = packed.squeeze(0)
        padded = rows.new_zeros(self.shape.numel(), rows.shape[1])
        padded.index_copy_(0, self.places.values.to(rows.device), rows)
        return padded.unflatten(0, self.shape)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """From three `(1, heads, rows, width)` to `(1, rows, heads, width)`."""
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        keys = self.places if self.seen is None else self.seen
        if self.seen is not None:
            k, v = (x.index_select(0, keys.values.to(x.device)) for x in (k, v))
        operands = self.places.with_values(q), keys.with_values(k), keys.with_values(v)
        return attention(*operands, align="end", **options).values[None]


def keeps_distances(mask: Tensor, kept: Tensor) -> bool:
    """Whether each sequence's kept rows are one run, of which its tokens are the end."""
    runs = kept[:, 0] + (kept[:, 1:] & ~kept[:, :-1]).sum(1)
    return bool((runs <= 1).all()) and not (kept[:, 1:] & ~mask[:, 1:] & mask[:, :-1]).any()


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    nopad_packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if nopad_packing is None:
        return _SDPA(module, query, key, value, attention_mask, **options)
    is_causal, span = options.get("is_causal"), options.get("sliding_window")
    return nopad_packing.attend(
        query,
        key,
        value,
        causal=bool(module.is_causal if is_causal is None else is_causal),
        window=None if span is None else span - 1,  # theirs counts the query itself
        scale=options.get("scaling"),
        dropout=options.get("dropout", 0.0),
    ), None


# A batch with no padding, or another model with the same `config`, runs as it did.
_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
