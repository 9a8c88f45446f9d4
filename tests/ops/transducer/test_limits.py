"""Ctrl-C and memory."""

import tracemalloc

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.cpu.runtime import memory
from nopad.tensors import limits
from tests.ops.transducer.entries import with_joiner
from tests.table import as_torch, assert_same_bits, gradients


def test_one_long_utterance_hears_ctrl_c_both_ways(loss, rng, polls, use_threads):
    use_threads(1)
    args = as_torch(loss.sample(rng, [400], [100]), "float32")
    losses = loss.call(*args)

    def backward():
        return torch.autograd.grad(losses.sum(), args[0].values, retain_graph=True)

    for step in (lambda: loss.call(*args), backward):
        polls.clear()
        expected = step()
        assert len(polls) >= 30
        polls[:] = [KeyboardInterrupt()]
        with pytest.raises(KeyboardInterrupt):
            step()
        assert_same_bits(step(), expected)


def test_what_cannot_fit_is_refused_before_any_work(polls, monkeypatch):
    rows = Ragged.from_list([np.zeros((100_000, 1), np.float32)])
    monkeypatch.setattr(limits, "_memory_limit", lambda: 20 << 20)
    with pytest.raises(MemoryError):
        nopad.transducer_loss(rows, rows, Ragged.from_list([[1] * 99_999]), np.ones((2, 1)))
    assert polls == []


def test_neither_logits_nor_hidden_rows_are_held(rng, monkeypatch, use_threads):
    use_threads(2)
    args = as_torch(with_joiner(rng, [3]), "float32")
    gradients(nopad.transducer_loss(*args), args)  # compiles, and imports
    args = as_torch(with_joiner(rng, [1000], [199], 64, 64), "float32")
    monkeypatch.setattr(memory, "_kept", {})
    tracemalloc.start()
    try:
        gradients(nopad.transducer_loss(*args), args)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 16 <= peak / 200_000 < 32  # bytes for each cell, whose logits alone have 256
