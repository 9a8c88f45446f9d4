"""A workload, and how it is checked and timed. Nothing here imports torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import scipy.sparse

ROUNDS, SECONDS_PER_ROUND = 5, 0.1
_FEWEST_ROUNDS, _SECONDS_PER_ROW = 3, 5  # slow calls get fewer rounds
_FINALISTS, _HOPELESS = 3, 1.3  # the most peers in the rounds, and how far behind one may start


@dataclass
class Contest:
    """Peers get their input ready padded or packed. nopad builds its Ragged in the timed call."""

    ours: Callable[[], object]
    expected: object  # what `ours` must return
    peers: dict[str, Callable[[], object]]
    tolerance: float = 1e-4  # on the largest error, relative to the largest expected value
    flops: float = 0  # sets the limit at the rate of a large matrix product
    dtype: type = np.float32  # of that product
    traffic: int = 0  # bytes read and written: sets the limit at the rate of a plain copy
    is_numpy: bool = False  # `ours` can be pickled, and run in a process without torch
    # Puts a peer's result in the layout of `expected`, untimed. None if it computes something else.
    layouts: dict[str, Callable | None] = field(default_factory=dict)
    judge: Callable | None = None  # takes the place of `error`, for results that are not arrays


@dataclass
class Row:
    target: float  # how many times faster than the fastest peer nopad must be
    build: Callable[[np.random.Generator], Contest]
    threads: int | None = None


def row(target, build, *args, threads=None, **options):
    return Row(target, lambda rng: build(rng, *args, **options), threads)


def _dense(array):
    if hasattr(array, "to_dense"):
        array = array.to_dense()
    return array.numpy(force=True) if hasattr(array, "numpy") else np.asarray(array)


def error(got, expected):
    """The largest difference, relative to the largest expected value; NaN if either holds one."""
    if isinstance(expected, tuple):
        return np.max([error(*pair) for pair in zip(got, expected, strict=True)])
    if not scipy.sparse.issparse(expected):
        got, expected = _dense(got), _dense(expected)
    return (
        abs(got - expected).max() / abs(expected).max() if got.shape == expected.shape else np.inf
    )


def errors(contest):
    """By name, the error of each peer whose result can be compared. All are called."""
    found, judge = {}, contest.judge or error
    for name, peer in contest.peers.items():
        result = peer()
        if as_ours := contest.layouts.get(name, lambda result: result):
            found[name] = judge(as_ours(result), contest.expected)
    return found


def one_round(call, wait=lambda: None, seconds=SECONDS_PER_ROUND):
    """The median seconds of some calls. `wait` returns once a device has finished."""
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        wait()
        times.append(time.perf_counter() - start)
    settle()
    return float(np.median(times))


def settle():
    """Wait for this process's threads to stop spinning, which would slow the next contestant."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def _medians(timers, most_rounds=ROUNDS):
    rounds, end = [], time.perf_counter() + _SECONDS_PER_ROW
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < most_rounds and time.perf_counter() < end):
        rounds.append([timer() for timer in timers.values()])
    return dict(zip(timers, np.median(rounds, axis=0).tolist(), strict=True))


def interleaved(calls, rounds=ROUNDS):
    """Median seconds by name, over rounds in which each call has a turn."""
    return _medians({name: partial(one_round, call) for name, call in calls.items()}, rounds)


def finalists(peers, wait):
    """The names of the fastest peers, after short heats. A hopeless one drops out in the first."""
    best = dict.fromkeys(peers, np.inf)
    for margin in (4, _HOPELESS):
        if len(best) < 2:
            break
        for name in best:
            if best[name] == np.inf:
                peers[name]()  # which may compile, or allocate
                wait()
            best[name] = min(best[name], one_round(peers[name], wait, SECONDS_PER_ROUND / 3))
        best = {name: it for name, it in best.items() if it <= margin * min(best.values())}
    return sorted(best, key=best.get)[:_FINALISTS]


def measure(contest, others, wait):
    """Median seconds of nopad and of the fastest peers, by name, over interleaved rounds.

    Each of `others` times one round of something else that must share the machine's mood.
    """
    calls = {"nopad": contest.ours}
    calls |= {name: contest.peers[name] for name in finalists(contest.peers, wait)}
    return _medians({name: partial(one_round, call, wait) for name, call in calls.items()} | others)
