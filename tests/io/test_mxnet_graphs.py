"""The direction and the initial state of a layer in an MXNet graph."""

import json

import numpy as np
import pytest
import torch

from nopad import Ragged, io
from nopad.io.mxnet import symbol

X = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype("f")


class Model:
    """A checkpoint in the making, with the weights of a torch layer."""

    def __init__(self, folder, layer):
        self.path, self.nodes, self.layer = folder / "model-0001.params", [], layer
        self.arrays = {
            f"own_{link}_{role}": getattr(layer, f"{role}_{ours}_l0").detach().numpy()
            for role in ("weight", "bias")
            for link, ours in [("i2h", "ih"), ("h2h", "hh")]
        }

    def node(self, op, *inputs, name=None, **attributes):
        name, links = name or f"n{len(self.nodes)}", [[*it, 0] for it in inputs]
        self.nodes.append({"op": op, "name": name, "inputs": links, "attrs": attributes})
        return len(self.nodes) - 1, 0

    def unroll(self, steps):
        node = self.node
        h, c, wx, wh, bx, bh = (node("null", name=it) for it in ("h", "c", *self.arrays))
        for x in steps:
            products = node("FullyConnected", x, wx, bx), node("FullyConnected", h, wh, bh)
            total = node("elemwise_add", *products)
            if isinstance(self.layer, torch.nn.RNN):
                h = node("Activation", total, act_type=self.layer.nonlinearity)
                continue
            gates, _ = node("SliceChannel", total, num_outputs=4)
            i, f, g, o = (node("tanh" if k == 2 else "sigmoid", (gates, k)) for k in range(4))
            c = node("elemwise_add", node("elemwise_mul", f, c), node("elemwise_mul", i, g))
            h = node("elemwise_mul", o, node("tanh", c))

    def split(self, data=None):
        steps, _ = self.node("SliceChannel", data or self.node("null", name="data"), num_outputs=5)
        return [(steps, t) for t in range(5)]

    def save(self, **more):
        self.path.with_name("model-symbol.json").write_text(json.dumps({"nodes": self.nodes}))
        with self.path.open("wb") as file:
            np.savez(file, **{f"arg:{name}": it for name, it in (self.arrays | more).items()})
        return self.path

    def check(self, rnn, order=slice(None)):
        expected = self.layer(torch.tensor(X[order].copy()))[0].detach().numpy()[order]
        np.testing.assert_allclose(rnn(Ragged.from_list([X]))[0].values, expected, atol=1e-5)


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path, torch.nn.LSTM(3, 4))


@pytest.mark.parametrize("stride", [1, -1])
@pytest.mark.parametrize("mode", ["lstm", "rnn_relu"])
@pytest.mark.parametrize("cut", ["split", "slices", "variables"])
def test_the_graph_tells_the_direction(tmp_path, cut, mode, stride):
    layer = torch.nn.LSTM(3, 4) if mode == "lstm" else torch.nn.RNN(3, 4, nonlinearity="relu")
    model = Model(tmp_path, layer)
    data = model.node("null", name="data")
    steps = {
        "split": model.split(data),
        "slices": [model.node("slice_axis", data, begin=t, end=t + 1) for t in range(5)],
        "variables": [model.node("null", name=f"t{t}_data") for t in range(5)],
    }
    model.unroll([model.node("Dropout", step) for step in steps[cut][::stride]])
    model.check(io.frozen_rnn(mode, model.save()), slice(None, None, stride))


@pytest.mark.parametrize("how", ["flipped", "shuffled"])
def test_an_unclear_direction_is_asked_for(model, how):
    if how == "flipped":
        model.unroll(model.split(model.node("reverse", model.node("null", name="data"), axis=1)))
    else:
        steps = model.split()
        model.unroll([steps[t] for t in (0, 2, 1, 3, 4)])
    with pytest.raises(ValueError, match="reverse=True"):
        io.frozen_rnn("lstm", model.save())
    model.check(io.frozen_rnn("lstm", model.path, reverse=False))


@pytest.mark.parametrize("state", ["h", "c"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_learnt_initial_state_is_not_dropped(model, is_fused, state):
    if is_fused:
        flat = np.concatenate([it.ravel() for it in model.arrays.values()])
        model.arrays = {"lstm_parameters": flat}
        inputs = [model.node("null", name=it) for it in ("data", "lstm_parameters", "h", "c")]
        inputs[2:] = [model.node("broadcast_axis", it) for it in inputs[2:]]
        model.node("RNN", *inputs, mode="lstm", num_layers=1, state_size=4)
    else:
        model.unroll(model.split())
    model.check(io.frozen_rnn("lstm", model.save(**{state: np.zeros((1, 4), "f")})))
    with pytest.raises(ValueError, match=rf"\['{state}'\].*ignore_state=True"):
        io.frozen_rnn("lstm", model.save(**{state: np.ones((1, 4), "f")}))
    model.check(io.frozen_rnn("lstm", model.path, ignore_state=True))


def test_weights_belong_to_the_graph_of_their_own_name_first(tmp_path):
    for name in "model-symbol.json", "model-2-symbol.json":
        (tmp_path / name).touch()
    assert symbol.find(tmp_path / "model-2.params").name == "model-2-symbol.json"
    assert symbol.find(tmp_path / "model-0002.params").name == "model-symbol.json"
