"""What `load`, `frozen_rnn` and `nopad convert` make of the files beside the weights."""

import copy
import json
import pickle
import re
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from nopad import Ragged
from nopad.cli import main
from nopad.io import FormatError, frozen_rnn, load, rnn_state_dict
from tests.compat.programs import program_bytes
from tests.conformance.models import assert_layer_is_right, assert_same, stored
from tests.conformance.recording import OURS
from tests.io.samples import FILES

MODELS, MORE = OURS / "models", OURS / "more_models"
BY_HAND = MODELS / "mx_unrolled_lstm/model-0001.params"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "path", ["matcher/model", "sentiment/model", "recogniser/model/__params__"]
)
def test_a_combined_file_gets_its_names(path):
    rows = json.loads((MODELS / "index.json").read_text())
    (row,) = [row for row in rows if path.startswith(row["folder"])]
    assert [*load(MODELS / path)] == row["parameters"]


def test_the_info_file_alone_gives_names_and_places(tmp_path):
    folder = shutil.copytree(MODELS / "paddle2_jit_lstm", tmp_path / "model")
    (folder / "model.pdmodel").unlink()
    path = folder / "model.pdiparams"
    assert_layer_is_right(frozen_rnn("lstm", path, prefix="encoder"), folder / "io.npz")
    (folder / "model.pdiparams.info").write_bytes(b"\x80\x02K\x01.")
    with pytest.raises(FormatError, match=r"pdiparams\.info: it is not a dict"):
        load(path)


def test_another_models_program_gives_no_names(tmp_path):
    shutil.copy(MODELS / "fluid_combined_gru/model/__params__", tmp_path)
    shutil.copy(MODELS / "fluid_combined_lstm/model/__model__", tmp_path)
    with pytest.raises(FormatError, match="different models"):
        load(tmp_path / "__params__")


@pytest.mark.parametrize("name", ["mx_unrolled_lstm", "mx_lstm_cell_same_names"])
def test_the_graph_tells_the_order_of_the_gates(name):
    rnn = frozen_rnn("lstm", str(MODELS / name / "model-0001.params"))
    assert_layer_is_right(rnn, MODELS / name / "io.npz")


def test_cells_with_unlike_gates_each_keep_their_own_order(tmp_path):
    folder = shutil.copytree(MORE / "mx_side_by_side", tmp_path / "model")
    path, graph_path = folder / "model-0001.params", folder / "model-symbol.json"
    graph = json.loads(graph_path.read_text())
    nodes = graph["nodes"]
    for node in nodes[[it["name"] for it in nodes].index("l1_h2h_weight") :]:
        if (
            node["op"] in ("sigmoid", "tanh")
            and nodes[node["inputs"][0][0]]["op"] == "SliceChannel"
        ):
            node["inputs"][0][1] = 3 - node["inputs"][0][1]  # from "igfo" to "ofgi"
    graph_path.write_text(json.dumps(graph))
    for cell, blocks in {"l0": [0, 2, 1, 3], "l1": [3, 1, 2, 0]}.items():
        expected = load(path)[f"arg:{cell}_i2h_bias"].reshape(4, -1)[blocks].ravel()
        np.testing.assert_array_equal(rnn_state_dict(path, prefix=cell)["bias_ih_l0"], expected)


@pytest.mark.parametrize("source", ["start", "x"])
def test_a_learnt_initial_state_is_not_dropped_in_silence(tmp_path, source):
    folder = shutil.copytree(MODELS / "fluid_gru_bias_renamed/model", tmp_path / "model")
    shutil.copy(folder / "gru_bias", folder / "start")
    (folder / "__model__").write_bytes(
        program_bytes(
            ("mul", {"X": "x", "Y": "fc_0.w_0"}, {"Out": "gates"}, {}),
            ("sequence_expand_as", {"X": source, "Y": "x"}, {"Out": "h"}, {}),
            ("gru", {"Input": "gates", "Weight": "gru_0.w_0", "H0": "h"}, {"Hidden": "y"}, {}),
        )
    )
    is_learnt = source == "start"
    with pytest.raises(ValueError, match=r"with \['start'\]") if is_learnt else nullcontext():
        frozen_rnn("gru", folder)
    frozen_rnn("gru", folder, ignore_state=True)


