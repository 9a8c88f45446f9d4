"""Decode real speech beside pyctcdecode and flashlight, and print times and word errors."""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np

import nopad
from benchmarks import decoders
from benchmarks.contest import interleaved
from nopad.decoding import error_rate
from nopad.tensors.text import read_json, read_lines

PEERS = "pyctcdecode", "flashlight"


def read_logits(path):
    with np.load(path) as stored:
        return np.split(stored["values"].astype(np.float32), stored["lengths"].cumsum()[:-1])


def unpacked(model, folder):
    """pyctcdecode reads a model's words only from a file whose name ends in .arpa."""
    data = model.read_bytes()
    path = Path(folder, "model.arpa")
    path.write_bytes(gzip.decompress(data) if model.suffix == ".gz" else data)
    return str(path)


def cells(search, references):
    calls = {"nopad": decoders.ours(search), **decoders.peers(search)}
    errors = {name: error_rate(call(), references).rate for name, call in calls.items()}
    seconds = interleaved(calls)
    yield f"{1e3 * seconds['nopad']:.1f} ms, {errors['nopad']:.2%}"
    for name in PEERS:
        if name in calls:
            ratio = seconds[name] / seconds["nopad"]
            yield f"{1e3 * seconds[name]:,.0f} ms ({ratio:.1f}x), {errors[name]:.2%}"
        else:
            yield ""


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speech_decoding", description=__doc__)
    parser.add_argument("logits", type=Path, help="an .npz with `values` and `lengths`")
    parser.add_argument("vocabulary", type=Path, help="a vocab.json, from each label to its class")
    parser.add_argument("transcripts", type=Path, help="one a line, perhaps after an id and a tab")
    parser.add_argument("model", type=Path, help="an ARPA file, which may be gzipped")
    parser.add_argument("hotwords", type=Path, help="a word or phrase on each line")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    nopad.set_num_threads(args.threads)
    logits, classes = read_logits(args.logits), read_json(args.vocabulary)
    references = [line.split("\t")[-1] for line in read_lines(args.transcripts) if line]
    hotwords = [line for line in read_lines(args.hotwords) if line]
    if len(references) != len(logits):
        parser.error(f"there are {len(references)} transcripts for {len(logits)} utterances")

    print(f"{len(logits)} utterances and {len(hotwords)} hotwords: time and word error\n")
    print(f"| Search | nopad | {' | '.join(PEERS)} |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        arpa = unpacked(args.model, folder)
        for name, options in {
            "No model, beam 16": (16,),
            "Model, beam 16": (16, arpa),
            "Model, beam 100": (100, arpa),
            "Model and hotwords, beam 16": (16, arpa, hotwords),
        }.items():
            search = decoders.Search(sorted(classes, key=classes.get), logits, *options)
            print(f"| {name} | {' | '.join(cells(search, references))} |", flush=True)


if __name__ == "__main__":
    main()
