"""A small ONNX file takes little memory, whatever sizes it names."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from nopad import io

W = np.full((1, 64, 16), 0.01, np.float32)
HUGE = 2**27


@pytest.fixture
def build(tmp_path):
    def build(nodes, arrays, shape=None, functions=()):
        x, y = (helper.make_tensor_value_info(*it) for it in [("x", 1, shape), ("y", 1, None)])
        tensors = [numpy_helper.from_array(np.asarray(it), name) for name, it in arrays.items()]
        graph = helper.make_graph([helper.make_node(*it) for it in nodes], "m", [x], [y], tensors)
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(graph, opset_imports=opsets, functions=functions)
        onnx.save(model, tmp_path / "model.onnx")
        return io.frozen_rnn("lstm", tmp_path / "model.onnx")

    # The imports that it needs are not to be counted.
    build([("Identity", ["v"], ["w"]), ("LSTM", [*"xww"], ["y"])], {"v": W})
    tracemalloc.start()
    yield build
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 2**20


@pytest.mark.parametrize("steps", [16, 16_000])
def test_a_stack_does_not_cost_its_declared_input(build, steps):
    nodes = [("LSTM", [*"xww"], ["a"]), ("Reshape", ["a", "to"], ["b"]), ("LSTM", [*"bww"], ["y"])]
    assert "layers=2" in repr(build(nodes, {"w": W, "to": [steps, 256, 16]}, [steps, 256, 16]))
    assert "layers=1" in repr(build(nodes, {"w": W, "to": [256, steps, 16]}, [steps, 256, 16]))


def test_a_join_that_drops_late_steps_makes_no_stack(build):
    nodes = [("LSTM", [*"xww"], ["a"]), ("Squeeze", ["a", "one"], ["b"])]
    nodes += [("Slice", ["b", "zero", "end"], ["c"]), ("LSTM", [*"cww"], ["y"])]
    arrays = {"w": W, "zero": [0], "one": [1], "end": [100]}
    assert "layers=1" in repr(build(nodes, arrays, [16_000, 256, 16]))


@pytest.mark.parametrize(
    ("nodes", "arrays"),
    [
        ([("ConstantOfShape", ["n"], ["b"])], {"n": [1, HUGE]}),
        ([("Expand", ["w", "n"], ["b"])], {"n": [HUGE, 1, 1]}),
        ([("Tile", ["w", "n"], ["b"])], {"n": [HUGE, 1, 1]}),
        ([("Pad", ["w", "n"], ["b"])], {"n": [HUGE, 0, 0, 0, 0, 0]}),
        ([("Range", [*"ont"], ["b"])], {"o": 0, "n": HUGE, "t": 1}),
        ([("Add", [*"rc"], ["b"])], {"r": np.ones((1, 2**14)), "c": np.ones((2**14, 1))}),
        ([("MatMul", [*"cr"], ["b"])], {"r": np.ones((1, 2**14)), "c": np.ones((2**14, 1))}),
        ([("Add", [*"oo"], ["n"]), ("ConstantOfShape", ["n"], ["b"])], {"o": [HUGE]}),
    ],
    ids=lambda it: it[-1][0] if isinstance(it, list) else "",
)
def test_a_computed_weight_is_refused_before_it_is_made(build, nodes, arrays):
    with pytest.raises(ValueError, match="a file of this size may compute"):
        build([*nodes, ("LSTM", [*"xwwb"], ["y"])], {"w": W} | arrays)


def test_functions_that_double_are_refused(build):
    opsets, functions, kind = [helper.make_opsetid("", 17)], [], "Relu"
    for level in range(30):
        body = [helper.make_node(kind, [a], [b]) for a, b in ("ab", "bc")]
        functions.append(helper.make_function("", kind := f"F{level}", ["a"], ["c"], body, opsets))
    with pytest.raises(io.FormatError, match="its functions expand"):
        build([(kind, ["x"], ["y"])], {}, functions=functions)
