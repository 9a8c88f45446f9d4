"""Loading and calling saved programs. Their results are compared in the conformance tests."""

import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.compat.paddle import InferenceModel, load_inference_model
from nopad.compat.paddle.inference import recurrence
from nopad.io import FormatError
from tests.compat.programs import program_bytes
from tests.conformance.models import assert_same, stored
from tests.conformance.recording import OURS

MODELS = OURS / "models"
TAGGER = MODELS / "tagger/model"
WORDS, TAGS = (stored(MODELS / "tagger/io.npz", name) for name in ("in_words", "out_0"))
X_TO_Y = {"X": "x"}, {"Out": "y"}


@pytest.fixture
def layers_built(monkeypatch):
    built, real = [], nopad.FrozenRNN

    def build(mode, weights, **options):
        built.append(real(mode, weights, **options))
        return built[-1]

    monkeypatch.setattr(nopad, "FrozenRNN", build)
    return built


@pytest.mark.parametrize("limit", [0, 2**20])
def test_a_tagger_becomes_one_recurrent_call(monkeypatch, layers_built, limit):
    monkeypatch.setattr(recurrence, "LARGEST_PROJECTED_BYTES", limit)
    assert_same(load_inference_model(TAGGER)(WORDS)[0], TAGS)
    (rnn,) = [repr(it) for it in layers_built if "gru" in repr(it)]
    assert "layers=2, directions=2" in rnn
    assert ("preprojected" in rnn) == bool(limit)


def test_precision_reaches_the_layers_and_pickles(layers_built):
    model = load_inference_model(TAGGER, precision="bfloat16")
    copy = pickle.loads(pickle.dumps(model))
    assert "precision='bfloat16'" in repr(layers_built[-1])
    assert_same(copy(WORDS)[0], model(WORDS)[0])
    assert b"nopad.compat.paddle.inference" not in pickle.dumps(model)
    with pytest.raises(ValueError, match="precision must be one of"):
        load_inference_model(MODELS / "matcher/model", precision="half")


@pytest.mark.parametrize(("precision", "error"), [("full", 1e-6), ("int8", 0.03)])
@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "expected"),
    [
        ("mul", {"X": "x", "Y": "w"}, {}, lambda x, w, b: x @ w),
        (
            "fc",
            {"Input": "x", "W": "w", "Bias": "b"},
            {"activation_type": "relu"},
            lambda x, w, b: np.maximum(x @ w + b, 0),
        ),
        ("matmul", {"X": "x", "Y": "w"}, {"alpha": 2.0}, lambda x, w, b: 2 * x @ w),
        ("matmul_v2", {"X": "x", "Y": "w"}, {"trans_y": True}, lambda x, w, b: x @ w.T),
        ("matmul_v2", {"X": "x", "Y": "b"}, {}, lambda x, w, b: x @ b),
    ],
)
def test_a_product_does_not_depend_on_the_batch(
    kind, inputs, attributes, expected, precision, error, rng
):
    x, w, b = (rng.standard_normal(shape, np.float32) for shape in ((44, 128), (128, 128), 128))
    data = program_bytes((kind, inputs, {"Out": "y"}, attributes), parameters=["w", "b"])
    model = InferenceModel(data, {"w": w, "b": b}, precision=precision)
    batch, exact = Ragged.from_lengths(x, [1, 3, 40]), expected(x.astype(float), w, b)
    y = model(batch)[0].values
    assert error / 100 < abs(y - exact).max() / abs(exact).max() < error
    alone = [model(batch[at : at + 1])[0].values for at in range(3)]
    np.testing.assert_array_equal(np.concatenate(alone), y)


def test_a_precision_that_nothing_takes_is_refused(tmp_path):
    (tmp_path / "__model__").write_bytes(program_bytes(("relu", *X_TO_Y, {})))
    with pytest.raises(ValueError, match="precision='int8' would have no effect"):
        load_inference_model(tmp_path, precision="int8")


@pytest.mark.parametrize(
    "path", ["matcher/model", "matcher/model/model", "matcher/model/params", "recogniser/model"]
)
def test_the_file_names_may_be_left_out(path):
    model, file = load_inference_model(MODELS / path), MODELS / path.split("/")[0] / "io.npz"
    feeds = [stored(file, f"in_{name}") for name in model.feed_names]
    assert_same(model(*feeds)[0], stored(file, "out_0"))


def test_feeds_of_any_integer_kind_and_from_threads():
    model, ids = load_inference_model(TAGGER), WORDS.values
    forms = ids[:, 0], ids.astype("uint8"), ids.tolist(), torch.tensor(ids), ids.repeat(2, 1)[:, :1]
    with ThreadPoolExecutor(2) as pool:
        for tags, _ in pool.map(model, [WORDS.with_values(form) for form in forms]):
            assert_same(tags, TAGS)


