"""What the releases stored, and how to get a result from each item."""

import dataclasses
import pickle
import re
from functools import partial

import numpy as np
import torch

import nopad
from nopad import Ragged, io, nn
from nopad.compat import pyctcdecode

X = Ragged.from_lengths(torch.linspace(-2, 2, 35).reshape(7, 5), [3, 0, 4])
TAGS = X.with_values(torch.tensor([1, 2, 0, 3, 4, 4, 0]))
SPELT = Ragged.from_list([[1], [], [2, 2]])
TAG_NAMES = ["O", "B-A", "I-A", "B-B", "I-B"]
SCORES = 9 * np.eye(8)[[0, 7, 5, 4, 1, 6, 2, 2, 0, 7]] + np.sin(np.arange(80)).reshape(10, 8) / 9
SCORES[5, 3] = 8  # "the kat", which a language model turns into "the cat"
LOGITS = Ragged.from_list([SCORES, SCORES[:4]])


def outputs(module):
    return module(X)[0].values


def modules():
    """By name, how to build a module and how to call it. Entries are only ever added."""
    lstm = {"bidirectional": True, "proj_size": 3, "peepholes": True, "cell_clip": 0.4}
    gru = {"reset_after": False, "update_keeps_state": False, "reverse": True}
    rest = {f"{it}_activation": "tanh" for it in ("gate", "proj")} | {"cell_activation": "relu"}
    rest |= {"candidate_activation": "sigmoid", "proj_clip": 0.2, "cell_clip": 1, "clip_nan": True}
    crf = partial(nn.CRF, 5, constraints=nopad.crf_constraints(TAG_NAMES))
    return {
        "lstm": (partial(nn.LSTM, 5, 6, 2, **lstm), outputs),
        "lstm-activations": (partial(nn.LSTM, 5, 4, proj_size=2, **rest), outputs),
        "gru": (partial(nn.GRU, 5, 4, **gru), outputs),
        "rnn": (partial(nn.RNN, 5, 4, nonlinearity="relu", bias=False), outputs),
        "rnn-preprojected": (partial(nn.RNN, 5, 5, preprojected=True), outputs),
        "embedding": (partial(nn.Embedding, 5, 3, 0, sparse=True), lambda m: m(TAGS).values),
        "crf": (crf, lambda m: m(X, TAGS, reduction="none")),
        "ctc": (partial(nn.CTCLoss, reduction="none"), lambda m: m(X, SPELT)),
        "bag": (partial(nn.EmbeddingBag, 5, 3, mode="max", padding_idx=0), lambda m: m(TAGS)),
        "conv": (partial(nn.Conv1d, 5, 2, 2, padding="causal", dilation=2), lambda m: m(X)),
        "attention": (partial(nn.MultiheadAttention, 5, 1), lambda m: m(X, X, X)[0]),
        "lstm-cell": (partial(nn.LSTMCell, 5, 2), lambda m: m(X)),
        "gru-cell": (partial(nn.GRUCell, 5, 2), lambda m: m(X)),
        "swapped": (lambda: nn.convert(torch.nn.Sequential(torch.nn.GRU(5, 2))), outputs),
    }


USES = {
    "value": lambda it: it,
    "decoder": lambda it: it(LOGITS),
    "stream": lambda it: it.feed(SCORES[6:]) or it.hypotheses(),
    "rnn-stream": lambda it: (it[0](X.numpy(), it[1]), re.findall("int8|bfloat16", repr(it[0]))),
    "lm": lambda it: (it.order, it.scores("the cat of THE CAT OF")),
    "pyctcdecode": lambda it: it.decode_beams_batch(None, [SCORES])[0][:2],
    "paddle": lambda it: (it.feed_names, it(TAGS.numpy())),
    "rank-table": lambda it: (it.order, it.lengths, it.batch_sizes, nopad.to_steps(X, it)),
    "sampler": list,
}


def reopen(path):
    """Open one stored item, and give its results by name."""
    load, new_batch = partial(torch.load, path), (TAGS.values[:6], torch.tensor([0, 1, 3, 3, 6]))
    match path.name.split("."):
        case [name, "module", "pt"]:
            return {f"{name} pickled": modules()[name][1](load(weights_only=False))}
        case [name, "state", "pt"]:
            build, call = modules()[name]
            (module := build()).load_state_dict(load())
            return {f"{name} from its state_dict": call(module)}
        case [name, "frozen", "pickle"]:
            return {f"{name} frozen": outputs(pickle.loads(path.read_bytes()))}
        case [kind, name, "pickle"]:
            return {f"{kind} {name}": USES[kind](pickle.loads(path.read_bytes()))}
        case ["containers", "pickle"]:
            nested, rows = pickle.loads(path.read_bytes())
            return {"ragged": dense(nested), "row-sparse": dense(rows)}
        case ["streams", "pickle"]:  # bd263b0 put each stream's next frames and results beside it
            for stream, frames, expected in pickle.loads(path.read_bytes()):
                stream.feed(frames)
                for got, (labels, starts, score) in zip(stream.hypotheses(), expected, strict=True):
                    assert same([*got.labels, *got.frames, got.score], [*labels, *starts, score])
        case ["ragged", "pt"]:
            return {path.name: load(weights_only=True)}
        case ["exported", "pt2"]:
            return {path.name: torch.export.load(path).module()(*new_batch)}
        case ["traced", "pt"]:
            return {path.name: torch.jit.load(path)(*new_batch)}
        case ["pyctcdecode"]:
            decoder = pyctcdecode.BeamSearchDecoderCTC.load_from_dir(path)
            return {"pyctcdecode folder": USES["pyctcdecode"](decoder)}
        case [_, "npz" | "safetensors"] if path.name.startswith("converted_"):
            return {f"{path.name} {name}": dense(it) for name, it in io.load(path).items()}
    return {}


def dense(value):
    if isinstance(value, Ragged):
        return np.concatenate([value.values.ravel(), *value.lod])
    if isinstance(value, nopad.RowSparse):
        return value.to_dense()
    return value if isinstance(value, np.ndarray) else value.toarray()


def leaves(name, value):
    """Each array, number and text in a result, by its path. A later release may add fields."""
    if isinstance(value, Ragged):
        parts = {"values": value.values, "lod": value.lod}
    elif hasattr(value, "_asdict") or dataclasses.is_dataclass(value):
        parts = value._asdict() if isinstance(value, tuple) else dataclasses.asdict(value)
    elif isinstance(value, list | tuple):
        parts = {"count": len(value), **dict(enumerate(value))}
    else:
        value = value.detach() if torch.is_tensor(value) else "None" if value is None else value
        return [(name, np.asarray(value))]
    return [leaf for key, part in parts.items() for leaf in leaves(f"{name}.{key}", part)]


def results(path):
    return [leaf for name, value in reopen(path).items() for leaf in leaves(name, value)]


def same(got, expected, slack=1e-5):
    got, expected = np.asarray(got), np.asarray(expected)
    if "U" in (got.dtype.kind, expected.dtype.kind) or 0 in (got.size, expected.size):
        return got.tolist() == expected.tolist()
    return got.shape == expected.shape and np.allclose(got, expected, atol=slack, equal_nan=True)
