import numpy as np
import pytest
import torch

from nopad import Ragged
from nopad.io import frozen_rnn, load, rnn_state_dict
from tests.io.samples import FILES, recorded


@pytest.mark.parametrize("mode", ["lstm", "gru"])
@pytest.mark.parametrize(
    "file", ["gluon_%s.params", "gluon_%s_export-0000.params", "nn_%s.pdparams"]
)
def test_loaded_layers_give_the_recorded_output(mode, file):
    origin, arrays = file.partition("_")[0], load(FILES / (file % mode))
    case = recorded("mx_files" if origin == "gluon" else "pd_pdparams", f"{origin}_{mode}")
    axes = (1, 0, 2) if (origin, mode) == ("gluon", "lstm") else (0, 1, 2)
    x, expected = case["data"].transpose(axes), case["out"].transpose(axes)
    y, _ = frozen_rnn(mode, arrays)(Ragged.from_list(x))
    np.testing.assert_allclose(y.to_padded(), expected, atol=2e-5)
    module = torch.nn.LSTM(3, 4, 2, bidirectional=True) if mode == "lstm" else torch.nn.GRU(3, 4)
    module.load_state_dict(rnn_state_dict(arrays))
    np.testing.assert_allclose(module(torch.tensor(x[0]))[0].detach(), expected[0], atol=2e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def fluid_lstmp(rows, weight, bias, projection):
    h, c = np.zeros(len(weight)), np.zeros(len(projection))
    own_bias, (peep_i, peep_f, peep_o) = bias[0, : weight.shape[1]], bias.reshape(7, -1)[4:]
    for row in rows:
        g, i, f, o = np.split(row + h @ weight + own_bias, 4)
        c = np.tanh(g) * sigmoid(i + peep_i * c) + c * sigmoid(f + peep_f * c)
        h = np.tanh((sigmoid(o + peep_o * c) * np.tanh(c)) @ projection)
        yield h


def fluid_gru(rows, weight, bias):
    size = len(weight)
    h, (gates, candidate) = np.zeros(size), np.split(weight.ravel(), [2 * size * size])
    for row in rows + bias:
        u, r = np.split(sigmoid(row[: 2 * size] + h @ gates.reshape(size, -1)), 2)
        h = (1 - u) * h + u * np.tanh(row[2 * size :] + (r * h) @ candidate.reshape(size, size))
        yield h


@pytest.mark.parametrize(
    ("mode", "reference", "shapes"),
    [
        (
            "lstm",
            fluid_lstmp,
            {"lstmp_0.w_0": (2, 12), "lstmp_0.b_0": (1, 21), "lstmp_0.w_1": (3, 2)},
        ),
        ("gru", fluid_gru, {"gru_0.w_0": (4, 12), "gru_0.b_0": (1, 12)}),
    ],
)
def test_fluid_layers_with_and_without_their_fc(rng, mode, reference, shapes):
    layer = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    arrays = layer | {"fc_0.w_0": rng.normal(size=(5, 12)), "fc_0.b_0": rng.normal(size=12)}
    x = rng.normal(size=(6, 5))
    projected = x @ arrays["fc_0.w_0"] + arrays["fc_0.b_0"]
    for fc, rows in (("fc_0", x), (None, projected)):
        y, _ = frozen_rnn(mode, arrays, fc=fc)(Ragged(rows, [0, 6]))
        np.testing.assert_allclose(y.values, [*reference(projected, *layer.values())], atol=1e-12)


def test_a_layer_is_chosen_by_prefix():
    gru = load(FILES / "gluon_gru.params")
    arrays = {f"encoder.{name}": array for name, array in gru.items()} | load(FILES / "fluid_vars")
    assert rnn_state_dict(arrays, prefix="encoder.")["weight_hh_l0"].shape == (12, 4)
    assert rnn_state_dict(arrays, prefix="lstm_0")["weight_peephole_l0"].shape == (3, 2)
    for prefix in (None, "decoder"):
        with pytest.raises(ValueError, match=r"\['encoder', 'lstm_0'\]"):
            rnn_state_dict(arrays, prefix=prefix)
    with pytest.raises(ValueError, match="fc must name a layer"):
        rnn_state_dict(arrays, prefix="lstm_0", fc="absent")
    with pytest.raises(TypeError, match="prefix must be the text"):
        rnn_state_dict(arrays, prefix=0)


def test_a_fluid_lstm_never_runs_without_its_bias():
    with pytest.raises(ValueError, match="no b_0 beside its w_0"):
        frozen_rnn("lstm", load(FILES / "fluid_vars", names=["lstm_0.w_0"]))
