"""Layers from ONNX files give what ONNX Runtime gives, or are refused by name."""

import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nopad import Ragged, io, nn
from nopad.cli import main

X = np.random.default_rng(0).standard_normal((6, 2, 4)).astype("f")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]


def weights(kind="LSTM", directions=1, roles="WRB", tag=""):
    rng, rows = np.random.default_rng(len(tag)), GATES[kind] * 4
    shapes = {"W": (rows, 4), "R": (rows, 4), "B": (2 * rows,), "P": (12,)}
    return {it + tag: rng.uniform(-0.5, 0.5, (directions, *shapes[it])).astype("f") for it in roles}


def node(kind="LSTM", inputs=("X", "W", "R", "B"), output="Y", **attributes):
    return helper.make_node(kind, inputs, [output], hidden_size=4, **attributes)


def graph(nodes, arrays, inputs="X", output="Y"):
    ends = [helper.make_tensor_value_info(it, TensorProto.FLOAT, None) for it in (*inputs, output)]
    tensors = [numpy_helper.from_array(np.asarray(it), name) for name, it in arrays.items()]
    return helper.make_graph(nodes, "test", ends[:-1], ends[-1:], tensors)


@pytest.fixture
def save(tmp_path):
    def save(nodes, arrays, functions=(), **options):
        whole = graph(nodes, arrays)
        model = helper.make_model(whole, opset_imports=OPSETS, ir_version=9, functions=functions)
        onnx.save(model, tmp_path / "model.onnx", **options)
        return tmp_path / "model.onnx"

    return save


def reference(path):
    y = onnxruntime.InferenceSession(path).run(None, {"X": X})[0]
    return y.swapaxes(1, 2).reshape(6, 2, -1) if y.ndim == 4 else y


def check(rnn, expected, tolerance=1e-5):
    y, _ = rnn(Ragged.from_list(list(X.swapaxes(0, 1))))
    np.testing.assert_allclose(y.to_padded().swapaxes(0, 1), expected, atol=tolerance)


AFFINE = {"activation_alpha": [0.0, 1.0], "activation_beta": [0.0]}
NODES = [
    ("lstm", "WRBP", {"direction": "bidirectional"}),
    ("lstm", "WR", {"direction": "reverse"}),
    ("lstm", "WRB", {"activations": ["Sigmoid", "LeakyRelu", "Affine"], **AFFINE}),
    ("gru", "WRB", {}),
    ("gru", "WRB", {"linear_before_reset": 1, "activations": ["Sigmoid", "Relu"]}),
    ("rnn_relu", "WRB", {"direction": "bidirectional", "activations": ["Relu", "Relu"]}),
    ("rnn_tanh", "WRB", {"activations": ["Sigmoid"]}),
]


@pytest.mark.parametrize(("mode", "roles", "attributes"), NODES)
def test_a_node(save, mode, roles, attributes):
    kind = mode.partition("_")[0].upper()
    arrays = weights(kind, 1 + (attributes.get("direction") == "bidirectional"), roles)
    inputs = ["X", *roles[:3], *(["", "", "", "P"] if "P" in roles else [])]
    path = save([node(kind, inputs, **attributes)], arrays)
    assert io.load(path).keys() == arrays.keys()
    check(io.frozen_rnn(mode, io.load(path).copy()), reference(path))


def test_a_pickle_keeps_the_graph_and_so_does_one_of_release_0_1(save):
    path = save([node("GRU", direction="reverse")], weights("GRU"))
    own, released = pickle.dumps(io.load(path)), Path(__file__).with_name("onnx_gru_0.1.pickle")
    assert b"nopad.io." not in own
    for data in own, released.read_bytes():
        check(io.frozen_rnn("gru", pickle.loads(data)), reference(path))


