"""A Ragged as an array under the compiler, a trace and both ONNX exporters."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nopad.nn
from nopad import Ragged


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def batch(lengths=(5, 2, 3)):
    return Ragged.from_lengths(torch.randn(sum(lengths), 8), lengths)


def assert_same(got, expected):
    assert got.lengths.tolist() == expected.lengths.tolist()
    torch.testing.assert_close(got.values, expected.values)


def test_any_number_may_be_a_symbol():
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    layers = torch.nn.Sequential(torch.nn.LeakyReLU(), nopad.nn.convert(encoder))

    def step(x, factor, heads):
        y = (factor * layers(x) / x.shape[0]).clamp(max=factor) + x.size(-1) ** -0.5
        return y.view(x.shape[0], -1, heads, x.shape[-1] // heads).roll(heads, 1)[:, :heads]

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="eager")
    for args in [(batch(), 1.5, 2), (batch([4, 7]), 2.5, 4)]:
        assert_same(compiled(*args), step(*args))


@pytest.mark.parametrize("by_name", [False, True])
def test_a_checkpoint_is_part_of_the_graph(by_name):
    lstm, norm, x = nopad.nn.LSTM(8, 8), torch.nn.LayerNorm(8), batch()

    def block(x, scale):
        return torch.tanh(x + norm(lstm(x)[0])) * scale

    def loss(x):
        if by_name:
            return checkpoint(block, x=x, scale=2, use_reentrant=False).sum()
        return checkpoint(block, 2 * x, 2, use_reentrant=False).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(f(x), [*lstm.parameters()]) for f in (compiled, loss)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "layer",
    [
        nopad.nn.Conv1d(8, 2, 3, stride=2, padding=1),
        torch.nn.MaxPool1d(2),
    ],
)
def test_lengths_may_change_without_fullgraph(layer):
    compiled = torch.compile(lambda x: torch.tanh(layer(2 * x)), backend="eager")
    x = batch([5, 13, 4, 2])
    assert_same(compiled(x), torch.tanh(layer(2 * x)))


def _in_place_product(x):
    x @= torch.ones(8, 2)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[~(x[..., 0] > 0)] * ~1,
        lambda x: x[..., None] @ x[..., None, :],
        _in_place_product,
        lambda x: torch.cat((x, 2 * x), -1),
        lambda x: torch.cat(tensors=(torch.ones(3, 1, 8), x), dim=1),
        lambda x: torch.stack(x.chunk(2, -1), dim=2),
    ],
)
def test_operators_and_tuples_stay_in_the_graph(function):
    x = batch()
    assert_same(torch.compile(function, fullgraph=True, backend="eager")(x), function(x))


def test_so_they_do_as_the_first_thing_that_a_process_compiles(run_python):
    code = """
import torch
from nopad import Ragged
x = Ragged.from_lengths(torch.arange(3), [2, 1])
print(torch.compile(lambda x: ~x, fullgraph=True, backend="eager")(x).tolist())
"""
    assert run_python("-c", code).strip() == "[[-1, -2], [-3]]"


def test_a_tensor_takes_ragged_ids_in_a_graph():
    def look_up(x):
        return torch.eye(8)[x.argmax(-1)]

    x = batch()
    assert_same(torch.compile(look_up, fullgraph=True, backend="eager")(x), look_up(x))


class Model(torch.nn.Module):
    def forward(self, a, a_offsets, b, b_offsets):
        a, b = Ragged(a, a_offsets), Ragged(b, b_offsets)
        return (a + b - a.mean(1, keepdim=True)).cumsum(1)[:, 1]


def deployed(how, example, path):
    if how == "trace":
        return torch.jit.trace(Model(), example)
    onnxruntime, names = pytest.importorskip("onnxruntime"), list("abcd")
    sizes = {"dynamic_axes": {name: [0] for name in names}}
    if how == "onnx":
        sizes = {"dynamic_shapes": [{0: torch.export.Dim.AUTO}] * 4}
    torch.onnx.export(
        Model().eval(), example, path, input_names=names, dynamo=how == "onnx", **sizes
    )
    run = onnxruntime.InferenceSession(path).run
    return lambda *args: torch.from_numpy(
        run(None, {name: it.numpy() for name, it in zip(names, args, strict=True)})[0]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["trace", "onnx", "onnx-by-tracing"])
def test_a_deployed_model_keeps_its_checks(how, tmp_path):
    def arguments(ours, theirs):
        return (
            torch.randn(ours[-1]),
            torch.tensor(ours),
            torch.randn(ours[-1]),
            torch.tensor(theirs),
        )

    offsets = [0, 3, 7] if how == "onnx" else [0, 7]  # a trace must not keep its batch of one
    model = deployed(how, arguments(offsets, offsets), tmp_path / "model.onnx")
    good = arguments([0, 2, 5, 9], [0, 2, 5, 9])
    torch.testing.assert_close(model(*good), Model()(*good))
    for bad in (arguments([0, 3, 6], [0, 2, 6]), arguments([0, 1, 6], [0, 1, 6])):
        with pytest.raises(Exception, match=r"out of (range|data bounds|DATA bounds)"):
            model(*bad)
