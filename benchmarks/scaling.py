"""Show that time and memory follow the rows that exist, and that long training leaks nothing.

Each measurement has a process of its own. Memory is what the work adds to that process's peak
resident size, once the inputs exist.
"""

import argparse
import multiprocessing
import resource
import sys
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import nopad
from nopad import Ragged

WIDTH, CLASSES, VOCABULARY, LENGTH = 64, 32, 1000, 50
FAMILIES = ["rnn", "ctc", "crf", "take", "dot", "sequence"]

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def isolated(function, *args):
    # A child's peak starts from its parent's, so this process never loads torch or runs a kernel.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def training_step(family, lengths):
    """Build the inputs, and return a function that runs forward and backward."""
    import torch

    def floats(*shape):
        return torch.randn(shape, requires_grad=True)

    def ids(bound, lengths):
        return Ragged.from_lengths(torch.randint(1, bound, (sum(lengths),)), lengths)

    x = Ragged.from_lengths(floats(sum(lengths), WIDTH), lengths)
    tags, labels = ids(WIDTH, lengths), ids(WIDTH, [length // 4 for length in lengths])
    lstm, square = nopad.nn.LSTM(WIDTH, WIDTH), floats(WIDTH, WIDTH)
    rows, pattern = len(x.values), torch.arange(0, WIDTH, 8)
    sparse = torch.sparse_csr_tensor(
        torch.arange(rows + 1) * len(pattern),
        pattern.repeat(rows),
        torch.ones(rows * len(pattern)),
        (rows, WIDTH),
        check_invariants=False,
    )
    forward, leaves = {
        "rnn": (lambda: lstm(x)[0].values, [x.values, *lstm.parameters()]),
        "ctc": (lambda: nopad.ctc_loss(x, labels), [x.values]),
        "crf": (lambda: nopad.crf_loss(x, tags, square), [x.values, square]),
        "take": (lambda: nopad.take(square, tags).values, [square]),
        "dot": (lambda: nopad.dot(sparse, square), [square]),
        "sequence": (lambda: nopad.sequence_softmax(x).values, [x.values]),
    }[family]
    return lambda: torch.autograd.grad(forward().sum(), leaves)


def inference(layers, lengths):
    rng = np.random.default_rng(0)
    names = [f"weight_{side}_l{layer}" for layer in range(layers) for side in ("ih", "hh")]
    weights = {name: rng.standard_normal((4 * WIDTH, WIDTH), "f4") / WIDTH for name in names}
    lstm = nopad.FrozenRNN("lstm", weights)
    x = Ragged.from_lengths(rng.standard_normal((sum(lengths), WIDTH), "f4"), lengths)
    return lambda: lstm(x)


def measure(prepare, kind, lengths):
    """Return seconds and megabytes."""
    prepare(kind, [LENGTH] * 20)()  # loads the kernels and starts the threads
    run = prepare(kind, lengths)
    before = peak_megabytes()
    run()
    megabytes = peak_megabytes() - before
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


def compile_kernels():
    """The compiler's memory would hide the work's, so it runs in an earlier process."""
    for family in FAMILIES:
        training_step(family, [LENGTH] * 20)()
    inference(1, [LENGTH] * 2000)()
    peaks_in_training(1)


def print_table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n| --- |{' ---: |' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def compared(family, first, second):
    (time_a, size_a), (time_b, size_b) = (
        isolated(measure, training_step, family, lengths) for lengths in (first, second)
    )
    times = f"{1e3 * time_a:,.1f}", f"{1e3 * time_b:,.1f}", f"{time_b / time_a:.1f}"
    sizes = f"{size_a:,.0f}", f"{size_b:,.0f}", f"{size_b / size_a:.1f}" if size_a else "-"
    return family, *times, *sizes


def inference_row(layers, lengths):
    _, megabytes = isolated(measure, inference, layers, lengths)
    outputs = 4 * WIDTH * (sum(lengths) + 2 * layers * len(lengths)) / 1e6  # y, h and c
    return str(layers), f"{sum(lengths):,}", f"{outputs:,.1f}", f"{megabytes:,.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    batch = [LENGTH] * (args.rows // LENGTH)
    header = ["Family", "A (ms)", "B (ms)", "B / A", "A (MB)", "B (MB)", "B / A"]
    isolated(compile_kernels)

    print_table(
        f"Forward and backward on {sum(batch):,} rows (A), and on ten times as many (B):",
        header,
        (compared(family, batch, 10 * batch) for family in FAMILIES),
    )
    print_table(
        f"LSTM training on one sequence of {args.rows + 4:,} rows (A), "
        f"and on lengths [1, {args.rows}, 3] (B):",
        header,
        [compared("rnn", [args.rows + 4], [1, args.rows, 3])],
    )
    print_table(
        "LSTM inference with FrozenRNN:",
        ["Layers", "Rows", "Outputs (MB)", "All memory (MB)"],
        (inference_row(layers, times * batch) for layers in (1, 3) for times in (1, 10)),
    )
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