@pytest.mark.parametrize("name", ["tagger", "sentiment", "text_cnn", "recogniser", "matcher"])
def test_empty_sequences_and_batches(name):
    model, file = load_inference_model(MODELS / name / "model"), MODELS / name / "io.npz"
    feeds = [stored(file, f"in_{feed}") for feed in model.feed_names]
    assert len(model(*[feed[:0] for feed in feeds])[0]) == 0
    padded = model(*[feed.with_lod([0, *feed.offsets]) for feed in feeds])[0]
    assert_same(padded[1:], stored(file, "out_0"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model(), TypeError, r"the feeds are \['words'\]"),
        (lambda model: model(WORDS, words=WORDS), TypeError, "Pass each once"),
        (lambda model: model(text=WORDS), TypeError, r"\['text'\] by name"),
        (lambda model: model(WORDS.values), TypeError, "must be a Ragged"),
        (lambda model: model(Ragged([0.5], [0, 1])), TypeError, "'words' must hold integers"),
        (lambda model: model(Ragged([-1], [0, 1])), IndexError, "lookup_table of .*is -1"),
        (lambda model: model(Ragged([999], [0, 1])), IndexError, "is 999"),
        (lambda model: model(Ragged([[1, 2]], [0, 1])), ValueError, r"shape \(1, 2\)"),
    ],
)
def test_bad_feeds(call, error, message):
    with pytest.raises(error, match=message):
        call(load_inference_model(TAGGER))


def test_everything_that_is_lacking_is_named_at_once():
    data = program_bytes(
        ("conv2d", *X_TO_Y, {}),
        ("py_func", *X_TO_Y, {}),
        ("sequence_pool", *X_TO_Y, {"pooltype": "MEDIAN"}),
        ("relu", *X_TO_Y, {"sharpness": 2.0, "switched_off": False, "use_cudnn": True}),
        ("scale", {"X": "x", "ScaleTensor": "x"}, {"Out": "y"}, {"bias": "one"}),
        ("elementwise_mod", {"X": "x", "Y": "x"}, {"Out": "y"}, {}),
        ("clip", {}, {"Out": "y"}, {"min": 0.0}),
        ("dropout", {"X": "x"}, {"Mask": "y"}, {}),
        version=2_006_002,
    )
    with pytest.raises(FormatError) as caught:
        InferenceModel(data, {})
    assert str(caught.value).partition("lacks: ")[2].rstrip(".").split("; ") == [
        "clip without max",
        "clip without the input X",
        "conv2d",
        "dropout with the output Mask",
        "elementwise_mod of Paddle 2",
        "py_func",
        "relu with sharpness=2.0",
        "scale with bias='one'",
        "scale with the input ScaleTensor",
        "sequence_pool with pooltype='MEDIAN'",
    ]


def test_a_reused_name_keeps_each_of_its_values():
    data = program_bytes(
        ("scale", *X_TO_Y, {"scale": 2.0}),
        ("scale", {"X": "x"}, {"Out": "x"}, {"bias": 1.0}),
        ("elementwise_mul", {"X": "x", "Y": "y"}, {"Out": "y"}, {}),
    )
    assert InferenceModel(data, {})(np.array([3.0]))[0].tolist() == [24.0]


def test_results_share_no_memory_with_feeds_or_parameters():
    x = np.ones(2)
    assert not np.shares_memory(InferenceModel(program_bytes(fetch="x"), {})(x)[0], x)
    model = InferenceModel(program_bytes(feeds=(), parameters=["y"]), {"y": x})
    model()[0].fill(5)
    assert model()[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no operators"),
        (b"not a program", "truncated or damaged"),
        (program_bytes(fetch=None), "fetches nothing"),
        (program_bytes(), "reads 'y', which nothing gives"),
        (program_bytes(parameters=["y"]), r"lacks the files of the parameters \['y'\]"),
        (program_bytes(fetch="../y", parameters=["../y"]), "outside the folder"),
    ],
)
def test_bad_programs(tmp_path, data, message):
    (tmp_path / "__model__").write_bytes(data)
    with pytest.raises(FormatError, match=message):
        load_inference_model(tmp_path)


def test_files_that_do_not_belong_together(tmp_path):
    folder = shutil.copytree(TAGGER, tmp_path / "tagger")
    shutil.copy(folder / "crfw", folder / "word_emb")
    with pytest.raises(FormatError, match=r"'word_emb' is float32 .* but its program declares"):
        load_inference_model(folder)
    with pytest.raises(FormatError, match="different models"):
        load_inference_model(folder, None, MODELS / "sentiment/model/__params__")
    with pytest.raises(FileNotFoundError, match="no __model__"):
        load_inference_model(tmp_path)