@pytest.mark.parametrize(
    ("attributes", "named"),
    [
        ({"clip": 3.0}, "clip"),
        ({"input_forget": 1}, "input_forget"),
        ({"activations": ["HardSigmoid", "Tanh", "Tanh"]}, "HardSigmoid"),
        ({"activations": ["Sigmoid", "LeakyRelu", "Tanh"]}, "activation_alpha"),
        ({"activation_beta": [2.0]}, "activation_beta"),
        ({"direction": "bidirectional", "activations": ["Tanh"] * 5 + ["Relu"]}, "directions"),
        ({"direction": "bidirectional"}, "W of shape"),
    ],
)
def test_what_cannot_be_honoured_is_named(save, attributes, named):
    with pytest.raises(ValueError, match=named):
        io.frozen_rnn("lstm", save([node(**attributes)], weights()))


@pytest.mark.parametrize(
    ("kind", "attributes", "options"),
    [
        ("GRU", {}, {"reset_after": False}),
        ("LSTM", {"direction": "reverse"}, {"reverse": True}),
        ("RNN", {"activations": ["Sigmoid"]}, {"candidate_activation": "sigmoid"}),
    ],
)
def test_a_state_dict_loads_only_into_the_same_equations(save, kind, attributes, options):
    path = save([node(kind, **attributes)], weights(kind))
    saved = io.rnn_state_dict(path)
    for library in nn, torch.nn:
        with pytest.raises(RuntimeError, match=f"{next(iter(options))}="):
            getattr(library, kind)(4, 4).load_state_dict(saved)
    model = torch.nn.ModuleDict({"rnn": getattr(nn, kind)(4, 4, **options)})
    model.load_state_dict({f"rnn.{name}": it for name, it in saved.items()})
    check(model.rnn.freeze(), reference(path))


@pytest.mark.parametrize("lead", ["", "rnn."])
@pytest.mark.parametrize("form", [np.asarray, torch.as_tensor])
def test_a_state_dict_is_not_frozen_with_other_equations(save, lead, form):
    path = save([node("GRU")], weights("GRU"))
    saved = {lead + name: form(it) for name, it in io.rnn_state_dict(path).items()}
    with pytest.raises(ValueError, match=r"Pass reset_after=False\.$"):
        io.frozen_rnn("gru", saved)
    check(io.frozen_rnn("gru", saved, reset_after=False), reference(path))


