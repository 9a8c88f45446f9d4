"""Threads, forks and Ctrl-C. `test_threads.py` runs this as a program, with and without torch."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nopad
from nopad import Ragged
from nopad.cpu.compiler.numba_internals import compiler_lock
from nopad.cpu.jit import inline, serial
from nopad.cpu.runtime import pool
from nopad.cpu.runtime.atomics import fetch_add, read
from nopad.cpu.runtime.call import entry
from nopad.cpu.runtime.scheduler import run, task_count, team_for

_METHODS = ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"]
_RNG = np.random.default_rng(0)
_WEIGHTS = {f"weight_{side}_l0": _RNG.normal(0, 0.1, (128, 32)) for side in ("ih", "hh")}
_LSTM = nopad.FrozenRNN("lstm", _WEIGHTS)


def work(seed):
    """A job large enough for several threads, on a network that all callers share."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 60, 24)
    y, _ = _LSTM(Ragged.from_lengths(rng.standard_normal((lengths.sum(), 32), "f4"), lengths))
    return nopad.sequence_pool(y, "sum").tobytes()


def work_in_parallel(seed):
    nopad.set_num_threads(2)
    return work(seed)


def _expected(count):
    nopad.set_num_threads(1)
    results = [work(seed) for seed in range(count)]
    assert work_in_parallel(0) == results[0]
    return results


def _map_in_workers(method, count):
    with multiprocessing.get_context(method).Pool(1) as workers:
        return workers.map_async(work_in_parallel, range(count)).get(timeout=300)


def eight_threads():
    expected = _expected(16)
    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(work, list(range(16)) * 10)) == expected * 10


def workers():
    expected = _expected(4)
    for method in _METHODS:
        assert _map_in_workers(method, 4) == expected
    assert work(0) == expected[0]


def data_loader():
    from torch.utils.data import DataLoader

    expected = _expected(4)
    for method in _METHODS:
        options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 300}
        assert list(DataLoader(range(4), None, collate_fn=work_in_parallel, **options)) == expected


def fork_while_running():
    expected, done = _expected(2), threading.Event()

    def keep_running():
        while not done.is_set():
            assert work(0) == expected[0]

    with ThreadPoolExecutor(1) as background:
        running = background.submit(keep_running)
        try:
            for _ in range(5):
                assert _map_in_workers("fork", 2) == expected
        finally:
            done.set()
        running.result()


@serial
def _double(x):
    return 2 * x


def _compile_and_double(x):
    return _double(x)


def fork_while_compiling():
    started, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)

    def compile_slowly():
        with compiler_lock:
            started.set()
            forking.wait()
            time.sleep(0.2)
            _double(1.0)

    threading.Thread(target=compile_slowly).start()
    started.wait()
    with multiprocessing.get_context("fork").Pool(1) as workers:
        assert workers.apply_async(_compile_and_double, [4]).get(timeout=300) == 8


@inline
def _count_when_released(task, counters):
    counters[2] = task.total
    fetch_add(counters, 0, 1)
    for _ in range(1_000_000):  # a task takes a while, so that the caller's thread gets to one
        while not read(counters, 1):
            pass


@entry
def _count_all(call, counters):
    team = team_for(call, 1000e9)
    run(team, _count_when_released, task_count(team, 10**6), counters)


def interrupt():
    """Ctrl-C comes while tasks are in compiled code, and the rest of the job never starts."""
    expected, counters = _expected(1), np.zeros(3, np.int64)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it

    def press_ctrl_c():
        while not counters[0]:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)
        counters[1] = 1

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    try:
        _count_all(counters)
    except KeyboardInterrupt:
        assert 0 < counters[0] < counters[2] / 100
    else:
        raise AssertionError("the job ran to its end")
    assert work(0) == expected[0]
    assert not pool.the_pool().mailbox[pool._IS_TAKEN]


if __name__ == "__main__":
    faulthandler.dump_traceback_later(600, exit=True)
    if "--torch" in sys.argv:
        import torch

        torch.set_num_threads(3)
        scenarios = [data_loader]
    else:
        scenarios = [workers, fork_while_compiling]
    for scenario in [*scenarios, eight_threads, fork_while_running, interrupt]:
        if "fork" in _METHODS or not scenario.__name__.startswith("fork"):
            scenario()
    print(sys.modules["torch"].get_num_threads() if "torch" in sys.modules else "no torch")
