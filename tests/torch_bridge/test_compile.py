"""Whole models under `torch.compile`, with no graph break and no graph per batch."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import nopad.nn
from nopad import Ragged
from tests.table import assert_close, assert_same_bits
from tests.torch_bridge.models import LOSSES, Labeller, batches, labelled, loss_and_gradients


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def _compiled(function, backend):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_twenty_batches_take_three_graphs_at_most(loss, grad_mode, rng):
    model, counter = Labeller(loss), CompileCounter()
    compiled = _compiled(model, counter)
    # Torch gives a size of 1 a graph of its own, and an epoch may well end with one sequence.
    for batch in [*batches(loss, rng, 19), labelled(loss, rng, [8])]:
        with grad_mode():
            assert_same_bits(*(loss_and_gradients(f, model, batch) for f in (compiled, model)))
    assert 1 <= counter.frame_count <= 3


@pytest.mark.parametrize("loss", LOSSES)
def test_inductor_agrees_with_eager(loss, rng):
    model = Labeller(loss)
    compiled = _compiled(model, "inductor")
    for lengths in ([9, 0, 14, 4], [6, 7], [0, 11, 5, 30, 2, 2]):
        batch = labelled(loss, rng, lengths)
        assert_close(*(loss_and_gradients(f, model, batch) for f in (compiled, model)), 1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_an_exported_model_reads_the_offsets_of_each_batch(loss, rng):
    model, batch = Labeller(loss), labelled(loss, rng, [1, 6])
    exported = torch.export.export(model, labelled(loss, rng, [3, 4])).module()
    assert_same_bits(exported(*batch), model(*batch))


def test_a_ragged_built_inside_the_graph_is_still_checked(rng):
    model = Labeller("crf")

    def loss(tokens, tags, lengths):
        return model(Ragged.from_lengths(tokens, lengths), Ragged.from_lengths(tags, lengths))

    compiled = _compiled(loss, "eager")
    tokens, tags = labelled("crf", rng, [5, 0, 4])
    assert_same_bits(compiled(tokens.values, tags.values, tokens.lengths), model(tokens, tags))
    with pytest.raises(ValueError, match="must cover all 9 rows"):
        compiled(tokens.values, tags.values, tokens.lengths + 1)


@pytest.mark.parametrize("name", ["GRU", "RNN"])
def test_dense_input_compiles_with_its_state(name):
    module, counter = getattr(nopad.nn, name)(4, 3), CompileCounter()
    compiled = _compiled(module, counter)
    for steps, batch in itertools.product([5, 8], [2, 6]):
        args = torch.randn(steps, batch, 4), torch.randn(1, batch, 3)
        assert_same_bits(compiled(*args), module(*args))
    assert counter.frame_count == 1


def _reshape(x):
    rebuilt = Ragged.from_packed(Ragged.from_padded(x.to_padded(), x.lengths).to_packed())
    return Ragged.from_list([rebuilt[0], rebuilt[1:].values])


def _decode(x):
    labels = nopad.ctc_greedy_decode(x)
    return nopad.ctc_align(x, labels), nopad.edit_distance(labels, labels[::-1])


def _search(x):
    (stream := nopad.CTCStream()).feed(x.values)
    ranked = nopad.ctc_beam_search(x), nopad.crf_nbest(x, torch.zeros(4, 4))
    return ranked, stream.hypotheses()


def _step_by_step(x):
    table = nopad.rank_table(x)
    steps = [table.shrink(step, t) for t, step in enumerate(nopad.to_steps(x, table))]
    return nopad.from_steps(steps, table), table.restore(table.reorder(x))


_GRU = nopad.nn.GRU(4, 3)


def _serve(x):
    frozen = _GRU.freeze()
    return frozen(x), frozen.step(x.values), _GRU(x.to_packed())


@pytest.mark.parametrize("function", [_reshape, _decode, _search, _step_by_step, _serve])
def test_what_cannot_be_traced_runs_between_graphs(function):
    x = Ragged.from_lengths(torch.randn(9, 4), [3, 2, 4])
    with torch.inference_mode():
        assert_same_bits(torch.compile(function, backend="eager")(x), function(x))