def test_a_state_dict_of_torchs_equations_fits_no_others(save):
    saved = io.rnn_state_dict(save([node("RNN", activations=["Relu"])], weights("RNN")))
    torch.nn.RNN(4, 4, nonlinearity="relu").load_state_dict(saved)
    nn.RNN(4, 4, nonlinearity="relu").load_state_dict(saved)
    for other in nn.RNN(4, 4), nn.RNN(4, 4, nonlinearity="relu", reverse=True):
        with pytest.raises(RuntimeError, match="mode='rnn_relu'"):
            other.load_state_dict(saved, strict=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_stack_from_torch(tmp_path, kind, bidirectional, dynamic):
    module, path = (
        getattr(torch.nn, kind)(4, 5, 3, bidirectional=bidirectional),
        tmp_path / "m.onnx",
    )
    options = {"dynamic_axes": {"X": [0, 1]}, "do_constant_folding": False} if dynamic else {}
    torch.onnx.export(module, (torch.tensor(X),), path, input_names=["X"], dynamo=False, **options)
    check(io.frozen_rnn(kind.lower(), path), reference(path))
    torch.testing.assert_close(io.rnn_state_dict(path), dict(module.state_dict()))
    second = io.rnn_state_dict(path, prefix=f"/{kind}_1")
    assert torch.equal(second["weight_hh_l0"], module.weight_hh_l1)
    assert "weight_hh_l1" not in second


@pytest.mark.parametrize("join", ["Identity", "Relu", "Transpose"])
def test_only_a_plain_join_makes_a_stack(save, join):
    nodes = [
        node(output="y"),
        helper.make_node("Squeeze", ["y", "axis"], ["rows"]),
        helper.make_node(join, ["rows"], ["x"], **{"perm": [1, 0, 2]} if join[0] == "T" else {}),
        node(inputs=["x", "W2", "R2"]),
    ]
    path = save(nodes, weights() | weights(roles="WR", tag="2") | {"axis": [1]})
    if join == "Identity":
        check(io.frozen_rnn("lstm", path), reference(path))
    else:
        with pytest.raises(ValueError, match=r"'LSTM_0', 'LSTM_1'.*prefix="):
            io.frozen_rnn("lstm", path)


def test_nodes_in_branches_and_functions(save):
    body = helper.make_function("own", "Cell", [*"XWRB"], ["Y"], [node()], OPSETS[:1])
    call = helper.make_node("Cell", [*"XWRB"], ["y"], domain="own")
    branch = graph([call], weights(), "", "y")
    either = helper.make_node("If", ["flag"], ["Y"], then_branch=branch, else_branch=branch)
    path = save([either], {"flag": True}, [body])
    assert {"W", "W#2"} <= io.load(path).keys()
    check(io.frozen_rnn("lstm", path), reference(path))


def test_weights_that_nodes_compute(save):
    arrays = weights()
    half = numpy_helper.from_array(arrays.pop("W").astype("e"))
    arrays |= {"q": (arrays.pop("R") * 100).astype("b"), "scale": np.float32(0.01)}
    nodes = [
        helper.make_node("Constant", [], ["half"], value=half),
        helper.make_node("Cast", ["half"], ["W"], to=TensorProto.FLOAT),
        helper.make_node("DequantizeLinear", ["q", "scale"], ["R"]),
    ]
    path = save([*nodes, node()], arrays)
    check(io.frozen_rnn("lstm", path), reference(path))


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_other_float_types(save, dtype):
    expected = reference(save([node()], weights()))
    arrays = {k: it.astype(helper.tensor_dtype_to_np_dtype(dtype)) for k, it in weights().items()}
    check(io.frozen_rnn("lstm", save([node()], arrays)), expected, 1e-2)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_model_that_onnx_runtime_quantised(save, tmp_path, per_channel):
    from onnxruntime.quantization import quantize_dynamic

    path, small = (
        save([node(direction="bidirectional")], weights(directions=2)),
        tmp_path / "q.onnx",
    )
    quantize_dynamic(path, small, per_channel=per_channel)
    assert "DynamicQuantizeLSTM" in [it.op_type for it in onnx.load(small).graph.node]
    check(io.frozen_rnn("lstm", small), reference(path), 1e-2)


SUMS = ("ReduceSum", ["X", "axes"], ["sums"]), ("Mul", ["sums", "zero"], ["zeros"])
STATES = {
    "stored": [("Identity", ["learnt"], ["h"])],
    "expanded": [("Shape", ["X"], ["sizes"]), ("Expand", ["learnt", "sizes"], ["h"])],
    "added to zeros": [*SUMS, ("Add", ["zeros", "learnt"], ["h"])],
    "a function of zeros": [*SUMS, ("Sigmoid", ["zeros"], ["h"])],
    "zeros": [*SUMS, ("Identity", ["zeros"], ["h"])],
}


@pytest.mark.parametrize("how", STATES)
def test_an_initial_state_of_the_graph_is_not_dropped(save, how):
    nodes = [*(helper.make_node(*it) for it in STATES[how]), node(inputs=[*"XWRB", "", "h"])]
    arrays = {"learnt": np.ones((1, 1, 4), "f"), "axes": [0, 2], "zero": np.float32(0)}
    path = save(nodes, weights() | arrays)
    with nullcontext() if how == "zeros" else pytest.raises(ValueError, match="ignore_state=True"):
        io.frozen_rnn("lstm", path)
    io.frozen_rnn("lstm", path, ignore_state=True)


def test_a_state_that_is_made_of_the_steps_is_not_dropped(save):
    nodes = [
        helper.make_node("ReduceMean", ["X"], ["h"], axes=[0]),
        node(inputs=[*"XWRB", "", "h"]),
    ]
    with pytest.raises(ValueError, match=r"made with \['X'\].*ignore_state=True"):
        io.frozen_rnn("lstm", save(nodes, weights()))


FLIPS = {
    "Slice": ["last", "far", "axis", "last"],
    "ReverseSequence": ["lengths"],
    "Gather": ["order"],
}
FLIP_ARRAYS = {"last": [-1], "far": [-(2**62)], "axis": [0], "lengths": [6, 6], "one": [1]}


@pytest.mark.parametrize("kind", FLIPS)
def test_a_reversed_input_is_asked_about(save, kind):
    nodes = [helper.make_node(kind, ["X", *FLIPS[kind]], ["x"]), node(inputs=["x", *"WRB"])]
    path = save(nodes, weights() | FLIP_ARRAYS | {"order": [5, 4, 3, 2, 1, 0]})
    with pytest.raises(ValueError, match="reverse=True"):
        io.frozen_rnn("lstm", path)
    check(io.frozen_rnn("lstm", path, reverse=True), reference(path)[::-1])


@pytest.mark.parametrize("kind", ["Slice", "ReverseSequence"])
def test_a_node_between_two_reversals_runs_backwards(save, kind):
    nodes = [
        helper.make_node(kind, ["X", *FLIPS[kind]], ["x"]),
        node(inputs=["x", *"WRB"], output="y"),
        helper.make_node("Squeeze", ["y", "one"], ["rows"]),
        helper.make_node(kind, ["rows", *FLIPS[kind]], ["Y"]),
    ]
    path = save(nodes, weights() | FLIP_ARRAYS)
    check(io.frozen_rnn("lstm", path), reference(path))


@pytest.mark.parametrize("layout", ["download cache", "hard link", "model alone", "elsewhere"])
def test_external_data_behind_a_link(save, tmp_path, layout):
    expected = reference(save([node()], weights()))
    path = save([node()], weights(), save_as_external_data=True, location="w", size_threshold=0)
    (snapshot := tmp_path / "snapshot").mkdir()
    link = snapshot / "m.onnx"
    try:
        (tmp_path / "trial").symlink_to(path)
    except OSError:
        pytest.skip("Windows lets only some users make symbolic links")
    if layout in ("hard link", "elsewhere"):
        link.hardlink_to(path)
    else:
        link.symlink_to(path)
    if layout == "hard link":
        (snapshot / "w").hardlink_to(tmp_path / "w")
    elif layout != "model alone":
        (snapshot / "w").symlink_to((tmp_path / "w").rename(tmp_path / "blob"))
    refusal = pytest.raises(io.FormatError, match="outside the model's folder")
    with refusal if layout == "elsewhere" else nullcontext():
        check(io.frozen_rnn("lstm", link), expected)


def test_external_data_stays_in_the_folder(save, tmp_path):
    path = save([node()], weights(), save_as_external_data=True, location="w", size_threshold=0)
    check(io.frozen_rnn("lstm", path), reference(path))
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w"
    (inner := tmp_path / "inner").mkdir()
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(io.FormatError, match="outside the model's folder"):
        io.load(inner / "m.onnx")
    (tmp_path / "w").write_bytes(bytes(10))
    with pytest.raises(io.FormatError, match="truncated"):
        io.load(path)


def test_every_truncation_is_refused(save):
    path = save([node()], weights())
    whole = path.read_bytes()
    for size in range(len(whole) - OPSETS[1].ByteSize() - 2):  # nothing uses the last opset
        path.write_bytes(whole[:size])
        with pytest.raises(io.FormatError, match="truncated"):
            io.load(path)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_convert_keeps_the_arrays_but_builds_no_layer(save, capsys, suffix):
    path = save([node()], weights())
    main(["convert", str(path), str(out := path.with_suffix(suffix)), "--list"])
    assert "LSTM_0  lstm, inputs=4, hidden=4" in capsys.readouterr().out
    np.testing.assert_equal(dict(io.load(out)), weights())
    with pytest.raises(ValueError, match="converted from an ONNX file"):
        io.frozen_rnn("lstm", out)


def test_a_stack_with_the_batch_first(save):
    nodes = [
        node(output="y", layout=1),
        helper.make_node("Squeeze", ["y", "axis"], ["x"]),
        node(inputs=["x", "W2", "R2", "B2"], layout=1),
    ]
    path = save(nodes, weights() | weights(tag="2") | {"axis": [2]})
    # ONNX Runtime does not run this layout.
    (y,) = ReferenceEvaluator(str(path)).run(None, {"X": X.swapaxes(0, 1)})
    check(io.frozen_rnn("lstm", path), y[:, :, 0].swapaxes(0, 1))