@pytest.mark.parametrize("name", ["models/sentiment", "models/recogniser", "more_models/sequences"])
def test_a_damaged_program_is_refused_or_loads(tmp_path, rng, name):
    folder = shutil.copytree(OURS / name / "model", tmp_path / "model")
    good, refusals = (folder / "__model__").read_bytes(), 0
    for trial in range(150):
        at = rng.integers(len(good))
        rest = bytes([good[at] ^ 1 << trial % 8]) + good[at + 1 :] if trial % 10 else b""
        (folder / "__model__").write_bytes(good[:at] + rest)
        try:
            load_inference_model(folder)
        except FormatError:
            refusals += 1
    assert refusals > 30


def test_it_needs_no_torch_and_names_its_extra(run_python):
    code = f"""
import sys
sys.modules["torch"] = sys.modules["google"] = None
import nopad
try:
    nopad.compat.paddle.load_inference_model({str(TAGGER)!r})
except ModuleNotFoundError as error:
    print(error)
print(len(nopad.io.load({str(TAGGER)!r})))
print(len(nopad.io.load({str(MODELS / "paddle2_jit_gru/model.pdiparams")!r})))
del sys.modules["google"]
print(nopad.compat.paddle.load_inference_model({str(TAGGER)!r})(nopad.Ragged([1], [0, 1])))
"""
    complaint, files, from_info, tags = run_python("-c", code).splitlines()
    assert "needs protobuf: install nopad with its 'paddle' extra" in complaint
    assert (files, from_info, tags[:19]) == ("20", "4", "[Ragged(int64[1, 1]")


def test_the_cosine_of_a_vanishing_row_is_paddles():
    data = program_bytes(("cos_sim", {"X": "x", "Y": "v"}, {"Out": "y"}, {}), feeds=("x", "v"))
    x = np.array([[0, 0], [1e-5, 0], [3, 4]], "f")
    (y,) = InferenceModel(data, {})(x, np.array([[1, 0]], "f"))
    np.testing.assert_allclose(y, [[0], [0.1], [0.6]], rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "attributes", "x", "expected"),
    [
        ("erf", {}, [0.0, 1.0], [0.0, 0.8427008]),
        ("fill_any_like", {"value": 2.0}, [5, 6], [2, 2]),
        ("fill_any_like", {"value": 2.5, "dtype": 6}, [5], [2.5]),
        ("softmax", {}, np.ones((2, 0)), np.ones((2, 0))),
        ("log_softmax", {}, np.ones((2, 0)), np.ones((2, 0))),
        ("mean", {}, np.ones(0), [np.nan]),
        ("reduce_mean", {}, np.ones((0, 2)), [np.nan, np.nan]),
    ],
)
def test_one_operator(kind, attributes, x, expected):
    (y,) = InferenceModel(program_bytes((kind, *X_TO_Y, attributes)), {})(np.array(x))
    np.testing.assert_allclose(y, np.array(expected), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (("fill_constant", {}, {"Out": "y"}, {"str_value": "9" * 30, "dtype": 3}), "too large"),
        (("fetch", {"X": "x"}, {"Out": "y"}, {"col": 1}), "reads 'y', which nothing gives"),
    ],
)
def test_an_impossible_operation_is_refused_at_load(operation, message):
    with pytest.raises(FormatError, match=message):
        InferenceModel(program_bytes(operation), {})


HUGE = 2**27


@pytest.mark.parametrize(
    "operation",
    [
        ("elementwise_add", {"X": "x", "Y": "x"}, {"Out": "y"}, {"axis": HUGE}),
        ("fill_constant", {}, {"Out": "y"}, {"shape": [HUGE]}),
        ("fill_constant_batch_size_like", {"Input": "x"}, {"Out": "y"}, {"shape": [1, HUGE]}),
        ("assign_value", {}, {"Out": "y"}, {"shape": [0, HUGE], "dtype": 5}),
        ("expand", *X_TO_Y, {"expand_times": [1, HUGE]}),
        ("one_hot", *X_TO_Y, {"depth": HUGE}),
        ("split", *X_TO_Y, {"num": HUGE}),
        ("sequence_enumerate", *X_TO_Y, {"win_size": HUGE}),
        ("sequence_mask", {"X": "x"}, {"Y": "y"}, {"maxlen": HUGE, "out_dtype": 5}),
        ("sequence_pad", {"X": "x", "PadValue": "x"}, {"Out": "y"}, {"padded_length": HUGE}),
    ],
    ids=lambda operation: operation[0],
)
def test_a_damaged_size_is_refused_before_it_takes_memory(operation):
    x = Ragged(np.zeros((1, 1), np.int64), [0, 1])
    InferenceModel(program_bytes(fetch="x"), {})(x)  # its imports are not to be counted
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"limit|does not fit"):
        InferenceModel(program_bytes(operation), {})(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_max_values_moves_the_limit():
    data, x = program_bytes(("one_hot_v2", *X_TO_Y, {"depth": 2**22, "dtype": 0})), np.arange(2)
    with pytest.raises(ValueError, match="larger max_values"):
        InferenceModel(data, {})(x)
    model = pickle.loads(pickle.dumps(InferenceModel(data, {}, max_values=2**23)))
    assert model(x)[0].sum() == 2
