import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged, nn
from tests.ops.bag import reference
from tests.ops.bag.entries import sample, sample_weighted
from tests.table import LENGTHS, as_torch, assert_close, assert_same_bits, gradients

MODES = ["sum", "mean", "max"]
IDS, STARTS = torch.tensor([4, 0, 4, 2, 2, 5]), torch.tensor([0, 3, 3, 5])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [0, 1, 3, 8, 9, 16, 32, 33, 50, 64, 150])
def test_every_width_with_a_merged_sparse_gradient(mode, width, rng):
    args = as_torch(
        sample_weighted(rng, [30, 0, 1, 7], 60, width)[: 2 + (mode == "sum")], "float32"
    )
    options = {"padding_idx": int(args[1].values[30])}  # so one bag holds nothing else

    def run(function, args, **more):
        result = function(*args[:2], mode, weights=(*args, None)[2], **options, **more)
        return result, gradients(result, args)

    ours = run(nopad.embedding_bag, args, sparse_grad=True)
    assert_close(ours, run(reference.embedding_bag, as_torch(args, "float64")), 1e-5)
    assert_same_bits(ours, run(nopad.embedding_bag, args))
    stored = sorted({*args[1].values.tolist()} - {options["padding_idx"]})
    assert ours[1][0].indices().tolist() == [stored]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cost_follows_the_ids(dtype):
    table = torch.ones(1, 2, dtype=dtype).expand(1 << (20 if dtype == torch.float32 else 40), 2)
    table.requires_grad_()
    pooled = nopad.embedding_bag(table, Ragged(IDS, [0, 6]), "sum", padding_idx=0, sparse_grad=True)
    (gradient,) = torch.autograd.grad(pooled.sum(), table)
    assert gradient.indices().tolist() == [[2, 4, 5]]
    assert gradient.values()[:, 0].tolist() == [2, 2, 1]


@pytest.mark.parametrize("mode", MODES)
def test_same_bits_at_any_thread_count_and_in_any_batch(mode, rng, use_threads):
    args = as_torch(sample(rng, rng.integers(0, 300, 200).tolist(), 3000, 40), "float32")
    outcomes = []
    for count in (1, 3):
        use_threads(count)
        result = nopad.embedding_bag(*args, mode, sparse_grad=True)
        outcomes.append((result, gradients(result, args)))
    assert_same_bits(*outcomes)
    assert_same_bits(nopad.embedding_bag(args[0], args[1][7:8], mode), result[7:8])


@pytest.mark.parametrize("mode", MODES)
def test_nan_stays_in_its_bag_and_padding_is_never_read(mode):
    table = np.array([[1.0], [np.nan], [-np.inf], [np.nan]])
    ids = Ragged.from_list([[0, 1, 0], [2, 2], [3, 0], [3]])
    pooled = nopad.embedding_bag(table, ids, mode, padding_idx=-1)
    np.testing.assert_array_equal(pooled.ravel(), [np.nan, -np.inf, 1, 0])


def test_the_first_of_equal_maxima_takes_the_gradient():
    table = torch.ones(6, 1, requires_grad=True)
    nopad.embedding_bag(table, Ragged(IDS, [0, 3, 6]), "max").sum().backward()
    assert table.grad.ravel().tolist() == [0, 0, 1, 0, 1, 0]


def test_outer_levels_stay():
    pooled = nopad.embedding_bag(
        np.arange(6.0)[:, None], Ragged(IDS.numpy(), [0, 1, 3], [0, 1, 3, 6])
    )
    assert [part.ravel().tolist() for part in pooled] == [[4], [2, 3]]


