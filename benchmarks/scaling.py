"""Show that time and memory follow the rows that exist, and that long training leaks nothing.

Each measurement has a process of its own. Memory is the most that the work adds to that process's
resident size, once the inputs exist.
"""

import argparse
import ctypes
import mmap
import multiprocessing
import resource
import sys
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil

import nopad
from benchmarks.scaled import CLASSES, VOCABULARY, WIDTH, WORK, frozen_rnn, rnn
from nopad import Ragged

LENGTH = 50

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def isolated(function, *args):
    # A child's peak starts from its parent's, so this process never loads torch or runs a kernel.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def added_megabytes(run):
    """The most memory that a call takes at once, whatever the process took and freed before."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the call would use freed pages, which are still resident
    # Ballast lifts the process past its old peak, under which the call's memory would go unseen.
    gap = 1e6 * peak_megabytes() - psutil.Process().memory_info().rss
    with mmap.mmap(-1, max(int(gap), 0) + (1 << 20), mmap.MAP_PRIVATE) as ballast:
        np.frombuffer(ballast, np.uint8).fill(1)
        before = psutil.Process().memory_info().rss / 1e6
        result = run()
        after = max(peak_megabytes(), psutil.Process().memory_info().rss / 1e6)
        del result
        return after - before


def measure(prepare, lengths):
    """Return seconds and megabytes."""
    prepare(np.full(20, LENGTH))()  # loads the kernels and starts the threads
    run = prepare(np.array(lengths))
    megabytes = added_megabytes(run)
    return min(timeit.repeat(run, number=1, repeat=3)), megabytes


def peaks_in_training(steps):
    """Train on a new shape at every step. Return the peak after each tenth of the steps."""
    import torch

    embed, lstm = nopad.nn.Embedding(VOCABULARY, WIDTH, sparse=True), nopad.nn.LSTM(WIDTH, CLASSES)
    crf, rng, peaks = nopad.nn.CRF(CLASSES), np.random.default_rng(0), {}
    optimiser = torch.optim.SGD(torch.nn.ModuleList([embed, lstm, crf]).parameters(), 1e-4)
    for step in range(1, steps + 1):
        lengths = rng.integers(1, LENGTH, rng.integers(1, 33))
        words = Ragged.from_lengths(torch.randint(VOCABULARY, (lengths.sum(),)), lengths)
        labels = Ragged.from_lengths(torch.randint(1, CLASSES, (sum(lengths // 4),)), lengths // 4)
        scores, _ = lstm(embed(words))
        loss = nopad.ctc_loss(scores, labels).sum() + nopad.sequence_pool(scores, "max").sum()
        loss -= crf(scores, words.with_values(words.values % CLASSES))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % max(steps // 10, 1) == 0:
            peaks[step] = peak_megabytes()
    return peaks


def compile_kernels(work):
    """The compiler's memory would count as the work's, so it runs in an earlier process."""
    for prepare in work:
        for count in (20, 2000):
            prepare(np.full(count, LENGTH))()


def print_table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n| --- |{' ---: |' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def compared(prepare, first, second):
    (time_a, size_a), (time_b, size_b) = (
        isolated(measure, prepare, lengths) for lengths in (first, second)
    )
    times = f"{1e3 * time_a:,.1f}", f"{1e3 * time_b:,.1f}", f"{time_b / time_a:.1f}"
    sizes = f"{size_a:,.0f}", f"{size_b:,.0f}", f"{size_b / size_a:.1f}" if size_a >= 1 else "-"
    return prepare.__name__, *times, *sizes


def inference_row(layers, lengths):
    _, megabytes = isolated(measure, partial(frozen_rnn, layers=layers), lengths)
    outputs = 4 * WIDTH * (sum(lengths) + 2 * layers * len(lengths)) / 1e6  # y, h and c
    return str(layers), f"{sum(lengths):,}", f"{outputs:,.1f}", f"{megabytes:,.1f}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, help="these rows of the first table")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    batch = [LENGTH] * (args.rows // LENGTH)
    header = ["Work", "A (ms)", "B (ms)", "B / A", "A (MB)", "B (MB)", "B / A"]
    work = [WORK[name] for name in args.only or WORK]
    isolated(compile_kernels, work if args.only else [*work, frozen_rnn])

    print_table(
        f"Forward, and any backward, on {sum(batch):,} rows (A), and on ten times as many (B):",
        header,
        (compared(prepare, batch, 10 * batch) for prepare in work),
    )
    if args.only:
        return
    print_table(
        f"LSTM training on one sequence of {args.rows + 4:,} rows (A), "
        f"and on lengths [1, {args.rows}, 3] (B):",
        header,
        [compared(rnn, [args.rows + 4], [1, args.rows, 3])],
    )
    print_table(
        "LSTM inference with FrozenRNN:",
        ["Layers", "Rows", "Outputs (MB)", "All memory (MB)"],
        (inference_row(layers, times * batch) for layers in (1, 3) for times in (1, 10)),
    )
    isolated(peaks_in_training, 1)  # compiles
    print_table(
        "Training an embedding, an LSTM, pooling, CTC and a CRF, on a new shape at every step:",
        ["Steps", "Peak of the process (MB)"],
        (
            (f"{step:,}", f"{peak:,.1f}")
            for step, peak in isolated(peaks_in_training, args.steps).items()
        ),
    )


if __name__ == "__main__":
    main()
