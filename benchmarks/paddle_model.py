"""Time a Paddle model of Baidu's LAC on one thread, with the ids ready, at two precisions."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import nopad
from benchmarks.contest import interleaved
from examples.segment import Segmenter
from nopad import Ragged
from nopad.compat.paddle import load_inference_model
from nopad.tensors.text import read_lines

PRECISIONS, BATCH_SIZES = ("full", "int8"), (1, 32)


def encode(folder, sentences):
    segmenter = Segmenter(folder)
    forms, ids = segmenter.normal_forms, segmenter.ids
    return [np.array([ids.get(forms.get(it, it), ids["OOV"]) for it in each]) for each in sentences]


def tags(model, ids, size):
    batches = (Ragged.from_list(ids[first : first + size]) for first in range(0, len(ids), size))
    return np.concatenate([model(batch)[0].values for batch in batches])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.paddle_model", description=__doc__)
    parser.add_argument("model", type=Path, help="the folder that holds model/ and conf/")
    parser.add_argument("sentences", type=Path, help="one a line")
    args = parser.parse_args()
    nopad.set_num_threads(1)
    ids = encode(args.model, filter(None, read_lines(args.sentences)))
    models = {it: load_inference_model(args.model / "model", precision=it) for it in PRECISIONS}
    calls = {
        (precision, size): partial(tags, model, ids, size)
        for precision, model in models.items()
        for size in BATCH_SIZES
    }
    results = {key: call() for key, call in calls.items()}
    seconds, exact = interleaved(calls, rounds=15), results["full", 1]

    sizes = (f"Batches of {size}, ms |" for size in BATCH_SIZES)
    print("| Precision |", *sizes, f"Tags that change, of {len(exact):,} |")
    print("| --- |" + " ---: |" * (len(BATCH_SIZES) + 1))
    for precision in PRECISIONS:
        times = (f"{1e3 * seconds[precision, size]:.0f} |" for size in BATCH_SIZES)
        changed = max(np.count_nonzero(results[precision, size] != exact) for size in BATCH_SIZES)
        print(f"| {precision} |", *times, f"{changed} |")


if __name__ == "__main__":
    main()