@pytest.mark.parametrize(
    ("before", "remedy"),
    [
        (("fill_constant_batch_size_like", {"Input": "x"}, {"Out": "h"}, {"value": 0.0}), None),
        (("fill_constant", {}, {"Out": "h"}, {"value": 0.5}), {"ignore_state": True}),
        (("scale", {"X": "x"}, {"Out": "h"}, {"bias": 1.0}), {"ignore_state": True}),
        (("sequence_reverse", {"X": "x"}, {"Y": "x"}, {}), {"reverse": True}),
    ],
)
def test_what_a_program_does_before_a_layer(tmp_path, before, remedy):
    folder = shutil.copytree(MODELS / "fluid_fc_without_bias/model", tmp_path / "model")
    (folder / "__model__").write_bytes(
        program_bytes(
            before,
            ("mul", {"X": "x", "Y": "fc_0.w_0"}, {"Out": "gates"}, {}),
            ("gru", {"Input": "gates", "Weight": "gru_0.w_0", "H0": "h"}, {"Hidden": "y"}, {}),
        )
    )
    with pytest.raises(ValueError, match=f"{next(iter(remedy))}=True") if remedy else nullcontext():
        frozen_rnn("gru", folder)
    frozen_rnn("gru", folder, **remedy or {})


def test_without_a_graph_the_order_is_asked_for():
    with pytest.raises(ValueError, match="gates='igfo'"):
        rnn_state_dict(dict(load(BY_HAND)))
    assert_layer_is_right(
        frozen_rnn("lstm", dict(load(BY_HAND)), gates="icfo"), BY_HAND.parent / "io.npz"
    )
    with pytest.raises(ValueError, match="the files say 'igfo'"):
        frozen_rnn("lstm", BY_HAND, gates="ifgo")


@pytest.mark.parametrize(
    "file", ["gluon_lstm.params", "gluon_lstm_export-0000.params", "nn_lstm.pdparams"]
)
def test_usual_layers_raise_no_doubt(file):
    assert repr(frozen_rnn("lstm", FILES / file)) == repr(
        frozen_rnn("lstm", {**load(FILES / file)})
    )


def test_the_dict_from_load_still_has_its_graph():
    arrays = load(BY_HAND).copy()
    assert_layer_is_right(frozen_rnn("lstm", arrays), BY_HAND.parent / "io.npz")
    rnn = frozen_rnn("gru", load(MODELS / "tagger/model"), prefix="low_bw")
    inputs, hidden = re.search(r"inputs=(\d+), hidden=(\d+).*reverse=True", repr(rnn)).groups()
    assert int(inputs) == 3 * int(hidden)  # the fc is folded in only if it is named


