import os

import numpy as np
import pytest
import torch

import nopad
from nopad.cpu import threads
from nopad.cpu.launch import kernel, sequence_span, span


@kernel
def _count(task, offsets, rows, sequences, workers):
    first, last = span(task, len(rows))
    for row in range(first, last):
        rows[row] += 1
    first, last = sequence_span(task, offsets)
    for sequence in range(first, last):
        sequences[sequence] += 1
    workers[task.number] = task.worker


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("nanoseconds", [1e6, 1e10])
def test_every_piece_of_work_is_done_once(count, nanoseconds, use_threads):
    use_threads(count)
    offsets = np.cumsum([0, 0, 500, 0, 1, 1, 498, 0, 0])
    team = threads.Team(nanoseconds)
    for tasks in (1, 3, team.task_count(1000)):
        rows, sequences, workers = (np.zeros(size, np.int64) for size in (1000, 8, tasks))
        team.run(_count, tasks, offsets, rows, sequences, workers)
        assert set(rows) == set(sequences) == {1}
        assert workers.max() < team.size == count


def test_small_jobs_run_inline():
    assert threads.Team(1000).size == 1


def test_the_count_follows_ours_then_torchs_and_never_changes_that(use_threads):
    theirs = torch.get_num_threads()
    assert nopad.get_num_threads() == theirs
    use_threads(theirs + 3)
    assert (nopad.get_num_threads(), torch.get_num_threads()) == (theirs + 3, theirs)
    with pytest.raises(ValueError, match="n must be at least 1, but is 0"):
        nopad.set_num_threads(0)
    with pytest.raises(TypeError, match="n must be an integer"):
        nopad.set_num_threads(2.0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize(("asked", "expected"), [("3", "3"), ("4,2", "4"), ("", "1"), ("x", "1")])
def test_without_torch_it_follows_omp_then_the_affinity(asked, expected, run_python):
    code = """if True:
        import os, nopad
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(nopad.get_num_threads())
    """
    assert run_python("-c", code, OMP_NUM_THREADS=asked).strip() == expected


def test_a_kernel_refuses_a_strided_array():
    arrays = [np.zeros(4, np.int64)[::2]] * 4
    with pytest.raises(TypeError, match="C-contiguous"):
        threads.Team(1).run(_count, 1, *arrays)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
@pytest.mark.parametrize(("options", "torch_count"), [([], "no torch"), (["--torch"], "3")])
def test_callers_workers_and_ctrl_c(options, torch_count, run_python):
    assert run_python("-m", "tests.cpu.scenarios", *options).strip() == torch_count
