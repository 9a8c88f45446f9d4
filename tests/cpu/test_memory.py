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


def test_a_process_that_ran_kernels_reads_no_freed_memory_as_it_ends(run_python):
    code = """if True:
        import numpy as np, nopad
        x = nopad.Ragged.from_lengths(-np.ones((3, 2), np.float32), [3])
        nopad.take(x.values, np.array([1])), nopad.ctc_beam_search(x)
        print(nopad.sequence_pool(x, "sum").sum())
    """
    # Glibc then overwrites each block that is freed, with bytes that make such a read crash.
    variables = {"MALLOC_PERTURB_": 2, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert run_python("-c", code, PYTHONMALLOC="malloc", **variables).strip() == "-6.0"
