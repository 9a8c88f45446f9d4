"""Recurrent inference at reduced precision, beside the peers' float32, bfloat16 and int8 paths."""

import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from benchmarks.contest import Contest, error, row
from benchmarks.operators.inputs import between, floats, sequences, text
from benchmarks.operators.onnx_peer import RUNTIMES, onnxruntime
from benchmarks.operators.rnn import in_buckets, in_torch
from benchmarks.without_torch import rnn_outputs
from nopad import FrozenRNN
from nopad.cpu.instructions import has_bfloat16_dot


def _quantized(model):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        # With the full range, its sums saturate on a processor without VNNI.
        quantize_dynamic(model, path, per_channel=True, reduce_range=True)
        logging.disable(logging.NOTSET)
        return onnx.load(path)


def serve(rng, precision, mode, draw, count, inputs, hidden):
    """In int8, our error may not pass that of the more exact int8 peer."""
    lengths = draw(rng, count)
    x = floats(rng, lengths.sum(), inputs)
    packed = pack_sequence(sequences(x, lengths), enforce_sorted=False)
    module = getattr(torch.nn, mode.upper())(inputs, hidden).requires_grad_(False)
    expected, tolerance = torch.cat(unpack_sequence(module(packed)[0])), 2e-2
    runtimes = {name: partial(it, module) for name, it in ({"torch": in_torch} | RUNTIMES).items()}
    if precision == "bfloat16":
        half = copy.deepcopy(module).bfloat16()
        runtimes["torch bfloat16"] = lambda it: in_torch(half, [(x.bfloat16(), n) for x, n in it])
        if "openvino" in runtimes:
            runtimes["openvino bfloat16"] = partial(runtimes["openvino"], precision="bf16")
        peers, _ = in_buckets(runtimes, x, lengths)
    else:
        with warnings.catch_warnings(action="ignore"):  # torch's own is deprecated
            [small] = torch.ao.quantization.quantize_dynamic(
                torch.nn.Sequential(module), {type(module)}
            )
        runtimes["torch int8"] = partial(in_torch, small)
        if mode == "lstm":  # ONNX Runtime has no int8 GRU
            runtimes["onnxruntime int8"] = partial(onnxruntime, module, rewrite=_quantized)
        peers, layouts = in_buckets(runtimes, x, lengths)
        peers["torch int8 packed"] = partial(small, packed)
        tolerance = error(torch.cat(unpack_sequence(small(packed)[0])), expected)
        if (name := "onnxruntime int8") in peers:
            tolerance = min(tolerance, error(layouts[name](peers[name]()), expected))
    rnn = FrozenRNN(mode, module.state_dict(), precision=precision)
    ours, unchecked = partial(rnn_outputs, rnn, x, lengths), dict.fromkeys(peers)
    return Contest(ours, expected, peers, tolerance, is_numpy=True, layouts=unchecked)


_EQUAL, _SPEECH, _SINGLE = between(50, 50), between(100, 400), between(100, 100)

# The sizes are the number of sequences, the width of the input, and the hidden units.
ROWS = {
    "int8-lstm-text": row(1.5, serve, "int8", "lstm", text, 64, 256, 256),
    "int8-lstm-speech": row(1.2, serve, "int8", "lstm", _SPEECH, 16, 256, 512),
    "int8-lstm-equal": row(1.25, serve, "int8", "lstm", _EQUAL, 32, 256, 256),
    "int8-lstm-single-512": row(1.3, serve, "int8", "lstm", _SINGLE, 1, 256, 512),
    "int8-gru-equal": row(2.0, serve, "int8", "gru", _EQUAL, 32, 256, 256),
    "int8-gru-single-512": row(2.5, serve, "int8", "gru", _SINGLE, 1, 256, 512),
}
if has_bfloat16_dot():
    ROWS |= {
        "bfloat16-lstm-text": row(1.5, serve, "bfloat16", "lstm", text, 64, 256, 256),
        "bfloat16-lstm-equal": row(1.25, serve, "bfloat16", "lstm", _EQUAL, 32, 256, 256),
        "bfloat16-lstm-single": row(1.5, serve, "bfloat16", "lstm", _SINGLE, 1, 256, 512),
    }
