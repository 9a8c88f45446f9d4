import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from tests.table import assert_close

FRAMES, SIZES = [12, 2, 7, 0], [4, 2, 0, 0]
TARGETS = torch.tensor([[1, 2, 2, 3], [1, 1, -1, -1], [0, 0, 0, 0], [9, 9, 9, 9]])
JOINED = torch.tensor([1, 2, 2, 3, 1, 1])
CALLS = {
    "padded": lambda x: (x, TARGETS, torch.tensor(FRAMES), torch.tensor(SIZES)),
    "joined": lambda x: (x, JOINED.int(), tuple(FRAMES), SIZES),
    "floats": lambda x: (x, JOINED.float(), FRAMES, SIZES),
    "unbatched": lambda x: (x[:, 0], TARGETS[0], torch.tensor(11), torch.tensor(4)),
}


def outcome(module, call):
    logits = torch.from_numpy(np.random.default_rng(0).normal(size=(12, 4, 5))).requires_grad_()
    loss = module(*call(logits.log_softmax(-1)))
    return loss, *torch.autograd.grad(loss.sum(), logits)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_replaces_torch(call, reduction):
    ours, theirs = (nn.CTCLoss(4, reduction, True) for nn in (nopad.nn, torch.nn))
    assert_close(outcome(ours, CALLS[call]), outcome(theirs, CALLS[call]), 1e-12)


def test_takes_ragged():
    def ragged(x):
        return Ragged.from_padded(x.transpose(0, 1), FRAMES), Ragged.from_lengths(JOINED, SIZES)

    module = nopad.nn.CTCLoss(zero_infinity=True)
    assert_close(outcome(module, ragged), outcome(module, CALLS["padded"]), 1e-15)


def test_padded_call_compiles():
    module = nopad.nn.CTCLoss(zero_infinity=True)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(outcome(compiled, CALLS["padded"]), outcome(module, CALLS["padded"]), 1e-15)


@pytest.mark.parametrize(
    ("args", "error", "pattern"),
    [
        ((TARGETS,), TypeError, "input_lengths is missing"),
        ((TARGETS, [13, 2, 7, 0], SIZES), ValueError, "input_lengths is 13 for sequence 0"),
        ((TARGETS, FRAMES[1:], SIZES), ValueError, "input_lengths has shape"),
        ((TARGETS, FRAMES, [4, 5, 0, 0]), ValueError, "target_lengths is 5 for sequence 1"),
        ((JOINED, FRAMES, [4, 1, 0, 0]), ValueError, "holds 6 labels"),
        ((JOINED / 2, FRAMES, SIZES), ValueError, "whole numbers"),
        ((Ragged.from_lengths(JOINED, SIZES), FRAMES, SIZES), TypeError, "Omit target_lengths"),
    ],
)
def test_bad_input(args, error, pattern):
    with pytest.raises(error, match=pattern):
        nopad.nn.CTCLoss()(torch.zeros(12, 4, 5), *args)
