"""Two gloo ranks on loopback, each with half of every batch, learn what one process does."""

import os
import sys

import numpy as np
import pytest
import torch
from torch import distributed

from tests.table import assert_close
from tests.torch_bridge.models import Labeller, labelled


def train(share=slice(None), wrap=lambda model: model):
    """Return the weights before and after a few steps."""
    torch.manual_seed(0)
    model, rng = Labeller("crf"), np.random.default_rng(0)
    model.embedding.sparse = True
    before = [weight.detach().clone() for weight in model.parameters()]
    loss_of, optimiser = wrap(model), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(4):
        optimiser.zero_grad()
        tokens, tags = labelled("crf", rng, rng.integers(0, 9, 6).tolist())
        loss_of(tokens[share], tags[share]).backward()
        assert model.embedding.weight.grad.is_sparse
        optimiser.step()
    return before, [weight.detach() for weight in model.parameters()]


def train_on_two_ranks(folder):
    rank = int(os.fork() == 0)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    _, weights = train(slice(rank, None, 2), torch.nn.parallel.DistributedDataParallel)
    torch.save(weights, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
    if rank == 0:
        os.wait()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_two_ranks_match_one_process(run_python, tmp_path):
    code = "from tests.torch_bridge.test_distributed import *; train_on_two_ranks(sys.argv[1])"
    run_python("-c", code, tmp_path, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    before, after = train()
    assert not any(map(torch.equal, before, after))
    for rank in (0, 1):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), after, 1e-5)
