"""Calls that go past the dispatcher must not be told apart from those that go through it."""

import pytest
import torch
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import nopad
import nopad.nn
from nopad import Ragged
from nopad.torch_bridge import internals
from tests.table import assert_same_bits

LSTM = nopad.nn.LSTM(4, 4)
CALLS = {
    "rnn_layer": lambda x: LSTM(x)[0].values,
    "crf_marginals": lambda x: nopad.crf_marginals(x, torch.eye(4)).values,
    "sequence_pool": lambda x: nopad.sequence_pool(x, "sum"),
    "take": lambda x: nopad.take(x.values, [1, 1, 4]),
}

pytestmark = pytest.mark.parametrize("name", CALLS)


@pytest.fixture
def call(name):
    return lambda values: CALLS[name](Ragged.from_lengths(values, [3, 2]))


def _gradient(loss_of):
    values = torch.linspace(-1, 1, 20).reshape(5, 4).requires_grad_()
    loss_of(values).backward()
    return values.grad


def _twice(call, values):
    loss = call(values).square().sum()
    loss.backward(retain_graph=True)
    return loss


def _saved_elsewhere(call, values):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return call(values).square().sum()


USES = {
    "broadcast-gradient": lambda call, x: call(x).sum(),
    "storageless-zero-gradient": lambda call, x: call(x).sgn().sum(),
    "edited-result": lambda call, x: call(x).relu_().sum(),
    "lazily-negated-input": lambda call, x: call(torch._neg_view(x)).square().sum(),
    "reentrant-checkpoint": lambda call, x: checkpoint(call, x, use_reentrant=True).square().sum(),
    "retained-graph": _twice,
    "saved-tensor-hooks": _saved_elsewhere,
}


@pytest.mark.parametrize("use", USES)
def test_gradients_equal_the_registered_operators(call, use, monkeypatch):
    direct = _gradient(lambda values: USES[use](call, values))
    monkeypatch.setattr(internals, "WATCHERS", [lambda: True])
    assert_same_bits(_gradient(lambda values: USES[use](call, values)), direct)


def test_a_sparse_gradient_counts_as_its_dense_form(call):
    def through_a_look_up(sparse):
        rows = torch.tensor([1, 1])
        return _gradient(lambda x: embedding(rows, call(x), sparse=sparse).square().sum())

    assert_same_bits(through_a_look_up(True), through_a_look_up(False))


def test_the_profiler_sees_the_operator(name, call):
    with torch.autograd.profiler.profile() as profile, torch.no_grad():
        call(torch.ones(5, 4))
    assert f"nopad::{name}" in {event.name for event in profile.function_events}


def test_a_function_mode_sees_the_operator(name, call):
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Recorder():
        call(torch.ones(5, 4))
    assert getattr(torch.ops.nopad, name).default in seen
