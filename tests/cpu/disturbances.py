"""Forks, Ctrl-C at every moment, and a caller's floating-point mode.

Each needs a process of its own, and some depend on which library is loaded when.
"""

import faulthandler
import inspect
import itertools
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def _batch(scale=1.0):
    from nopad import Ragged

    values = np.random.default_rng(0).standard_normal((64_000, 64), np.float32)
    return Ragged.from_lengths(values * np.float32(scale), [1000] * 64)


def _start_torchs_threads():
    import torch

    torch.set_num_threads(2)
    torch.ones(1 << 22).exp().sum()
    return torch


def _results_by_thread_count(work):
    import nopad

    results = set()
    for count in [1] + [2] * 20:
        nopad.set_num_threads(count)
        results.add(work().tobytes())
    return results


def _pool_in_a_worker():
    import nopad

    x = _batch()
    assert len(_results_by_thread_count(lambda: nopad.sequence_pool(x, "sum"))) == 1


def a_forked_worker_may_be_the_first_to_import_nopad():
    _start_torchs_threads()
    worker = multiprocessing.get_context("fork").Process(target=_pool_in_a_worker, daemon=True)
    worker.start()
    worker.join(120)
    assert worker.exitcode == 0


def a_fork_may_come_while_another_thread_sorts_a_batch():
    from nopad.tensors import shape

    def order():
        return shape.Shape("test", "offsets", np.array([0, 1, 3]), 3).order

    def held_up(array):
        if array.tolist() == [1, 0] and not inside.is_set():
            inside.set()
            forked.wait()
        return array

    inside, forked, shape.read_only = threading.Event(), threading.Event(), held_up
    threading.Thread(target=order, daemon=True).start()
    inside.wait()
    worker = multiprocessing.get_context("fork").Process(target=order, daemon=True)
    worker.start()
    forked.set()
    worker.join(30)
    assert worker.exitcode == 0


def _places_that_swallow_ctrl_c(work):
    """Run `work` many times, with a Ctrl-C at each call in turn."""

    def press(frame, event, _):
        nonlocal countdown, place
        enters = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if enters or event == "c_return":  # Python handles signals at both
            countdown -= 1
            if countdown == 0:
                place = frame.f_code.co_qualname
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    work()
    lost = set()
    for moment in itertools.count(1):
        countdown, place = moment, None
        try:
            sys.setprofile(press)
            work()
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
            continue
        if place is None:
            break
        lost.add(place)
    return lost


def ctrl_c_always_reaches_the_caller():
    import nopad

    torch = _start_torchs_threads()
    table, ids, lstm = torch.ones(100, 64), torch.zeros(2000, dtype=int), nopad.nn.LSTM(64, 64)
    x = nopad.Ragged.from_lengths(torch.ones(2000, 64), [50] * 40)
    assert not _places_that_swallow_ctrl_c(lambda: nopad.take(table, ids).shape)
    assert not _places_that_swallow_ctrl_c(lambda: lstm(x)[0].values.shape)


def threads_still_start_after_ctrl_c():
    import nopad

    x = _batch()
    nopad.set_num_threads(2)
    assert not _places_that_swallow_ctrl_c(lambda: nopad.sequence_pool(x, "sum"))
    nopad.set_num_threads(6)
    nopad.sequence_pool(x, "sum")
    assert len(sys._current_frames()) >= 6


def the_callers_float_mode_changes_no_bit():
    import nopad

    torch, tiny = _start_torchs_threads(), _batch(1e-40)
    expected = nopad.sequence_pool(tiny, "sum")
    assert expected.any()
    torch.set_flush_denormal(True)
    found = _results_by_thread_count(lambda: nopad.sequence_pool(tiny, "sum"))
    assert found == {expected.tobytes()}
    assert np.float32(1e-30) * np.float32(1e-10) == 0  # and it is left as it was


def torchs_threads_keep_their_float_mode_if_we_start_them():
    import torch

    import nopad

    torch.set_num_threads(2)
    x = _batch()
    nopad.ctc_loss(x, nopad.Ragged.from_list([[1]] * len(x)))
    assert (torch.from_numpy(_batch(1e-40).values) * 1).numpy().tobytes() == _batch(
        1e-40
    ).values.tobytes()


def two_threads_may_be_the_first_to_use_two_families():
    import nopad

    nopad.sequence_pool(x := _batch(), "sum")
    with ThreadPoolExecutor(2) as callers:
        pooled = callers.submit(nopad.sequence_pool, x.to("cpu"), "sum")
        decode = callers.submit(getattr, nopad, "crf_decode").result()
    assert decode(x.to("cpu"), pooled.result()).values.shape == (64_000,)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    globals()[sys.argv[1]]()
    print("fine")
