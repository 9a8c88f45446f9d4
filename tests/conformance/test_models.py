"""Old models give their framework's results, or a clear refusal, never other results."""

import pytest

import nopad.io
from nopad.compat import paddle
from tests.conformance.models import ROWS, assert_layer_is_right, assert_same, stored


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row["folder"])


PROGRAMS = [row for row in ROWS if row["kind"] == "program"]
LAYERS = [row for row in ROWS if row["kind"] == "weights"]


@each([row for row in PROGRAMS if not row["refuse"]])
def test_a_program_runs_whole(row):
    model = paddle.load_inference_model(row["path"], **row["load"])
    outputs = model(**{name: stored(row["io"], f"in_{name}") for name in row["feeds"]})
    assert len(outputs) == row["outputs"]
    for i, output in enumerate(outputs):
        assert_same(output, stored(row["io"], f"out_{i}"), f"output {i}")


@each([row for row in PROGRAMS if row["refuse"]])
def test_a_program_names_the_operator_that_it_lacks(row):
    with pytest.raises(ValueError, match=row["refuse"]):
        paddle.load_inference_model(row["path"], **row["load"])


@pytest.mark.filterwarnings("error::UserWarning")
@each([row for row in LAYERS if row["topic"] != "renamed" or (row["path"] / "__model__").exists()])
def test_a_layer_opens_from_its_own_files(row):
    gates = {"gates": row["layer"]["gates"]} if row["topic"] == "gate_order" else {}
    assert_layer_is_right(
        nopad.io.frozen_rnn(arrays=row["path"], **row["load"], **gates), row["io"]
    )


@each(LAYERS)
def test_a_layer_without_its_graph_is_right_or_refused(row):
    try:
        rnn = nopad.io.frozen_rnn(arrays=dict(nopad.io.load(row["path"])), **row["load"])
    except ValueError:
        return
    assert_layer_is_right(rnn, row["io"])
