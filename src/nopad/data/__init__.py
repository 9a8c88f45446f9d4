"""Batches for torch's `DataLoader`: filled to a budget of tokens, and joined with no padding."""

from nopad.data.collation import collate
from nopad.data.sampler import TokenBudgetSampler

__all__ = ["TokenBudgetSampler", "collate"]
