"""A `Ragged` through a custom `autograd.Function`, and so through reentrant checkpointing."""

import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nopad import Ragged, nn


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return -ctx.strength * slope, None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return x * weight, x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, slope, _):
        (x, weight), (_, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return slope * weight, (slope * x).sum() if needs_weight else None


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, x):
        return rows * 2

    @staticmethod
    def backward(ctx, slope):
        return slope * 2, None


@pytest.fixture
def x():
    return Ragged.from_lengths(torch.randn(5, 4, requires_grad=True), [3, 0, 2])


def test_a_function_gives_its_own_gradient(x):
    y = Reverse.apply(x, 3.0)
    assert y.lengths.tolist() == [3, 0, 2]
    assert_close(torch.autograd.grad(y.square().sum(), x.values)[0], -6 * x.values)


def test_a_compiled_function_gives_its_own_gradient(x):
    torch.compiler.reset()
    loss = torch.compile(lambda x: Reverse.apply(x * 1, 3.0).square().sum(), backend="aot_eager")
    assert_close(torch.autograd.grad(loss(x), x.values)[0], -6 * x.values)


def test_so_does_one_that_the_first_trace_meets_first(run_python):
    code = """
from nopad import Ragged
import torch

class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, slope: -3 * slope)

x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: Reverse.apply(Ragged(x, [0, 2])).sum(), backend="eager")(x).backward()
print(x.grad.tolist())
"""
    assert run_python("-c", code).strip() == "[-3.0, -3.0]"


def test_a_function_saves_a_ragged_and_returns_several(x):
    weight = torch.tensor(2.0, requires_grad=True)
    y, is_positive = Product.apply(x, weight)
    assert torch.equal(is_positive.values, x.values > 0)
    found = torch.autograd.grad(y.sin().sum(), [x.values, weight])
    assert_close(found, torch.autograd.grad((x * weight).sin().sum(), [x.values, weight]))


def test_a_ragged_beside_its_values_needs_no_gradient(x):
    found = torch.autograd.grad(Stop.apply(x.values, x).sum(), x.values)[0]
    assert_close(found, torch.full((5, 4), 2.0))


def test_a_backward_that_overlooks_a_ragged_is_refused(x):
    with pytest.raises(RuntimeError, match="no gradient for argument 1, a Ragged"):
        Stop.apply(torch.ones(()), x).backward()


def test_a_ragged_that_only_comes_out_is_refused(x):
    with pytest.raises(TypeError, match=r"a Ragged that comes out .* use_reentrant=False"):
        checkpoint(lambda rows: x.with_values(rows * 2), x.values, use_reentrant=True)


def test_a_function_under_torch_func_is_refused(x):
    with pytest.raises(TypeError, match=r"no Ragged .* under torch.func"):
        torch.func.grad(lambda w: Product.apply(x * w, w)[0].sum())(torch.tensor(2.0))


@pytest.mark.filterwarnings("error::UserWarning")
def test_reentrant_checkpointing_keeps_every_gradient(x):
    gru, linear = nn.GRU(4, 4), torch.nn.Linear(4, 4)
    state = torch.zeros(1, 3, 4, requires_grad=True)
    leaves = [x.values, state, *gru.parameters(), *linear.parameters()]

    def loss(call):
        y, h = call(gru, call(linear, x), state)
        return y.square().sum() + h.sum()

    expected = torch.autograd.grad(loss(lambda layer, *args: layer(*args)), leaves)
    loss(lambda *args: checkpoint(*args, use_reentrant=True)).backward()
    assert_close([leaf.grad for leaf in leaves], list(expected))


def test_only_the_reentrant_function_of_checkpointing_is_taken_for_it(x):
    """Some releases of torch have another there, which saves the arguments without reentry."""
    other = type("_NoopSaveInputs", (Reverse,), {"__module__": checkpoint.__module__})
    assert_close(torch.autograd.grad(other.apply(x, 3.0).sum(), x.values)[0], -3 + 0 * x.values)


def test_a_function_with_no_ragged_passes_two_frames_of_ours(x):
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_globals))
    try:
        Reverse.apply(x._values, 1.0)
    finally:
        sys.setprofile(None)
    assert sum(it["__name__"].startswith("nopad.") for it in files) == 2
