"""`torch.library.opcheck` on real calls of every registered operator."""

import functools
import itertools
import math
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import nopad.nn
import nopad.ops
from nopad.cpu.runtime import memory
from nopad.ops.rnn import api as rnn_api
from nopad.ops.rnn.gpu import traced
from nopad.ops.sequence import items
from nopad.tensors.arrays import to_host, to_torch
from tests.table import LENGTHS, as_torch, gradients, operators


def _registered():
    for path in Path(nopad.ops.__file__).parent.glob("*/definitions.py"):
        import_module(f"nopad.ops.{path.parent.name}.definitions")
    import_module("nopad.torch_bridge.registry")
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name for name in names if name.startswith("nopad::"))


def _as_leaf(tensor):
    wanted = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.detach().clone().requires_grad_(wanted)


class _Recorder(TorchDispatchMode):
    """Keeps, for each operator, one call per combination of options and ranks."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "nopad":
            form = str(tree_map_only(torch.Tensor, torch.Tensor.dim, args))
            call = operator, tree_map_only(torch.Tensor, _as_leaf, args)
            self.calls.setdefault(operator.name(), {}).setdefault(form, call)
        return operator(*args, **kwargs or {})


def _as_if_traced(model, array):
    return to_torch(array) if torch.is_tensor(model) else to_host(array)


@functools.cache
def _calls():
    rng = np.random.default_rng(0)
    # Index plans go through their operators only under tracing.
    with _Recorder() as recorder, mock.patch.object(items, "for_planning", _as_if_traced):
        for op in operators():
            args = as_torch(op.sample(rng, LENGTHS["mixed"]), "float32")
            result = op.call(*args)
            if op.differentiable:
                gradients(result, args)
            with torch.no_grad():
                op.call(*args)
        embedding = nopad.nn.Embedding(9, 4, padding_idx=0, max_norm=1, sparse=True)
        embedding(torch.tensor([3, 0, 3, 8])).sum().backward()
        q, cuts = torch.randn(3, 2, 4, requires_grad=True), torch.tensor([0, 1, 3])
        torch.ops.nopad.attention(q, q, q, cuts, cuts, cuts, None, 2, 0, 0.5, 0.0)  # stored graphs'
        with mock.patch.object(rnn_api, "_run_layer", traced.run_layer):
            for module in (nopad.nn.LSTM(4, 3), nopad.nn.GRU(4, 3)):
                module(torch.randn(5, 2, 4))[0].sum().backward()
    return {name: list(calls.values()) for name, calls in recorder.calls.items()}


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fill each new array differently, so that an element left unwritten fails every time."""
    allocate, counter = memory.empty, itertools.count(1)

    def dirty(*args, **options):
        array = allocate(*args, **options)
        array.fill(next(counter) % 100)
        return array

    monkeypatch.setattr(memory, "empty", dirty)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("name", _registered())
def test_opcheck(name):
    assert name in _calls(), "no row of the operator table reaches it"
    calls = _calls()[name]
    for operator, args in calls[:: math.ceil(len(calls) / 3)]:  # three, since each takes a while
        torch.library.opcheck(operator, args)