def test_copies_and_pickles_have_the_graph_while_it_is_there(tmp_path):
    arrays = load(shutil.copytree(MODELS / "tagger/model", tmp_path / "model"))
    for again in copy.copy(arrays), copy.deepcopy(arrays), pickle.loads(pickle.dumps(arrays)):
        assert "reverse=True" in repr(frozen_rnn("gru", again, prefix="low_bw"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(ValueError, match=r"is gone.*dict\(arrays\)"):
        frozen_rnn("gru", arrays, prefix="low_bw")


def test_a_cell_in_a_program_that_flips_is_asked_about(tmp_path):
    path = shutil.copy(MODELS / "paddle2_rnn_of_cell/model.pdparams", tmp_path)
    (tmp_path / "model.pdmodel").write_bytes(program_bytes(("flip", {"X": "x"}, {"Out": "y"}, {})))
    with pytest.raises(ValueError, match="reverse=True"):
        frozen_rnn("gru", path)
    rnn = frozen_rnn("gru", path, reverse=False)
    assert_layer_is_right(rnn, MODELS / "paddle2_rnn_of_cell/io.npz")


def test_gates_reorders_a_gru():
    arrays = load(MODELS / "paddle2_rnn_of_cell/model.pdparams")
    swapped = {name: np.concatenate([it[4:8], it[:4], it[8:]]) for name, it in arrays.items()}
    rnn = frozen_rnn("gru", swapped, gates="zrn")
    assert_layer_is_right(rnn, MODELS / "paddle2_rnn_of_cell/io.npz")


def test_a_program_gives_roles_options_and_the_fc():
    folder, file = MORE / "recurrences/model", MORE / "recurrences/io.npz"
    x = stored(file, "in_x")
    assert_same(frozen_rnn("lstm", folder, prefix="lstmp_0")(x)[0], stored(file, "out_6"))
    assert_same(frozen_rnn("gru", folder, prefix="gru_1")(x)[0], stored(file, "out_11"))
    with pytest.raises(ValueError, match=r"no single linear fc.*fc=False"):
        frozen_rnn("gru", folder, prefix="gru_2")
    assert_same(frozen_rnn("gru", folder, prefix="gru_2", fc=False)(x)[0], stored(file, "out_12"))
    weights = rnn_state_dict(MODELS / "tagger/model", prefix="low_bw")
    assert "needs reverse=True" in weights
    assert weights["weight_ih_l0"].shape[1] == load(MODELS / "tagger/model")["word_emb"].shape[1]


@pytest.mark.parametrize(
    ("name", "rename"),
    [
        ("fluid_gru_bias_renamed", {"gru_bias": "gru_0.b_0"}),
        ("fluid_fc_bias_renamed", {"fc_bias": "fc_0.b_0"}),
    ],
)
def test_a_bias_that_may_be_renamed_is_asked_about(name, rename):
    arrays = dict(load(MODELS / name / "model"))
    with pytest.raises(ValueError, match=re.escape(f"rename={rename}")):
        frozen_rnn("gru", arrays, fc="fc_0")
    rnn = frozen_rnn("gru", arrays, fc="fc_0", rename=rename)
    assert_layer_is_right(rnn, MODELS / name / "io.npz")
    frozen_rnn("gru", arrays, fc="fc_0", rename=dict.fromkeys(rename))


def test_no_array_is_dropped_unasked():
    arrays = load(FILES / "nn_gru.pdparams")
    with pytest.raises(ValueError, match=r"rename=\{'weight_ho_l0': None\}"):
        frozen_rnn("gru", more := arrays | {"weight_ho_l0": np.ones((4, 4))})
    frozen_rnn("gru", more, rename={"weight_ho_l0": None})
    with pytest.raises(ValueError, match=r"\['', 'decoder'\]. Choose one"):
        frozen_rnn("gru", more := arrays | load(MODELS / "gluon_gru_cell/model.params"))
    frozen_rnn("gru", more, prefix="")
    cell = load(MODELS / "gluon_lstm_cell/model.params")
    stack = {f"net.{at}.{name}": it for at in ("0", "1.base_cell") for name, it in cell.items()}
    with pytest.raises(ValueError, match=r"net\.1\.base_cell\.h2h_bias"):
        frozen_rnn("lstm", stack, prefix="net")


@pytest.mark.parametrize(
    ("name", "file", "mode", "layers"),
    [
        ("paddle2_jit_lstm", "model.pdiparams", "lstm", 2),
        ("paddle2_static_inference", "model.pdiparams", "lstm", 1),
        ("paddle2_static_gru", "model.pdparams", "gru", 2),
    ],
)
def test_numbered_cells_need_their_number_of_layers(name, file, mode, layers):
    arrays = dict(load(MODELS / name / file))
    with pytest.raises(ValueError, match=f"layers={layers}"):
        frozen_rnn(mode, arrays)
    assert_layer_is_right(frozen_rnn(mode, arrays, layers=layers), MODELS / name / "io.npz")
    with pytest.raises(ValueError, match="layers is 7"):
        frozen_rnn(mode, arrays, layers=7)


def test_cells_with_a_block_between_are_no_stack():
    cells = load(MODELS / "gluon_stacked_cells/model.params")
    apart = {name.replace("1.", "2."): it for name, it in cells.items()}
    with pytest.raises(ValueError, match="only dropout, pass layers=2"):
        frozen_rnn("gru", apart)
    assert_layer_is_right(frozen_rnn("gru", apart, layers=2), MODELS / "gluon_stacked_cells/io.npz")
    with pytest.raises(ValueError, match=r"\['1.weight'\]"):
        frozen_rnn("gru", apart | {"1.weight": np.eye(4)}, layers=2)
    frozen_rnn("gru", apart | {"1.weight": np.eye(4)}, prefix="2")


@pytest.mark.parametrize(
    ("path", "ahead", "back"),
    [
        (MORE / "mx_side_by_side/model-0001.params", "l0", "l1"),
        (MORE / "mx_unfused/model-0001.params", "enc_l0", "enc_r0"),
        (MODELS / "paddle2_birnn/model.pdparams", "encoder.cell_fw", "encoder.cell_bw"),
    ],
)
def test_one_direction_of_two_keeps_its_direction(path, ahead, back):
    assert "reverse" not in repr(frozen_rnn("lstm", path, prefix=ahead))
    assert "reverse=True" in repr(frozen_rnn("lstm", path, prefix=back))


def test_one_cell_of_a_stack():
    arrays = dict(load(MODELS / "paddle2_static_gru/model.pdparams"))
    file = MODELS / "paddle2_static_gru/io.npz"
    low, top = (frozen_rnn("gru", arrays, prefix=f"gru_cell_{k}") for k in (0, 1))
    assert_layer_is_right(lambda x: top(low(x)[0]), file)
    assert top(Ragged(np.ones((1, 4)), [0, 1]))[0].values.shape == (1, 4)


@pytest.mark.parametrize(
    ("mode", "path", "options", "message"),
    [
        ("lstm", BY_HAND, {"gates": "iffo"}, "gates must order"),
        ("lstm", BY_HAND, {"gates": "rzn"}, "4 gate blocks"),
        ("rnn_tanh", MORE / "mx_fused_relu/model-0001.params", {}, "graph says 'rnn_relu'"),
        ("lstm", MORE / "mx_side_by_side/model-0001.params", {}, "Choose one with prefix"),
        ("gru", MODELS / "fluid_combined_gru/model", {"gates": "rzn"}, "only one order"),
        ("gru", MODELS / "fluid_combined_gru/model", {"fc": "fc_1"}, "'fc_0.w_0' feeds"),
        ("gru", MODELS / "fluid_all_renamed/model", {}, "pass its path"),
    ],
)
def test_what_the_files_contradict(mode, path, options, message):
    with pytest.raises(ValueError, match=message):
        frozen_rnn(mode, path, **options)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ('"nodes"', "", FormatError, "not JSON"),
        ('"nodes"', '"edges"', FormatError, "no list of nodes"),
        ("[1, 0, 0]", "[99, 0, 0]", FormatError, "node 4 is damaged"),
        ('"state_size": "4"', '"state_size": "x"', FormatError, "lacks its weights, mode or sizes"),
        ('"state_size": "4"', '"state_size": "5"', ValueError, "different models"),
    ],
)
def test_bad_symbols(tmp_path, old, new, error, message):
    folder = shutil.copytree(MODELS / "mx_fused_gru", tmp_path / "model")
    graph = folder / "model-symbol.json"
    graph.write_text(graph.read_text().replace(old, new))
    with pytest.raises(error, match=message):
        frozen_rnn("gru", folder / "model-0001.params")