def test_bad_options(rng):
    table, ids, weights = sample_weighted(rng, LENGTHS["mixed"])
    with pytest.raises(ValueError, match="weights need mode='sum'"):
        nopad.embedding_bag(table, ids, weights=weights)
    with pytest.raises(ValueError, match="mode must be one of"):
        nopad.embedding_bag(table, ids, "min")
    with pytest.raises(IndexError, match="padding_idx is 11"):
        nopad.embedding_bag(table, ids, padding_idx=11)
    with pytest.raises(IndexError, match=r"embedding_bag: ids.values\[0\]"):
        nopad.embedding_bag(table.astype(np.float16), ids - 11)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "sparse": True},
        {"mode": "sum", "padding_idx": -2, "include_last_offset": True},
        {"mode": "mean", "padding_idx": 2, "max_norm": 0.5},
        {"mode": "max"},
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["offsets", "matrix"])
def test_the_module_matches_torch(options, form):
    theirs, ours = torch.nn.EmbeddingBag(6, 3, **options), nn.EmbeddingBag(6, 3, **options)
    ours.load_state_dict(theirs.state_dict())
    starts = torch.cat([STARTS, torch.tensor([6])]) if ours.include_last_offset else STARTS
    ids, starts = (IDS.int(), starts.int()) if form == "offsets" else (IDS.view(2, 3), None)
    weights = torch.rand(ids.shape, requires_grad=True) if ours.mode == "sum" else None
    outcomes = []
    for layer in (ours, theirs):
        result = layer(ids, starts, weights)
        outcomes.append((result, layer.weight, gradients(result, (layer.weight, weights))))
    assert_close(*outcomes, 1e-6)


def test_the_module_takes_ragged_and_nested_ids_and_keeps_its_gradient_merged():
    layer, ids = nn.EmbeddingBag(6, 3, sparse=True), Ragged.from_lengths(IDS, [3, 0, 2, 1])
    assert torch.equal(layer(ids), layer(IDS, STARTS))
    assert torch.equal(layer(ids), layer(ids.to_nested()))
    layer(ids).sum().backward()
    assert layer.weight.grad.is_coalesced()


def test_gradients_scale_by_frequency_as_an_embeddings_do():
    layer, ids = nn.EmbeddingBag(6, 3, scale_grad_by_freq=True), Ragged.from_lengths(IDS, [2, 4])
    rows = torch.nn.functional.embedding(ids, layer.weight, scale_grad_by_freq=True)
    assert_close(*(gradients(y, [layer.weight]) for y in (layer(ids), rows.mean(1))), 1e-6)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((IDS,), "offsets is None"),
        ((IDS.view(2, 3), STARTS), "offsets is given"),
        ((IDS, STARTS + 1), "offsets"),
        ((IDS, STARTS.flip(0)), "offsets"),
        ((IDS.view(2, 3), None, torch.ones(3, 2)), "per_sample_weights has shape"),
        ((Ragged(IDS, [0, 6]), torch.ones(6)), "its own offsets"),
    ],
)
def test_the_module_refuses_bad_calls(args, message):
    with pytest.raises(ValueError, match=message):
        nn.EmbeddingBag(6, 3, mode="sum")(*args)


@pytest.mark.parametrize("mode", MODES)
def test_it_compiles_with_no_break(mode):
    layer, ids = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=0), Ragged.from_lengths(IDS, [2, 4])
    weights = torch.rand(6, requires_grad=True) if mode == "sum" else None

    def step():
        return layer(ids, per_sample_weights=weights), layer(IDS, STARTS), layer(IDS.view(3, 2))

    torch.compiler.reset()
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(), step()
    assert_close(*((y, gradients(y, (layer.weight, weights))) for y in results), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sparse", [False, True])
def test_half_precision_and_sparse_gradients_compile(dtype, sparse):
    layer = nn.EmbeddingBag(6, 3, padding_idx=0, sparse=sparse, dtype=dtype)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=not sparse, backend="aot_eager")
    results = (call(Ragged.from_lengths(IDS, [2, 4])) for call in (compiled, layer))
    assert_same_bits(*((y, gradients(y, [layer.weight])) for y in results))
