import numpy as np
import pytest
import torch

from nopad.cpu.runtime import memory


def test_a_block_is_reused_only_after_its_last_view_is_gone():
    first = memory.empty((1000, 777), np.float32)
    address, view = first.ctypes.data, torch.from_numpy(first[5:].T)
    assert address % 64 == 0
    del first
    second = memory.empty((1000, 777), np.float32)
    assert second.ctypes.data != address
    del view
    assert memory.empty((999, 777), np.float32).ctypes.data == address


def test_idle_blocks_are_bounded():
    arrays = [memory.empty(size, np.uint8) for size in [200_000] * 50 + [100_000_000] * 4]
    arrays.clear()
    assert len(memory._kept) <= 32
    assert sum(len(block) for block, _ in memory._kept.values()) <= 256 << 20


def test_what_cannot_fit_is_refused_at_once():
    with pytest.raises(MemoryError, match="smaller batches"):
        memory.empty((1 << 40, 1 << 40), np.float32)
