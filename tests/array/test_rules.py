"""A Ragged gives what each of its sequences would give as a dense batch of one, or refuses."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import nn

import nopad
from nopad import Ragged
from nopad.array.members import _Methods
from tests.tensors.test_ragged import LOD, NESTED, as_lists, nested_batches

# As many rows as features, so that an array on the wrong axis would fit.
LENGTHS = [1, 3, 2]
ROW, MATRIX = torch.linspace(1, 2, 6), torch.linspace(-1, 1, 36).reshape(6, 6)
MODULES = nn.Sequential(
    *(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU(), nn.RMSNorm(6), nn.ReLU(inplace=True)),
    *(nn.Dropout(0.0), nn.PReLU(), nn.SiLU(), nn.LogSigmoid(), nn.Threshold(-9, 0), nn.Tanh()),
    *(nn.GLU(), nn.Unflatten(2, (1, 3)), nn.Flatten(2), nn.LogSoftmax(-1)),
)


def batch(lengths=LENGTHS, *row):
    values = np.random.default_rng(0).standard_normal((sum(lengths), *(row or [6])), np.float32)
    return Ragged.from_lengths(torch.from_numpy(values), lengths)


def assert_like_each_sequence(function, x):
    result = function(x)
    assert len(result) == len(x)
    for got, sequence in zip(result, x, strict=True):
        torch.testing.assert_close(got, function(sequence[None])[0])


TORCH = {
    "arithmetic": lambda x: (2 - x) * x / 3 + (-x) ** 2 - abs(x) // 0.5 + x % 2 + 2**x,
    "row": lambda x: (
        (ROW - x) * ROW + ROW / x - ROW**x + (x - ROW[None, None]) / ROW + x.abs() ** ROW
    ),
    "masks": lambda x: torch.where((x > 0) & (x >= ROW) | ROW.lt(x) ^ (x == x), x, 0.0),
    "fill": lambda x: x.masked_fill(x < 0, 7).clamp(max=ROW).double().long(),
    "matmul": lambda x: (x @ MATRIX) @ ROW,
    "row-matrices": lambda x: torch.matmul(x[..., None], x.unsqueeze(2)) @ MATRIX,
    "modules": MODULES,
    "softmax": lambda x: F.softmax(x, 2) + torch.softmax(input=x, dim=-1) + F.normalize(x, dim=2),
    "join": lambda x: torch.stack([torch.cat([x, x], 2), torch.cat([x, -x], dim=-1)], 2),
    "split": lambda x: x.chunk(2, -1)[1] * x.split([3, 3], dim=2)[0],
    "heads": lambda x: x.view(*x.shape[:-1], 2, -1).transpose(2, 3).flatten(2),
    "many-axes": lambda x: x.unflatten(2, (1, 2, 3, 1)).flip(-2, 3).squeeze(-1, 2),
    "shifts": lambda x: (x.argmax(-1) << ROW[0].long()) + (99 >> x.argmin(-1)),
    "reduce-features": lambda x: x.sum(2) + x.max(-1).values + x.argmax(-1) + x.std(dim=(2,)),
    "keepdim": lambda x: torch.max(x - x.mean(-1, keepdim=True), x),
    "pool": lambda x: x.sum(1) + torch.mean(x, dim=-2) + x.amax(1) + x.amin(1, True)[:, 0],
    "count": lambda x: (x > 0).sum(1) + (x > 0).any(1) * 10 + (x > 0).all(1) * 100,
    "slices": lambda x: x[:, 1:, ::2] + x[:, :-1][..., [5, 0, 1]],
    "ends": lambda x: x[:, 0] - x[:, -1, :],
    "embedding": lambda x: F.embedding(x.argmax(-1), MATRIX) + F.one_hot(x.argmin(2), 6),
    "loss": lambda x: F.huber_loss(x, x * x, reduction="none"),
}
NUMPY = {
    "ufuncs": lambda x: np.maximum(np.tanh(x), ROW.numpy()) + np.float32(2) * np.modf(x)[0],
    "operators": lambda x: ROW.numpy() - x @ MATRIX.numpy() + [1, 2, 3, 4, 5, 6],
    "functions": lambda x: np.where(x > 0, np.clip(x, 0, 1), np.zeros_like(x)).astype(np.float64),
    "join": lambda x: np.stack([np.concatenate([x, x], axis=2)] * 2, -1),
    "pool": lambda x: np.sum(x, axis=1) + x.max(1) + x.mean(1, keepdims=True)[:, 0],
    "count": lambda x: (x > 0).sum(1),
    "new-axes": lambda x: np.expand_dims(x, (2, 3)) * np.expand_dims(x, (-1, -3)),
    "options": lambda x: np.add(x, np.full_like(x, ROW.numpy()), dtype=x.dtype),
    "features": lambda x: np.linalg.norm(x, axis=-1) + x.reshape(len(x), -1, 2, 3).sum((2, 3)),
}


@pytest.mark.parametrize("name", TORCH)
def test_torch_functions(name):
    assert_like_each_sequence(TORCH[name], batch())


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_functions(name):
    assert_like_each_sequence(NUMPY[name], batch().numpy())


@pytest.mark.parametrize("name", TORCH)
def test_it_compiles_with_no_break(name):
    torch.compiler.reset()
    compiled = torch.compile(TORCH[name], fullgraph=True, backend="eager")
    got, expected = compiled(batch()), TORCH[name](batch())
    assert type(got) is type(expected)
    torch.testing.assert_close(list(got), list(expected))


def test_what_the_compiler_reorders_or_cannot_trace_is_still_right():
    def step(x):
        x -= ROW
        x /= ROW
        x += x % ROW + x // ROW
        x = torch.cat((x, ~(x > 0)), -1)[..., None]
        return (x @ x.transpose(2, 3))[torch.tensor([2, 0])]

    torch.compiler.reset()
    got = torch.compile(step, backend="eager")(batch())
    torch.testing.assert_close(list(got), list(step(batch())))


@pytest.mark.parametrize("product", [lambda x: MATRIX @ x, lambda x: MATRIX.matmul(x)])
def test_the_compiler_keeps_the_order_of_a_product(product):
    torch.compiler.reset()
    allowed = torch.compile(lambda x: x @ MATRIX, fullgraph=True, backend="eager")
    assert torch.equal(allowed(batch()).values, batch().values @ MATRIX)
    with pytest.raises(ValueError, match="must come first"):
        torch.compile(product, backend="eager")(batch())


def test_one_graph_serves_all_batches_and_checks_their_offsets():
    def step(x, tags):
        x = (x + x.positions[..., None] * x.sequence_ids[..., None])[tags != 0]
        return F.cross_entropy(x[:, :2], tags[tags != 0][:, :2])

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([4, 0, 5], [2, 3, 3, 5]):
            x = batch(lengths)
            x.values.requires_grad_()
            tags = Ragged.from_lengths(torch.arange(sum(lengths)) % 3, lengths)
            ours, eager = (torch.autograd.grad(f(x, tags), x.values) for f in (compiled, step))
            torch.testing.assert_close(ours, eager)
        with pytest.raises(RuntimeError, match="different offsets"):
            compiled(x, Ragged.from_lengths(tags.values, lengths[::-1]))


REFUSED = [
    (lambda x: x + batch([3, 1, 2]), "different offsets"),
    (lambda x: x + x.with_lod([0, 3], x.offsets), "different offsets"),
    (lambda x: torch.cat([x, batch([6])], -1), "different offsets"),
    (lambda x: x[batch([3, 1, 2])[..., 0] > 0], "different offsets"),
    (lambda x: F.cross_entropy(x, batch([3, 1, 2]).argmax(-1)), "different offsets"),
    (lambda x: x + MATRIX, "does not line up"),
    (lambda x: MATRIX * x, "does not line up"),
    (lambda x: x[..., 0] + ROW, "does not line up"),
    (lambda x: x[..., 0] + ROW.tolist(), "does not line up"),
    (lambda x: x - x.mean(1), "does not line up"),
    (lambda x: x - x.mean(1, keepdim=True)[:2], "does not line up"),
    (lambda x: F.mse_loss(x, MATRIX), "does not line up"),
    (lambda x: F.linear(x, MATRIX, MATRIX), "does not line up"),
    (lambda x: np.sum(x.numpy(), where=MATRIX.numpy() > 0), "does not line up"),
    (lambda x: x.numpy().mean(-1, where=(MATRIX > 0).tolist()), "does not line up"),
    (lambda x: np.var(x.numpy(), mean=MATRIX.numpy()), "does not line up"),
    (lambda x: np.sum(x.numpy(), None, None, None, False, 0, MATRIX.numpy() > 0), "by its name"),
    (lambda x: x * x[..., 0], "do not line up"),
    (lambda x: F.softmax(x, 0), "is the batch"),
    (lambda x: F.softmax(x), "no axis named"),
    (lambda x: F.normalize(x), "is ragged"),
    (lambda x: torch.cat([x, MATRIX], -1), "no dense array"),
    (lambda x: torch.cat([x, MATRIX], 1), "must have the axes"),
    (lambda x: torch.stack([x, x], 1), "is ragged"),
    (lambda x: x.flip(-1, 0), "is the batch"),
    (lambda x: x.flip(1, -2), "named twice"),
    (lambda x: x.roll(1), "no axis named"),
    (lambda x: F.pad(x, (0, 0, 0, 0, 1, 0)), "can grow"),
    (lambda x: F.pad(x, (0, 0, -2, 0)), "too short"),
    (lambda x: x.gather(1, torch.ones(3, 1, 6).long()), "outside its sequence"),
    (lambda x: x.gather(1, -torch.ones(3, 1, 6).long()), "outside its sequence"),
    (lambda x: x.gather(1, x[:2].long()), "has 2 sequences"),
    (lambda x: np.full_like(x.numpy(), MATRIX.numpy()), "does not line up"),
    (lambda x: np.zeros_like(x.numpy(), shape=(6, 2)), "Leave shape= out"),
    (lambda x: x.cumprod(1), "is ragged"),
    (lambda x: x.sum(0), "is the batch"),
    (lambda x: x.sum(()), "is empty"),
    (lambda x: x.sum(3), "out of range"),
    (lambda x: x.numpy().sum(1, initial=1), "initial= is not supported"),
    (lambda x: x.prod(1), "not defined along"),
    (lambda x: x.argmax(), "no axis named"),
    (lambda x: x.squeeze(), "no axis named"),
    (lambda x: x.transpose(1, 2), "is ragged"),
    (lambda x: x.reshape(-1, 6), "must start with"),
    (lambda x: torch.where(x > 0), "indices"),
    (lambda x: MATRIX @ x, "must come first"),
    (lambda x: x @ x, "ragged axis"),
    (lambda x: x @ MATRIX.expand(6, 6, 6), "ragged axis"),
    (lambda x: nn.Linear(6, 6)(x[..., 0]), "ragged axis"),
    (lambda x: F.linear(MATRIX, x), "only the first"),
    (lambda x: nn.LayerNorm((6, 6))(x), "ragged axis"),
    (lambda x: nn.BatchNorm1d(6)(x[..., 0]), "vector of channels"),
    (lambda x: nn.Dropout1d()(x), "not defined"),
    (lambda x: nn.Conv1d(6, 6, 1)(x), "nopad.nn.Conv1d"),
    (lambda x: nn.LSTM(6, 6, batch_first=True)(x), "nopad.nn.LSTM"),
    (lambda x: F.scaled_dot_product_attention(x, x, x), "nopad.attention"),
    (lambda x: F.cross_entropy(x, torch.arange(6)), "takes two Ragged"),
    (lambda x: F.kl_div(x, x, reduction="batchmean"), "ambiguous"),
    (lambda x: torch.add(x, 1, out=torch.empty(6, 6)), "out="),
    (lambda x: MATRIX.clone().add_(x), "in place"),
    (lambda x: x[x > 0], "one boolean per row"),
    (lambda x: x[:, 1], "too short"),
    (lambda x: x[:, -2], "too short"),
    (lambda x: x[:, None], "outermost"),
    (lambda x: x[:, [0]], "outermost"),
    (lambda x: x[..., None, None][..., [0], :, [0]], "one vector"),
    (lambda x: np.tanh(x), "Use torch's"),
    (lambda x: np.asarray(batch([2, 2]).numpy()), "to_padded"),
    (lambda x: MATRIX.numpy()[x.argmax(-1).numpy()], "nopad.take"),
    (lambda x: np.add.reduce(x.numpy()), "not defined"),
    (lambda x: np.add(x.numpy(), 1, out=np.empty((6, 6))), "out="),
    (lambda x: np.cumsum(x.numpy()), "no axis named"),
    (lambda x: np.median(x.numpy()), "not defined"),
    (lambda x: MATRIX[x[..., 0] > 0], "only as integers"),
    (lambda x: MATRIX[:, x.argmax(-1)], "only as integers"),
    (lambda x: operator.setitem(MATRIX.clone(), 0, x), "only as integers"),
    (lambda x: operator.setitem(x, x > 0, -x), "picks elements"),
    (lambda x: operator.setitem(x, x[..., 0] < 9, MATRIX[None]), "does not line up"),
    (lambda x: F.linear(x, x), "only the first"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_what_would_mix_rows_is_refused(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(batch())


def test_every_method_is_one_of_numpy_or_torch():
    methods = [name for name in vars(_Methods) if name[0] != "_"]
    assert [m for m in methods if not hasattr(torch.Tensor, m) and not hasattr(np.ndarray, m)] == []


def test_losses_and_running_statistics_take_each_row_as_a_sample():
    x, norm = batch(), nn.BatchNorm1d(6).eval()
    tags = x.argmin(-1)
    norm.running_mean += ROW
    assert torch.equal(norm(x).values, norm(x.values))
    assert nn.CrossEntropyLoss(ROW)(x, tags) == F.cross_entropy(x.values, tags.values, ROW)
    assert F.nll_loss(x, tags, reduction="none").lengths.tolist() == LENGTHS
    assert F.mse_loss(x, 2 * x) == F.mse_loss(x.values, 2 * x.values)
    assert (x.sum(), x.max()) == (x.values.sum(), x.values.max())


def test_numpy_operands_keep_the_gradient():
    x = batch()
    x.values.requires_grad_()
    (np.full(6, 2, np.float32) * x + x.detach().numpy()).sum().backward()
    assert (x.values.grad == 2).all()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_rows(lengths):
    x = batch(lengths)
    y = MODULES(x.view(len(x), None, -1))[:, 1:] + x[:, 1:].positions[..., None]
    assert (y.shape, y.values.shape) == ((len(lengths), None, 3), (0, 3))
    assert (x > 0).sum(1).tolist() == x.sum(1).tolist() == [[0] * 6] * len(lengths)


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_axes_count_every_level(kind):
    x = Ragged(kind(np.arange(12.0).reshape(6, 2)), *LOD)
    assert (x.shape, x.ndim, x.dtype, str(x.device)) == (
        (3, None, None, 2),
        4,
        x.values.dtype,
        "cpu",
    )
    assert as_lists(x.sum(2)) == as_lists(x.sum(-2)) == as_lists(nopad.sequence_pool(x, "sum"))
    assert as_lists(x.sum(3)) == [[[1, 5], []], [], [[9], [13, 17, 21]]]
    assert as_lists(x.positions) == [[[0, 1], []], [], [[0], [0, 1, 2]]]
    assert as_lists(x.sequence_ids.sum(2)) == [[0, 0], [], [2, 9]]
    assert as_lists(x[x.positions != 1][..., 0]) == [[[0], []], [], [[4], [6, 10]]]
    with pytest.raises(ValueError, match=r"axis 1 of shape \(3, None, None, 2\) is ragged"):
        x.sum(1)


@given(nested_batches(), st.lists(st.slices(4), min_size=4, max_size=4))
def test_slices_match_those_of_lists(sample, spans):
    def sliced(items, spans):
        return [sliced(item, spans[1:]) for item in items[spans[0]]] if spans else items

    x, lists = sample
    chosen = x[tuple(spans[: x.ndim])]
    assert as_lists(Ragged(chosen.values, *chosen.lod)) == sliced(lists, spans[: x.ndim])


def test_truth_and_hashing():
    x = batch()
    assert (bool(x), bool(x[:0]), bool(x * 0)) == (1, 0, 1)
    assert {x: 1, batch(): 2}[x] == 1
    assert x not in (None, "x")
    never = x > 99
    derived = never[:1], never[:, 1:], never.clone(), never.numpy(), Ragged.from_list(list(never))
    for comparison in (x == x, ~(x > 0) & (x < 1), never.all(-1), *derived):
        with pytest.raises(ValueError, match=r"\.any\(\)"):
            bool(comparison)


def test_augmented_assignment_changes_no_input():
    x = y = batch()
    y += 1
    assert torch.equal(x.values, batch().values)
    assert torch.equal(y.values, x.values + 1)


def test_the_levels_of_nested_lists_never_depend_on_their_lengths():
    assert [level.tolist() for level in Ragged.from_list(NESTED, levels=2).lod] == LOD
    assert as_lists(Ragged.from_list([NESTED, []], levels=3)) == [NESTED, []]
    even = [[[1, 2], [3, 4]], [[5, 6]]]
    assert Ragged.from_list(even).shape == (2, None, 2)
    assert Ragged.from_list(even, levels=2).shape == (2, None, None)
    uneven = [[np.ones((2, 3))], [np.ones((1, 3))]]
    for lists, levels, needed in [
        (NESTED, None, 2),
        (NESTED, 1, 2),
        (uneven, None, 2),
        ([NESTED], 2, 3),
    ]:
        with pytest.raises(ValueError, match=f"pass levels={needed}"):
            Ragged.from_list(lists, levels=levels)
        assert len(Ragged.from_list(lists, levels=needed).lod) == needed
    with pytest.raises(ValueError, match="does not form an array"):
        Ragged.from_list([[1, [2]]])
