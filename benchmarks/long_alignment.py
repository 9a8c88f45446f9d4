"""Align two hours of speech in one piece, and print the time and the peak memory.

The scores are noise plus a planted path, which the alignment must recover exactly.
"""

import argparse
import resource
import sys
import time

import numpy as np

import nopad
from nopad import Ragged

FRAMES_PER_HOUR, LABELS_PER_HOUR, CLASSES = 180_000, 50_000, 32


def planted(frames, size, rng):
    """Return logits, labels and the path, which takes the best class of every frame."""
    labels = rng.integers(1, CLASSES, size)
    classes = np.zeros(2 * size + 1, np.int64)
    classes[1::2] = labels
    durations = (classes != 0).astype(np.int64)
    durations[2:-1:2] = labels[1:] == labels[:-1]  # a repeat needs a blank
    durations += rng.multinomial(frames - durations.sum(), np.ones(len(classes)) / len(classes))
    path = np.repeat(classes, durations)
    logits = rng.random((frames, CLASSES), np.float32)
    logits[np.arange(frames), path] += 2
    return Ragged.from_list([logits]), Ragged.from_list([labels]), path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=2.0)
    hours, rng = parser.parse_args().hours, np.random.default_rng(0)
    frames, size = round(hours * FRAMES_PER_HOUR), round(hours * LABELS_PER_HOUR)
    nopad.ctc_align(*planted(10, 3, rng)[:2])  # compiles

    logits, labels, path = planted(frames, size, rng)
    start = time.perf_counter()
    aligned = nopad.ctc_align(logits, labels)
    seconds = time.perf_counter() - start
    if wrong := np.count_nonzero(aligned.path.values != path):
        sys.exit(f"The alignment leaves the planted path at {wrong:,} frames.")

    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{frames:,} frames, {size:,} labels, {CLASSES} classes: planted path recovered")
    print(f"{seconds:.1f} s, {peak / 1e6:,.0f} MB peak for the whole process")


if __name__ == "__main__":
    main()
