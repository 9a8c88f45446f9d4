import os
import sys

import numpy as np
import pytest
import torch

import nopad
from nopad.cpu.jit import inline
from nopad.cpu.runtime import call
from nopad.cpu.runtime.call import allocate, entry
from nopad.cpu.runtime.scheduler import poll, run, sequence_span, span, task_count, team_for


@inline
def _count_some(task, offsets, rows, sequences, workers):
    first, last = span(task, len(rows))
    for row in range(first, last):
        rows[row] += 1
    first, last = sequence_span(task, offsets)
    for sequence in range(first, last):
        sequences[sequence] += 1
    workers[task.number] = task.worker


@entry
def _count(call, nanoseconds, tasks, offsets, rows, sequences, workers):
    team = team_for(call, nanoseconds)
    run(team, _count_some, tasks or task_count(team, len(rows)), offsets, rows, sequences, workers)
    return team.size


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("nanoseconds", [1e6, 1e10])
def test_every_piece_of_work_is_done_once(count, nanoseconds, use_threads):
    use_threads(count)
    offsets = np.cumsum([0, 0, 500, 0, 1, 1, 498, 0, 0])
    for tasks in (1, 3, 0):
        rows, sequences, workers = (np.zeros(size, np.int64) for size in (1000, 8, 1000))
        size = _count(nanoseconds, tasks, offsets, rows, sequences, workers)
        assert set(rows) == set(sequences) == {1}
        assert workers.max() < size == count


def test_small_jobs_run_inline():
    assert _count(1000.0, 0, *np.zeros((4, 1), np.int64)) == 1


@inline
def _until_stopped(task):
    while task.number == task.total - 1:
        poll(task, 1000)


@entry
def _endless(call, tasks):
    run(team_for(call, 1e6), _until_stopped, tasks)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_ctrl_c_stops_a_long_task_on_any_thread(count, use_threads, polls, monkeypatch):
    def attend(_host, _):
        polls.append(None)
        if len(polls) == 20:
            raise KeyboardInterrupt
        return 0

    use_threads(count)
    monkeypatch.setattr(call._Host, "_attend", attend)
    with pytest.raises(KeyboardInterrupt):
        _endless(count)
    assert len(polls) == 20


@entry
def _take_two(call, rows, columns):
    first, second = allocate(call, (rows, columns), np.float32), allocate(call, 3, np.bool_)
    first[rows - 1, columns - 1], second[0] = 7, True
    apart = second.address >= first.address + 4 * first.size or second.address < first.address
    return first.address % 64, second.address % 64, apart, first[rows - 1, columns - 1]


def test_scratch_memory_is_aligned_and_what_cannot_fit_is_refused():
    for rows in (1, 1000, 100_000):
        assert _take_two(rows, 77) == (0, 0, True, 7)
    with pytest.raises(MemoryError, match="smaller batches"):
        _take_two(1 << 32, 1 << 32)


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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has another OpenMP")
def test_torchs_threads_are_borrowed(run_python):
    code = "import torch; from nopad.cpu.runtime.threads import *; print(bool(openmp()))"
    assert run_python("-c", code) == "True\n"


def test_a_kernel_refuses_a_strided_array():
    arrays = [np.zeros(4, np.int64)[::2]] * 4
    with pytest.raises(TypeError, match="C-contiguous"):
        _count(1.0, 1, *arrays)


@pytest.mark.parametrize(("options", "torch_count"), [([], "no torch"), (["--torch"], "3")])
def test_callers_workers_and_ctrl_c(options, torch_count, run_python):
    assert run_python("-m", "tests.cpu.scenarios", *options).strip() == torch_count


@pytest.mark.parametrize(
    "case",
    [
        "a_fork_may_come_while_another_thread_sorts_a_batch",
        "a_forked_worker_may_be_the_first_to_import_nopad",
        "ctrl_c_always_reaches_the_caller",
        "threads_still_start_after_ctrl_c",
        "the_callers_float_mode_changes_no_bit",
        "torchs_threads_keep_their_float_mode_if_we_start_them",
        "two_threads_may_be_the_first_to_use_two_families",
    ],
)
def test_disturbances(case, run_python):
    if "fork" in case and not hasattr(os, "fork"):
        pytest.skip("needs fork")
    assert run_python("-m", "tests.cpu.disturbances", case, OPENBLAS_NUM_THREADS=1) == "fine\n"
