"""Small calls that between them reach every kernel. `warm` and `info --check` both run them."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nopad
from nopad.decoding import CTCDecoder, NgramModel, error_rate
from nopad.models.speech.extractor import Design, Extractor
from nopad.models.speech.network import Positions
from nopad.models.stack import NO_WINDOW, Recipe, Stack
from nopad.ngram import kenlm_checks, kenlm_words
from nopad.ops.rnn.api import recur
from nopad.ops.rnn.frozen import PRECISIONS
from nopad.ops.rnn.options import parse_options
from nopad.ops.rnn.shapes import Network
from nopad.ops.sequence.cpu.pool import MODES
from nopad.tensors.arrays import Array, HostArray, is_torch, namespace, to_torch
from nopad.tensors.ragged import Ragged
from nopad.tensors.shape import Shape
from nopad.tensors.sparse.csr import Csr
from nopad.tensors.sparse.formats import is_sparse, to_scipy

DTYPES = ("float32", "float64")
_LENGTHS = (5, 0, 8, 1, 3)
_WIDTH = 7


class Inputs:
    """Makes arguments, the same ones each time: tensors on `device`, or without one, NumPy's."""

    def __init__(self, dtype: str, device: str | None) -> None:
        self.leaves: list[Any] = []
        self._dtype, self._device = dtype, device
        self._rng = np.random.default_rng(0)

    def place(self, array: HostArray) -> Array:
        return array if self._device is None else to_torch(array).to(self._device)

    def floats(self, *shape: int) -> Any:
        array = self.place(self._rng.uniform(-1, 1, shape).astype(self._dtype))
        if is_torch(array):
            self.leaves.append(array.requires_grad_())
        return array

    def rows(self, width: int = _WIDTH) -> Ragged:
        return Ragged.from_lengths(self.floats(sum(_LENGTHS), width), _LENGTHS)

    def ids(self, low: int = 0, lengths: tuple[int, ...] = _LENGTHS) -> Ragged:
        values = self._rng.integers(low, _WIDTH, sum(lengths))
        return Ragged.from_lengths(self.place(values), lengths)

    def labels(self) -> Ragged:
        return self.ids(1, tuple(length // 2 for length in _LENGTHS))

    def chain(self) -> tuple[Array, Array, Array]:
        return self.floats(_WIDTH, _WIDTH), self.floats(_WIDTH), self.floats(_WIDTH)

    def csr(self, index_dtype: Any) -> Any:
        rows, columns = np.nonzero(self._rng.random((_WIDTH, _WIDTH)) < 0.4)
        indptr = np.searchsorted(rows, np.arange(_WIDTH + 1)).astype(index_dtype)
        csr = Csr(indptr, columns.astype(index_dtype), self.floats(len(rows)), (_WIDTH, _WIDTH))
        if self._device is None:
            return to_scipy(csr)
        from nopad.tensors.sparse.tensors import to_tensor

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return to_tensor(csr)


Sample = Callable[[Inputs], Any]


class Outcome(NamedTuple):
    results: list[HostArray]
    gradients: list[HostArray]  # of every float input; none for NumPy


def evaluate(sample: Sample, dtype: str, device: str | None = None) -> Outcome:
    """Run a sample forward and, given a torch device, backward."""
    inputs = Inputs(dtype, device)
    results = list(_arrays_in(sample(inputs)))
    gradients = []
    if live := [result for result in results if is_torch(result) and result.requires_grad]:
        upstream = [Inputs(dtype, device).floats(*result.shape).detach() for result in live]
        autograd = namespace(live[0]).autograd
        gradients = autograd.grad(live, inputs.leaves, upstream, materialize_grads=True)
    return Outcome(*([_on_host(x) for x in _arrays_in(part)] for part in (results, gradients)))


def _arrays_in(tree: Any) -> Iterator[Array]:
    if isinstance(tree, Ragged):
        yield from (tree.values, *tree.lod)
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from _arrays_in(item)
    elif tree is not None:
        yield nopad.to_format(tree, "dense") if is_sparse(tree) else tree


def _on_host(array: Any) -> HostArray:
    return array.numpy(force=True) if is_torch(array) else np.asarray(array)


def _in_numpy(x: Ragged) -> Ragged:
    return Ragged(_on_host(x.values), _on_host(x.offsets))


def _weights(make: Inputs, mode: str, projection: int = 0, **options: Any) -> dict[str, Array]:
    network = Network(parse_options("sample", mode, options), 1, 2, _WIDTH, 6, projection, True)
    return {name: make.floats(*shape) for name, shape in network.shapes().items()}


def _recurrent(make: Inputs, mode: str, projection: int = 0, **options: Any) -> Any:
    weights = _weights(make, mode, projection, **options)
    return recur("sample", mode, make.rows(), None, weights, **options)


def _frozen(make: Inputs) -> Any:
    x, weights = make.rows(), _weights(make, "lstm")
    for precision in PRECISIONS[1:]:  # for their kernels, which a GPU lacks
        nopad.FrozenRNN("lstm", weights, precision=precision)(_in_numpy(x))
    return nopad.FrozenRNN("lstm", weights).with_cells(x)


def _linear(make: Inputs) -> Any:
    x, weight = _in_numpy(make.rows()), make.floats(3, _WIDTH)
    results = [
        nopad.FrozenLinear(weight, precision=name, activation="gelu")(x) for name in PRECISIONS
    ]
    return results[0]


def _encoder(_: Inputs) -> Any:
    """Every architecture runs the same kernels."""
    rng, shape = np.random.default_rng(0), Shape("sample", "offsets", np.array([0, 3]), 3)
    recipe = Recipe(np.ones((3, 2, 4), np.float32), 3, 1e-5, 2, "gelu", [NO_WINDOW])

    def read(product: str, _layer: int) -> tuple[HostArray, HostArray]:
        units = 12 if product == "qkv" else 4
        return rng.random((units, 4), np.float32), np.zeros(units, np.float32)

    stacks = [Stack.of_weights(recipe, read, precision) for precision in PRECISIONS]
    results = [stack(rng.random((3, 4), np.float32), shape) for stack in stacks]
    return results[0]


def _recognizer(_: Inputs) -> Any:
    """The parts that a text encoder lacks."""
    rng, bias = np.random.default_rng(0), np.zeros(4, np.float32)
    design = Design([2, 2], [2, 2], 4, True, None, [None] * 3, 1e-5, "gelu")
    layers = [(rng.random((4, inputs, 2), np.float32), bias) for inputs in (1, 4)]
    extractors = [Extractor.of_weights(design, layers, precision) for precision in PRECISIONS]
    frames = [extractor([rng.random(12, np.float32)]) for extractor in extractors]
    return Positions(*layers[1], "gelu")(Ragged.from_list(frames[:1]))


def _module(make: Inputs) -> Any:
    """Unlike the other samples, it has several layers, and weights in cuDNN's own buffer."""
    x = make.rows()
    if not is_torch(x.values):
        return None
    module = nopad.nn.LSTM(_WIDTH, 6, 2, bidirectional=True).to(x.values.device, x.values.dtype)
    for parameter in module.parameters():
        parameter.data.copy_(make.floats(*parameter.shape).detach())
        make.leaves[-1] = parameter
    return module(x)


def _stream(make: Inputs) -> Any:
    stream = nopad.CTCStream(beam=4)
    stream.feed(make.floats(5, _WIDTH))
    return stream.hypotheses()


def _language_model() -> NgramModel:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.arpa")
        path.write_text("\\data\\\nngram 1=2\n\\1-grams:\n-0.2 a\n-0.5 </s>\n\\end\\\n")
        return NgramModel.load(path)


def _ngram_scores(_: Inputs) -> Any:
    model = _language_model()
    # A binary file's checks take the same types, so they need no such file to compile.
    kenlm_words.hash_words(np.zeros(1, np.uint8), np.array([0, 1]), np.empty(1, np.int64))
    kenlm_checks.check_ngrams(model._ngrams, [2])
    return model.scores("a b")


def _decoder(make: Inputs) -> Any:
    decoder = CTCDecoder(["", *"|abcd", "ab"], lm=_language_model(), lm_unit="word", beam=4)
    logits, stream = make.rows(), decoder.stream(hotwords=["ab"])
    stream.feed(logits.values)
    stream.take_settled()
    aligned = decoder.align(logits, ["ab"] * len(logits))
    return np.array([decoder(logits)[0][0].score, stream.hypotheses()[0].score, aligned[0].score])


def _take(make: Inputs) -> Any:
    ids = make.ids()
    return (
        [nopad.take(make.floats(_WIDTH, 3), ids, sparse_grad=sparse) for sparse in (False, True)],
        nopad.take(make.floats(3, _WIDTH), ids.values, axis=1),
        [nopad.take(make.place(np.arange(_WIDTH, dtype=f"i{size}")), ids) for size in (1, 2, 4, 8)],
    )


def _bags(make: Inputs) -> Any:
    ids, weights = make.ids(), make.floats(sum(_LENGTHS))
    return [
        nopad.embedding_bag(make.floats(_WIDTH, 3), ids, mode, **options)
        for mode, options in [
            ("sum", {"weights": weights}),
            ("mean", {"padding_idx": 0, "sparse_grad": True}),
            ("max", {}),
        ]
    ]


def _for_each_index_dtype(sample: Callable[[Inputs, Any], Any]) -> Sample:
    return lambda make: [sample(make, dtype) for dtype in (np.int32, np.int64)]


def _sparse_by_dense(make: Inputs, index_dtype: Any) -> Any:
    def product(**options: Any) -> Any:
        return nopad.dot(make.csr(index_dtype), make.floats(_WIDTH, 3), **options)

    return (
        product(),
        product(sparse_grad=True),
        product(transpose_a=True),
        product(transpose_a=True, out_format="row_sparse"),
        product(out_format="csr"),
    )


def _dense_by_sparse(make: Inputs, index_dtype: Any) -> Any:
    def product(**options: Any) -> Any:
        return nopad.dot(make.floats(3, _WIDTH), make.csr(index_dtype), **options)

    return product(), product(transpose_b=True), product(out_format="csr")


def _sparse_by_sparse(make: Inputs, index_dtype: Any) -> Any:
    return [
        nopad.dot(make.csr(index_dtype), make.csr(index_dtype), transpose_a=a, transpose_b=b)
        for a in (False, True)
        for b in (False, True)
    ]


def _formats(make: Inputs, index_dtype: Any) -> Any:
    rows = nopad.to_format(make.csr(index_dtype), "row_sparse")
    return rows, nopad.to_format(rows, "csr"), nopad.to_format(make.floats(3, 2), "csr")


def _split_and_merge(make: Inputs) -> Any:
    mask = np.arange(len(_LENGTHS)) % 2 == 0
    parts = nopad.sequence_split(make.rows(), mask)
    return parts, nopad.sequence_merge(*parts, mask)


def _attention(make: Inputs) -> Any:
    q, k, v = (Ragged.from_lengths(make.floats(sum(_LENGTHS), 2, _WIDTH), _LENGTHS) for _ in "qkv")
    return nopad.attention(q, k, v), nopad.attention(q, k, v, causal=True, window=2)


def _convolution(make: Inputs) -> Any:
    return [
        nopad.sequence_conv(make.rows(), make.floats(*shape), make.floats(shape[0]), **options)
        for shape, options in [
            ((4, _WIDTH, 3), {"padding": 1}),
            ((_WIDTH, 1, 2), {"groups": _WIDTH}),
        ]
    ]


def _transducer(make: Inputs) -> Any:
    labels, lengths = make.labels(), [length // 2 + 1 for length in _LENGTHS]
    predicted = Ragged.from_lengths(make.floats(sum(lengths), 3), lengths)
    joiner = make.floats(_WIDTH, 3), make.floats(_WIDTH)
    return nopad.transducer_loss(make.rows(3), predicted, labels, *joiner)


def _rnnt(make: Inputs) -> Any:
    rows = np.repeat([length // 2 + 1 for length in _LENGTHS], _LENGTHS)
    levels = (np.cumsum([0, *lengths]) for lengths in (_LENGTHS, rows))
    return nopad.rnnt_loss(Ragged(make.floats(rows.sum(), _WIDTH), *levels), make.labels())


def _steps(make: Inputs) -> Any:
    table = nopad.rank_table(x := make.rows())
    steps = nopad.to_steps(x, table)
    return steps, nopad.from_steps(steps, table)


FAMILIES: dict[str, dict[str, Sample]] = {
    "rnn": {
        "LSTM": partial(_recurrent, mode="lstm"),
        "LSTM, peepholes": partial(_recurrent, mode="lstm", projection=3, peepholes=True),
        "GRU": partial(_recurrent, mode="gru"),
        "GRU, reset before": partial(_recurrent, mode="gru", reset_after=False),
        "RNN": partial(_recurrent, mode="rnn_tanh"),
        "FrozenRNN": _frozen,
        "nn.LSTM": _module,
    },
    "ctc": {
        "ctc_loss": lambda make: nopad.ctc_loss(make.rows(), make.labels()),
        "ctc_align": lambda make: nopad.ctc_align(make.rows(), make.labels()),
        "ctc_greedy_decode": lambda make: nopad.ctc_greedy_decode(make.rows()),
        "ctc_beam_search": lambda make: nopad.ctc_beam_search(make.rows(), beam=4, n_best=2),
        "CTCStream": _stream,
        "edit_distance": lambda make: nopad.edit_distance(make.ids(), make.labels()),
    },
    "transducer": {"transducer_loss": _transducer, "rnnt_loss": _rnnt},
    "decoding": {
        "NgramModel": _ngram_scores,
        "CTCDecoder": _decoder,
        "error_rate": lambda _: np.array(error_rate("a b", "a c").rate),
    },
    "crf": {
        "crf_loss": lambda make: nopad.crf_loss(make.rows(), make.ids(), *make.chain()),
        "crf_loss, unknown tags": lambda make: nopad.crf_loss(
            make.rows(), make.ids(-1), *make.chain(), unknown_tag=-1
        ),
        "crf_marginals": lambda make: nopad.crf_marginals(make.rows(), *make.chain()),
        "crf_decode": lambda make: nopad.crf_decode(make.rows(), *make.chain()),
        "crf_nbest": lambda make: nopad.crf_nbest(make.rows(), *make.chain(), n_best=2),
    },
    "attention": {"attention": _attention},
    "models": {"FrozenLinear": _linear, "Encoder": _encoder, "Recognizer": _recognizer},
    "conv": {"sequence_conv": _convolution},
    "take": {
        "take": _take,
        "embedding_bag": _bags,
        "take, CSR": _for_each_index_dtype(
            lambda make, dtype: nopad.take(make.csr(dtype), make.ids().values)
        ),
    },
    "dot": {
        "dot, CSR x dense": _for_each_index_dtype(_sparse_by_dense),
        "dot, dense x CSR": _for_each_index_dtype(_dense_by_sparse),
        "dot, CSR x CSR": _for_each_index_dtype(_sparse_by_sparse),
        "to_format": _for_each_index_dtype(_formats),
    },
    "sequence": {
        "sequence_pool": lambda make: [nopad.sequence_pool(make.rows(), mode) for mode in MODES],
        "sequence_softmax": lambda make: [nopad.sequence_softmax(make.rows(n)) for n in (1, 3)],
        "cumsum": lambda make: make.rows().cumsum(1),
        "sequence_reverse": lambda make: nopad.sequence_reverse(make.rows()),
        "sequence_expand": lambda make: nopad.sequence_expand(make.rows(), make.labels()),
        "sequence_concat": lambda make: nopad.sequence_concat([make.rows(), make.rows()]),
        "sequence_split, sequence_merge": _split_and_merge,
        "to_steps, from_steps": _steps,
        "broadcast_tensors": lambda make: nopad.broadcast_tensors(
            make.floats(3, 1), make.floats(2)
        ),
    },
}
