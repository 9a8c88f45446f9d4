import pickle

import pytest
import torch

import nopad
from nopad import Ragged
from nopad.nn import Embedding

OPTIONS = [
    {},
    {"padding_idx": 2},
    {"padding_idx": -1, "sparse": True},
    {"max_norm": 1.5, "norm_type": 1.0},
    {"scale_grad_by_freq": True, "padding_idx": 0},
]


def twins(**options):
    ours, theirs = Embedding(12, 10, **options), torch.nn.Embedding(12, 10, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (5, 9)])
def test_matches_torch(options, shape):
    ours, theirs = twins(**options)
    ids, upstream = torch.randint(12, shape, dtype=torch.int32), torch.randn(*shape, 10)
    results = ours(ids), theirs(ids.flatten()).view_as(upstream)  # its sparse one needs an axis
    assert torch.equal(*results)
    assert torch.equal(ours.weight, theirs.weight)
    for result in results:
        result.backward(upstream)
    assert ours.weight.grad.layout == theirs.weight.grad.layout
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


def test_from_pretrained_and_ragged():
    table = Embedding.from_pretrained(torch.randn(5, 3))
    ids = Ragged(torch.tensor([4, 0, 4]), [0, 2, 3], [0, 2, 2, 3])
    result = table(ids)
    assert type(table) is Embedding
    assert not result.values.requires_grad
    assert torch.equal(result.values, table.weight[ids.values])
    assert [level.tolist() for level in result.lod] == [[0, 2, 3], [0, 2, 2, 3]]


@pytest.mark.parametrize("bad", [-1, 12])
@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_a_bad_id_changes_nothing(bad, max_norm):
    ours, theirs = twins(max_norm=max_norm)
    with pytest.raises(IndexError, match=rf"Embedding: input\[1\] is {bad}.*\[0, 12\)"):
        ours(torch.tensor([3, bad]))
    assert torch.equal(ours.weight, theirs.weight)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_training_follows_torch(name):
    tables = twins(sparse=True, padding_idx=1, dtype=torch.float64)
    optimisers = [getattr(torch.optim, name)(table.parameters(), lr=0.1) for table in tables]
    for ids in torch.randint(12, (5, 8)):
        for table, optimiser in zip(tables, optimisers, strict=True):
            optimiser.zero_grad()
            table(ids).sin().sum().backward()
            optimiser.step()
        assert tables[0].weight.grad.is_coalesced()
        assert 1 not in tables[0].weight.grad.indices()
    torch.testing.assert_close(tables[0].weight, tables[1].weight)


def test_sparse_gradient_costs_nothing_per_row_of_the_table():
    rows, ids = 2**50, torch.tensor([2**49, 3, 2**49])
    touched, sums = torch.ops.nopad.take_sparse_gradient(
        torch.ones(3, 2), ids, [rows, 2], "embedding", None, False
    )
    assert (touched.tolist(), sums.tolist()) == ([3, 2**49], [[1, 1], [2, 2]])


@pytest.mark.parametrize(
    "options", [{"padding_idx": 2}, {"max_norm": 1.0}, {"dtype": torch.bfloat16}], ids=str
)
def test_compiles_to_one_graph(options):
    torch.compiler.reset()
    table = Embedding(12, 10, **options)

    def run(ids):
        return nopad.take(table(ids).values, ids.values % 2, -1).sum()

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, stance in ([3, 0, 4], "default"), ([5, 1, 2, 9, 2], "fail_on_recompile"):
        ids = Ragged.from_lengths(torch.randint(12, (sum(lengths),)), lengths)
        with torch.compiler.set_stance(stance):
            results = compiled(ids), run(ids)
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(loss, table.weight)[0] for loss in results))


def test_a_sparse_table_works_inside_compiled_code():
    table = Embedding(12, 2, sparse=True)
    torch.compile(lambda ids: table(ids).sum(), backend="aot_eager")(
        torch.tensor([3, 3])
    ).backward()
    assert table.weight.grad.coalesce().values().tolist() == [[2, 2]]


def test_pickles_name_the_public_path():
    assert b"nopad.nn.embedding" not in pickle.dumps(Embedding(3, 2))


def test_nested_ids_work_as_in_torch():
    table, ids = Embedding(3, 2), [torch.tensor([1]), torch.tensor([0, 2])]
    vectors = table(torch.nested.nested_tensor(ids, layout=torch.jagged))
    assert torch.equal(vectors.values(), table.weight[[1, 0, 2]])
