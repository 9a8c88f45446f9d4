"""Pretrained text encoders, from ready ids to mean states, beside the fastest CPU runtimes.

The ids are random, in the lengths of web text. OpenVINO takes part if it is there:
`pip install --no-deps openvino` leaves out the package that would report its use.
"""

import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import between, text
from nopad import Ragged, sequence_pool
from nopad.cpu.instructions import has_bfloat16_dot, has_byte_dot
from nopad.models import Encoder

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased"
_AS_ONNX = {MINILM: "Xenova/all-MiniLM-L6-v2"}
_TOLERANCES = {"full": 1e-6, "bfloat16": 3e-4, "int8": 1e-2}  # on 1 less the least cosine


def unsorted(rng):
    return 2 + text(rng, 128).reshape(4, 32)


def by_length(rng):
    """Every fourth batch of a sorted corpus, which leaves the peers little padding."""
    return 2 + np.sort(text(rng, 512)).reshape(16, 32)[2::4]


def single(rng):
    return 2 + text(rng, 32).reshape(32, 1)


def passages(rng):
    return np.sort(between(60, 250)(rng, 64)).reshape(8, 8)[[1, 6]]


@cache
def _original(name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.BertModel.from_pretrained(name, add_pooling_layer=False).requires_grad_(
        False
    )


def _published_onnx(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(_AS_ONNX[name], "onnx/model.onnx")


def transformers(name, precision):
    model = _original(name)
    return lambda _, feed: model(**{key: torch.from_numpy(it) for key, it in feed.items()})[
        0
    ].numpy()


@cache
def onnxruntime(name, precision):
    import onnx
    from onnxruntime import InferenceSession, SessionOptions
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    settings = SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    with tempfile.TemporaryDirectory() as folder:
        full, int8 = Path(folder, "full.onnx"), Path(folder, "int8.onnx")
        optimize_model(_published_onnx(name), "bert").save_model_to_file(str(full))
        if precision == "int8":
            hints = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(
                full, int8, ["MatMul", "Attention"], per_channel=True, extra_options=hints
            )
        session = InferenceSession(int8 if precision == "int8" else full, settings)
    dtypes = {it.name: "i4" if "int32" in it.type else "i8" for it in session.get_inputs()}
    return lambda _, feed: session.run(
        None, {key: feed[key].astype(it) for key, it in dtypes.items()}
    )[0]


@cache
def openvino(name, precision):
    from openvino import Core

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = Core().compile_model(_published_onnx(name), "CPU", settings).create_infer_request()
    return lambda _, feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


@cache
def ctranslate2(name, precision):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        kind = "int8" if precision == "int8" else "float32"
        model = ctranslate2.Encoder(
            folder, compute_type=kind, intra_threads=torch.get_num_threads()
        )
    return lambda lists, _: np.asarray(model.forward_batch(lists).last_hidden_state)


def _as_peers_take_it(ids):
    padded, mask = ids.to_padded(), ids.with_values(np.ones_like(ids.values)).to_padded()
    feed = {"input_ids": padded, "attention_mask": mask, "token_type_ids": np.zeros_like(padded)}
    return [it.tolist() for it in ids], feed


def _worst_angle(got, expected):
    got, expected = (torch.from_numpy(np.concatenate(it)).double() for it in (got, expected))
    return 1 - torch.cosine_similarity(got, expected).min().item()


def encode(rng, name, precision, draw, peers=(onnxruntime, openvino, ctranslate2)):
    batches = [(rng.integers(2000, 8000, sum(lengths)), lengths) for lengths in draw(rng)]
    for ids, lengths in batches:
        ids[lengths.cumsum() - lengths], ids[lengths.cumsum() - 1] = 101, 102  # [CLS] and [SEP]
    given = [_as_peers_take_it(Ragged.from_lengths(*batch)) for batch in batches]
    model, config = Encoder.load(name, precision=precision), _original(name).config

    def summed_by(peer):
        run = peer(name, precision)
        return lambda: [
            (feed["attention_mask"][:, None].astype("f") @ run(lists, feed))[:, 0]
            for lists, feed in given
        ]

    peers = [
        it for it in peers if find_spec(it.__name__) and (name in _AS_ONNX or it is ctranslate2)
    ]
    calls = {peer.__name__: summed_by(peer) for peer in (transformers, *peers)}
    width, tokens = config.hidden_size, sum(len(ids) for ids, _ in batches)
    weights = config.num_hidden_layers * width * (4 * width + 2 * config.intermediate_size)
    return Contest(
        lambda: [sequence_pool(model(Ragged.from_lengths(*it)), "sum") for it in batches],
        calls["transformers"](),
        calls,
        _TOLERANCES[precision],
        flops=2 * tokens * weights * (precision == "full"),
        judge=_worst_angle,
    )


_DRAWS = {"sorted": by_length, "unsorted": unsorted, "single": single, "passages": passages}
_TARGETS = {
    "full": (1.15, 1.35, 1.15, 1.15),
    "int8": (1.7, 2.4, 1.3, 1.5) if has_byte_dot() else (1.15, 1.4, 1.1, 1.1),
} | ({"bfloat16": (1.35, 2.8, 1.8, 1.15)} if has_bfloat16_dot() else {})

ROWS = {
    f"encoder-{width}-{precision}-{batches}": row(target, encode, name, precision, draw)
    for width, name in ((384, MINILM), (768, BERT))
    for precision, targets in _TARGETS.items()
    for (batches, draw), target in zip(_DRAWS.items(), targets, strict=True)
    if name == MINILM or batches in ("sorted", "single")
}
