"""Where Triton imports but cannot run, a call takes the portable form."""

from types import SimpleNamespace

import pytest
import torch

import nopad
from nopad.gpu import routing, support
from tests.ops.attention.entries import sample
from tests.table import as_torch, assert_close, gradients

triton = pytest.importorskip("triton")


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.fixture
def card(monkeypatch):
    """A function that makes up a card and its driver, and returns a stand-in for a tensor on it."""

    def make(capability, start=lambda: None):
        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=start))
        monkeypatch.setattr(triton.runtime, "driver", driver)
        monkeypatch.setattr(support, "_capability", lambda _: capability)
        return SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))

    support._try_to_start.cache_clear()
    yield make
    support._try_to_start.cache_clear()


@pytest.mark.parametrize(
    ("made_up", "reason"), [([(7, 5)], "compute capability"), ([(8, 6), no_compiler], "C compiler")]
)
def test_the_reason_is_logged_once(made_up, reason, card, caplog):
    tensor = card(*made_up)
    assert [support.runs_triton(tensor) for _ in range(2)] == [False, False]
    assert [reason in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("capability", "is_fast"), [((8, 9), False), ((9, 0), True)])
def test_a_card_that_works(capability, is_fast, card):
    assert support.runs_triton(tensor := card(capability))
    assert support.has_fast_float64(tensor) == is_fast


def test_the_first_look_breaks_no_graph(card):
    card((8, 6), no_compiler)
    compiled = torch.compile(lambda x: x + support._starts(0), fullgraph=True, backend="eager")
    assert compiled(torch.ones(())) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_no_kernel_is_launched(dtype, tolerance, gpu, rng, monkeypatch):
    monkeypatch.setattr("nopad.ops.operator.runs_triton", lambda _: False)
    monkeypatch.delattr(triton.KernelInterface, "__getitem__")
    args = as_torch(sample(rng, [3, 2]), dtype, gpu)
    result = nopad.attention(*args, causal=True)
    found, exact = (result, gradients(result, args)), as_torch(args, "float64")
    assert result.values.dtype == args[0].values.dtype
    with routing.interpreting(None):
        expected = nopad.attention(*exact, causal=True)
        assert_close(found, (expected, gradients(expected, exact)), tolerance)
