"""Time a speech model on a folder of recordings, beside transformers and ONNX Runtime.

Each is timed from samples to logits. The peers take one recording at a time, since padding changes
their scores. Letters are compared with those that transformers hears.
"""

import argparse
import itertools
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

import nopad
from benchmarks.contest import error, settle
from nopad import Ragged
from nopad.decoding import error_rate
from nopad.models import Recognizer
from nopad.models.speech.audio import read_blocks

SUFFIXES = ".flac", ".mp3", ".ogg", ".wav"
BASELINE = "transformers"


def onnx_sessions(model, threads):
    """In float32, and with the products in int8. Its convolutions stay floats."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        full, int8 = f"{folder}/full.onnx", f"{folder}/int8.onnx"
        names = {"input_names": ["x"], "dynamic_axes": {"x": {1: "samples"}}}
        torch.onnx.export(model, (torch.randn(1, 16_000),), full, dynamo=False, **names)
        quantize_dynamic(full, int8, op_types_to_quantize=["MatMul"])
        return [onnxruntime.InferenceSession(path, options) for path in (full, int8)]


def contestants(name, models, threads):
    """By name, calls from a list of waveforms to a list of logits."""
    theirs = transformers.AutoModelForCTC.from_pretrained(name).requires_grad_(False)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)

    def one_at_a_time(call):
        def prepared(waveform):
            return features(waveform, sampling_rate=features.sampling_rate, return_tensors="np")

        return lambda waveforms: [call(prepared(it).input_values)[0] for it in waveforms]

    @torch.inference_mode()
    def eager(x):
        return theirs(torch.from_numpy(x)).logits.numpy()

    calls = {BASELINE: one_at_a_time(eager)}
    for label, session in zip(("float32", "int8"), onnx_sessions(theirs, threads), strict=True):
        calls[f"ONNX Runtime {label}"] = one_at_a_time(
            lambda x, s=session: s.run(None, {"x": x})[0]
        )
    for label, model in models.items():
        calls[f"nopad {label}"] = lambda waveforms, m=model: [*m(Ragged.from_list(waveforms))]
    return calls


def greedy_texts(logits, labels):
    return ["".join(labels[at] for at, _ in itertools.groupby(it.argmax(1))) for it in logits]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--files", type=int, help="take only the first so many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=nopad.get_num_threads())
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        parser.error(f"{args.folder} has no file that ends in {' or '.join(SUFFIXES)}")
    nopad.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)

    precisions = {"float32": "full", "bfloat16": "bfloat16", "int8": "int8"}
    models = {key: Recognizer.load(args.model, precision=it) for key, it in precisions.items()}
    rate, labels = models["int8"].rate, models["int8"].labels
    waveforms = [np.concatenate([*read_blocks(path, rate)]) for path in paths[: args.files]]
    calls = contestants(args.model, models, args.threads)
    times, logits = {name: [] for name in calls}, {}
    for call in calls.values():
        call([waveforms[0][:rate]])  # compiles
    for _, (name, call) in itertools.product(range(args.rounds), calls.items()):
        settle()
        start = time.perf_counter()
        logits[name] = call(waveforms)
        times[name].append(time.perf_counter() - start)

    heard, expected = sum(map(len, waveforms)) / rate, greedy_texts(logits[BASELINE], labels)
    print(f"{len(waveforms)} recordings, {heard:.0f} s of audio, {args.threads} threads")
    print(f"{'':22}{'seconds':>9}{'speed-up':>10}{'logit error':>13}{'letters changed':>17}")
    for name, found in logits.items():
        seconds, baseline = np.median(times[name]), np.median(times[BASELINE])
        worst = error(np.concatenate(found), np.concatenate(logits[BASELINE]))
        changed = error_rate(greedy_texts(found, labels), expected, unit="character").rate
        print(f"{name:22}{seconds:9.2f}{baseline / seconds:10.2f}{worst:13.1e}{changed:17.2%}")


if __name__ == "__main__":
    main()
