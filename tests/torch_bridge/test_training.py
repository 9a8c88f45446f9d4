"""Whole models with the rest of torch's training machinery."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.table import assert_close, assert_same_bits
from tests.torch_bridge.models import (
    LOSSES,
    Labeller,
    PaddedLabeller,
    batches,
    labelled,
    loss_and_gradients,
)

pytestmark = pytest.mark.parametrize("loss", LOSSES)


@pytest.fixture
def model(loss):
    return Labeller(loss)


@pytest.fixture
def batch(loss, rng):
    return labelled(loss, rng, [7, 0, 11, 2])


def test_training_follows_torchs_layers_step_by_step(loss, rng):
    ours, theirs = models = Labeller(loss).double(), PaddedLabeller(loss).double()
    ours.load_state_dict(theirs.state_dict())
    optimisers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    for batch in batches(loss, rng, 8, shortest=1):
        losses = [model(*batch) for model in models]
        for value, optimiser in zip(losses, optimisers, strict=True):
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
        assert_close(*losses, 1e-10)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_a_float32_loss_and_gradients(model, batch, dtype):
    value, gradients = loss_and_gradients(torch.autocast("cpu", dtype)(model), model, batch)
    assert {tensor.dtype for tensor in (value, *gradients)} == {torch.float32}
    assert_close((value, gradients), loss_and_gradients(model, model, batch), 2e-2)


def test_inference_mode_leaves_nothing_that_training_trips_on(model, batch):
    with torch.inference_mode():
        inferred = model(*batch), model(*copy.deepcopy(batch))
    value, gradients = loss_and_gradients(model, model, batch)
    assert_same_bits(inferred, (value, value))
    assert all(gradient.any() for gradient in gradients)


def test_activation_checkpointing_replays_the_dropout(model, batch):
    model.lstm.dropout, outcomes = 0.5, []
    for call in (model, lambda *batch: checkpoint(model, *batch, use_reentrant=False)):
        torch.manual_seed(1)
        outcomes.append(loss_and_gradients(call, model, batch))
    assert_same_bits(*outcomes)


def _through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_pickle, _through_a_file])
def test_a_copy_is_equal_and_independent(model, batch, duplicate):
    expected = loss_and_gradients(model, model, batch)
    twin, twin_batch = duplicate((model, batch))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_bits(loss_and_gradients(twin, twin, twin_batch), expected)


def test_a_pickled_model_names_public_modules_only(model):
    stored = pickle.dumps(model)
    assert stored.count(b"nopad.") == stored.count(b"nopad.nn") > stored.count(b"nopad.nn.") == 0
