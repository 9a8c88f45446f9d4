"""The recurrent operator on the GPU. Without one, torch's CPU kernels stand in for cuDNN's."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import nopad.nn
from nopad import FrozenRNN, Ragged
from nopad.cli import main
from nopad.compat import mxnet, paddle
from nopad.ops.rnn.api import recur
from nopad.ops.rnn.gpu import cudnn
from tests.ops.rnn.cases import Case
from tests.table import arrays_of, as_torch, assert_close, assert_same_bits, gradients, map_arrays

pytestmark = pytest.mark.filterwarnings(
    "error:RNN module weights are not part", "ignore:LSTM with projections"
)

LENGTHS = [1, 0, 3, 2]
FOR_CUDNN = [
    Case("lstm", layers=2, directions=2),
    Case("lstm", {"reverse": True}, layers=2, projection=3, bias=False),
    Case("gru", {"reverse": True}),
    Case("rnn_tanh", directions=2, bias=False),
    Case("rnn_relu", layers=2),
]
_PROJECTION = {"proj_activation": "tanh", "proj_clip": (-0.02, 0.05), "cell_activation": "relu"}
FOR_TRITON = [
    Case("lstm", {"peepholes": True, "cell_clip": (-0.1, 0.3)}, hidden=33, directions=2),
    Case("lstm", _PROJECTION | {"gate_activation": "tanh"}, directions=2, projection=9),
    Case("lstm", {"preprojected": True, "reverse": True}, layers=2, bias=False),
    Case("gru", {"reset_after": False, "update_keeps_state": False}, directions=2),
    Case("gru", {"preprojected": True, "candidate_activation": "identity"}, directions=2),
    Case("gru", {"gate_activation": "relu"}, bias=False),
    Case("rnn_relu", {"preprojected": True}, directions=2, bias=False),
]


@pytest.fixture
def cudnn_calls(monkeypatch):
    calls, run = [], cudnn.run
    monkeypatch.setattr(cudnn, "run", lambda *args: calls.append(args) or run(*args))
    return calls


def _outcome(function, sample, device="cpu", dtype="float64"):
    args = as_torch(sample, dtype, device)
    result = function(*args)
    return result, gradients(result, args)


def _without_cells(case):
    """The operator and its reference, both returning y and the state."""

    def call(*args):
        return recur("rnn", case.mode, *args, **case.options)[::2]

    def reference(*args):
        y, *_, state = case.reference(*args)
        return y, state

    return call, reference


@pytest.mark.parametrize("case", FOR_CUDNN, ids=str)
@pytest.mark.parametrize("lengths", [LENGTHS, [2, 3], [2, 0, 2]], ids=str)
def test_all_layers_take_one_cudnn_call(case, lengths, rng, gpu, cudnn_calls):
    sample, (call, reference) = case.sample(rng, lengths), _without_cells(case)
    assert_close(_outcome(call, sample, gpu), _outcome(reference, sample), 1e-11)
    assert len(cudnn_calls) == 1


@pytest.mark.parametrize("case", FOR_TRITON, ids=str)
def test_other_options_take_the_cell_kernels(case, rng, device, cudnn_calls):
    sample = case.sample(rng, LENGTHS)
    assert_close(_outcome(case.call, sample, device), _outcome(case.reference, sample), 1e-11)
    assert not cudnn_calls


@pytest.mark.parametrize("reason", ["too long", "disabled", "wide projection"])
def test_what_cudnn_refuses_takes_the_cell_kernels(reason, rng, gpu, cudnn_calls, monkeypatch):
    case = Case("lstm", projection=7 if reason == "wide projection" else 0)
    monkeypatch.setattr(cudnn, "_MOST_STEPS", 1 if reason == "too long" else 2)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", reason != "disabled")
    sample, (call, reference) = case.sample(rng, [2]), _without_cells(case)
    args = as_torch(sample, "float64", gpu)
    assert_close(call(*args), reference(*as_torch(sample, "float64")), 1e-11)
    assert not cudnn_calls


def test_clip_nan_gives_the_lower_bound_and_stops_the_gradient(rng, gpu):
    options = {"preprojected": True, "cell_clip": (-0.25, 0.5)}
    case = Case("lstm", options | {"clip_nan": True})
    sample = case.sample(rng, [2, 1])
    sample[0].values[1, 2 * case.hidden] = np.nan  # the candidate of unit 0
    (_, cells, _), derivatives = _outcome(case.call, sample, gpu)
    assert cells.values[1, 0] == -0.25
    assert all(derivative.isfinite().all() for derivative in derivatives)
    y, *_ = Case("lstm", options).call(*as_torch(sample, "float64", gpu))
    assert y.values.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-7), ("float64", 1e-15)])
def test_tanh_keeps_its_relative_accuracy(dtype, tolerance, gpu):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 31), np.linspace(0, 2, 65), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)[:, None]
    rnn = FrozenRNN("rnn_tanh", {"weight_hh_l0": np.zeros((1, 1))}, preprojected=True)
    y, _ = rnn.step(torch.from_numpy(x).to(gpu))
    np.testing.assert_allclose(y.cpu(), np.tanh(x.astype(float)), rtol=tolerance)


@pytest.mark.parametrize("form", ["dense", "packed", "ragged"])
def test_a_module_agrees_with_torch_and_has_a_backward_in_eval_mode(form, device):
    settings = {"num_layers": 2, "bidirectional": True, "dropout": 0.5, "dtype": torch.float64}
    theirs = torch.nn.GRU(3, 4, **settings).eval()
    ours = nopad.nn.GRU(3, 4, **settings).eval()
    weights = as_torch(dict(theirs.named_parameters()), "float64", device)
    x = torch.randn(3, 2, 3, dtype=torch.float64)
    if form != "dense":
        x = pack_sequence([x[:2, 0], x[:, 1]], enforce_sorted=False)
    given = Ragged.from_packed(x) if form == "ragged" else x
    y, h = torch.func.functional_call(ours, weights, (given.to(device),))
    y, expected = y.to_packed() if form == "ragged" else y, theirs(x)
    assert y.data.device == h.device == device
    assert_close((y, h), expected, 1e-11)
    assert_close(gradients((y, h), weights), gradients(expected, list(theirs.parameters())), 1e-11)


def test_dropout_follows_the_seed(gpu):
    gru = nopad.nn.GRU(3, 8, num_layers=2, dropout=0.5, device=gpu)
    x = Ragged.from_lengths(torch.randn(6, 3), LENGTHS).to(gpu)

    def run(seed):
        torch.manual_seed(seed)
        with torch.no_grad():
            return gru(x)[0].values

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


@pytest.fixture
def flat_buffers(gpu, monkeypatch):
    """Make modules keep their weights as they do for cuDNN: in one buffer, in another order."""

    def flatten(module):
        weights = sorted(module.parameters(), key=lambda weight: -weight.ndim)
        if not weights[0].is_meta:
            buffer, start = weights[0].new_zeros(sum(w.numel() + 2 for w in weights)), 0
            for weight in weights:
                view = buffer[start : start + weight.numel()].view_as(weight)
                weight.data, start = view.copy_(weight.detach()), start + weight.numel() + 2

    if gpu.type == "cpu":
        monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", flatten)
    cudnn._buffer_of.cache_clear()
    yield
    cudnn._buffer_of.cache_clear()


@pytest.mark.usefixtures("flat_buffers")
@pytest.mark.parametrize("bias", [True, False])
def test_weights_reach_cudnn_in_one_buffer_and_are_never_stale(bias, gpu, monkeypatch):
    seen, lstm = [], torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda *args: seen.append(args[3]) or lstm(*args))
    flat = nopad.nn.LSTM(3, 4, 2, bias, bidirectional=True, device=gpu, dtype=torch.float64)
    scattered = copy.deepcopy(flat)
    for weight in scattered.parameters():
        weight.data = weight.data.clone()
    x = Ragged.from_lengths(torch.randn(6, 3, dtype=torch.float64), LENGTHS).to(gpu)
    before, outcomes = scattered(x)[0].values, []
    for module in (flat, scattered):
        module.weight_hh_l1.data.mul_(2)
        result = module(x)
        outcomes.append((result, gradients(result, list(module.parameters()))))
    assert not torch.equal(result[0].values, before)
    assert_close(*outcomes, 1e-13)

    assert all(a is b for a, b in zip(seen[1], flat.parameters(), strict=True))
    assert [w.storage_offset() for w in seen[2]] == [w.storage_offset() for w in seen[1]]
    buffers = [weights[-1].new_empty(0).set_(weights[-1].untyped_storage()) for weights in seen]
    assert torch.equal(buffers[1], buffers[2])


@pytest.mark.parametrize("options", [{}, {"peepholes": True}], ids=str)
def test_autocast_reaches_only_cudnn_which_refuses_a_second_derivative(options, gpu, cudnn_calls):
    lstm = nopad.nn.LSTM(3, 4, device=gpu, **options)
    x = Ragged.from_lengths(torch.randn(3, 3, dtype=torch.bfloat16), [1, 2]).to(gpu)
    weights = list(lstm.parameters())
    expected = lstm(x.to(torch.float32))
    with torch.autocast(gpu.type, torch.bfloat16):
        result = lstm(x)
    if not options:
        _, values, _, _, _, given, _ = cudnn_calls[-1]
        assert {tensor.dtype for tensor in (values, *given)} == {torch.bfloat16}
        rounded = [weight.bfloat16() for weight in weights]
        y, h, c = cudnn.run(*cudnn_calls[-1][:5], rounded, 0.0)
        torch.testing.assert_close(y.float(), expected[0].values, atol=0.02, rtol=0)
        expected = x.with_values(y.float()), (h.float(), c.float())
        slopes = torch.autograd.grad(result[0].values.sum(), weights, retain_graph=True)
        assert all(slope.dtype == torch.float32 and slope.any() for slope in slopes)
    assert_same_bits(result, expected)
    if not options:
        with pytest.raises(RuntimeError, match="second derivatives are not supported by cuDNN"):
            torch.autograd.grad(result[1][0].sum(), weights, create_graph=True)


@pytest.mark.parametrize("options", [{}, {"peepholes": True}], ids=str)
def test_second_derivative_without_cudnn(options, device):
    def penalty_gradients(place):
        torch.manual_seed(0)
        lstm = nopad.nn.LSTM(3, 4, **options).double().to(place)
        x = torch.randn(3, 3).double().to(place).requires_grad_()
        y = lstm(Ragged.from_lengths(x, [1, 2]))[0].values
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(lstm.parameters()))

    with torch.backends.cudnn.flags(enabled=False):
        assert_close(penalty_gradients(device), penalty_gradients("cpu"), 1e-11)


@pytest.mark.parametrize(
    ("name", "options"), [("LSTM", {}), ("GRU", {"num_layers": 2}), ("GRU", {"reset_after": False})]
)
def test_one_compiled_graph_serves_every_batch(name, options, gpu, cudnn_calls):
    torch.compiler.reset()
    module = getattr(nopad.nn, name)(3, 4, device=gpu, dtype=torch.float64, **options)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, lengths in (("default", [2, 0, 2, 2, 1]), ("fail_on_recompile", [1] * 8)):
        x = Ragged.from_lengths(torch.randn(sum(lengths), 3), lengths)
        leaves = as_torch(x, "float64", gpu), list(module.parameters())
        with torch.compiler.set_stance(stance):
            result = compiled(leaves[0])
        outcome = result, gradients(result, leaves)
        assert bool(cudnn_calls) == ("reset_after" not in options)
        expected = module(leaves[0])
        assert_close(outcome, (expected, gradients(expected, leaves)), 1e-11)


@pytest.mark.parametrize("case", [Case("gru", layers=2), Case("lstm", {"cell_clip": 0.3})], ids=str)
def test_frozen_streams_on_the_device_and_pickles_none_of_it(case, rng, device):
    x, initial, weights = case.sample(rng, [2, 2])
    rnn = FrozenRNN(case.mode, weights, **case.options)
    stored, (y, final) = pickle.dumps(rnn), rnn(x, initial)
    state, pieces = as_torch(initial, "float64", device), []
    for x_t in as_torch(x.to_padded(), "float64", device).unbind(1):
        y_t, state = rnn.step(x_t, state)
        pieces.append(y_t)
    assert_close((torch.stack(pieces, 1), state), (y.to_padded(), final), 1e-11)
    assert all(a.device == device and not a.requires_grad for a in arrays_of((pieces, state)))
    assert pickle.dumps(rnn) == stored


def test_a_precision_that_the_device_lacks_is_refused(gpu):
    rnn = nopad.nn.GRU(3, 4).freeze(precision="int8")
    with pytest.raises(ValueError, match="precision='int8' is for the CPU"):
        rnn.step(torch.ones(2, 3).to(gpu))


def test_compat_stays_on_the_device(rng, device):
    def both(data, parameters, rows, weight, bias):
        settings = {"state_size": 2, "num_layers": 1, "mode": "lstm", "state_outputs": True}
        return (
            mxnet.RNN(
                data, parameters, sequence_length=[1, 2], use_sequence_length=True, **settings
            ),
            paddle.dynamic_lstm(rows, 8, param_attr=weight, bias_attr=bias),
        )

    data, parameters, rows, *rest = map(
        rng.standard_normal, [(2, 2, 3), 56, (3, 8), (2, 8), (1, 14)]
    )
    sample = data, parameters, Ragged.from_lengths(rows, [1, 2]), *rest
    outcome = _outcome(both, sample, device)
    assert all(array.device == device for array in arrays_of(outcome))
    assert_close(outcome, _outcome(both, sample), 1e-11)


def test_a_state_on_another_device_is_refused(rng, device):
    case = Case("gru")
    x, state, weights = as_torch(case.sample(rng, [1]), "float32", device)
    with pytest.raises(ValueError, match="but h is on cpu"):
        case.call(x, map_arrays(torch.Tensor.cpu, state), weights)


@pytest.mark.parametrize("name", ["cuda:99", "mps", "meta", "gpu"])
def test_the_demo_refuses_a_missing_device_in_one_line(name, capsys):
    assert main(["demo", "--device", name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"no device {name!r}" in line