@pytest.mark.parametrize(
    ("path", "lines"),
    [
        ("tagger/model", ["feed words int64 (-1, 1) ragged, 1 level", "gru x4", "It runs"]),
        ("matcher/model/model", ["feed query", "feed title", "output ", "It runs"]),
        (
            "refuse_conv2d/model/__params__",
            ["It does not run: it needs operators that nopad lacks: conv2d."],
        ),
    ],
)
def test_a_program_is_listed(capsys, path, lines):
    assert main(["convert", str(MODELS / path), "--list"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert [line for line in lines if line not in printed] == []


def test_a_program_without_parameters_is_listed(tmp_path, capsys):
    (tmp_path / "__model__").write_bytes(program_bytes(("relu", {"X": "x"}, {"Out": "y"}, {})))
    assert main(["convert", str(tmp_path), "--list"]) == 0
    assert "Operators: relu x1\nIt runs" in capsys.readouterr().out


def test_two_programs_are_not_taken_for_none(tmp_path):
    folder = shutil.copytree(MODELS / "tagger/model", tmp_path / "model")
    shutil.copy((folder / "__model__").rename(folder / "main"), folder / "backup")
    for arrays in folder, load(folder):
        with pytest.raises(ValueError, match=r"\['backup', 'main'\].*Rename the right one"):
            rnn_state_dict(arrays, prefix="low_bw")
    (folder / "main").rename(folder / "__model__")
    assert "needs reverse=True" in rnn_state_dict(folder, prefix="low_bw")
