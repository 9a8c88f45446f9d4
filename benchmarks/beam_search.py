"""Time `ctc_beam_search` beside fast-ctc-decode, once the two agree.

Both get the same beam and the same number of threads, and neither has a probability threshold.
"""

import argparse
import statistics
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor

import fast_ctc_decode
import numpy as np
from scipy.special import softmax

import nopad
from nopad import Ragged

CASES = [("bases", 5, 5), ("letters", 32, 16), ("letters", 32, 100), ("print", 96, 16)]


def peaked_logits(sequences, classes, rng):
    """Like a trained model's: mostly blank, with one favoured class per frame."""
    lengths = rng.integers(200, 800, sequences)
    frames = lengths.sum()
    logits = rng.standard_normal((frames, classes), np.float32)
    logits[np.arange(frames), rng.integers(1, classes, frames) * (rng.random(frames) < 0.3)] += 6
    return Ragged.from_lengths(logits, lengths)


def compare(logits, beam, pool, repeats):
    """Return how many sequences decode alike, and the median seconds of ours and theirs."""
    alphabet = [chr(0x100 + label) for label in range(logits.values.shape[1])]
    probabilities = logits.with_values(softmax(logits.values, axis=1)).to_list()

    def ours():
        return nopad.ctc_beam_search(logits, beam=beam)

    def theirs():
        return list(
            pool.map(lambda p: fast_ctc_decode.beam_search(p, alphabet, beam, 0.0), probabilities)
        )

    spelled = ["".join(alphabet[label] for label in best.labels) for (best,) in ours()]
    alike = sum(mine == other for mine, (other, _) in zip(spelled, theirs(), strict=True))
    # fast-ctc-decode works in float32, so it may settle a near tie the other way.
    if alike < 0.9 * len(logits):
        sys.exit(f"Only {alike} of {len(logits)} sequences decode alike.")
    times = [timeit.repeat(run, number=1, repeat=repeats) for run in (ours, theirs)]
    return alike, *map(statistics.median, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    print(f"{args.sequences} sequences of 200 to 800 frames, {nopad.get_num_threads()} threads\n")
    print("| Case | Classes | Beam | Alike | nopad, ms | fast-ctc-decode, ms | Speed-up |")
    print("| --- " * 7 + "|")
    with ThreadPoolExecutor(nopad.get_num_threads()) as pool:
        for name, classes, beam in CASES:
            logits = peaked_logits(args.sequences, classes, rng)
            alike, ours, theirs = compare(logits, beam, pool, args.repeats)
            times = f"{1e3 * ours:.1f} | {1e3 * theirs:.1f} | {theirs / ours:.1f}x"
            print(f"| {name} | {classes} | {beam} | {alike} | {times} |")


if __name__ == "__main__":
    main()
