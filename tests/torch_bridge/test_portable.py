"""All that the portable forms give, for each row of the operator table."""

import pkgutil
import weakref
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import nopad
import nopad.nn
from nopad import Ragged
from nopad.cpu.compiler.target import VECTOR_BITS
from nopad.ops.operator import Operator
from nopad.torch_bridge import internals, portable, registry
from tests.table import (
    LENGTHS,
    arrays_of,
    as_torch,
    assert_close,
    gradients,
    is_float,
    map_arrays,
    operators,
)

ALL = operators()
DIFFERENTIABLE = [op for op in ALL if op.differentiable]
DENSE = [op for op in DIFFERENTIABLE if not op.name.startswith("dot")]  # torch.func has no CSR
SHORT = [2, 0, 4, 1]
DEFINED = [
    value
    for path in Path(nopad.__file__).parent.glob("ops/*/definitions.py")
    for value in vars(import_module(f"nopad.ops.{path.parent.name}.definitions")).values()
    if isinstance(value, Operator)
]


def _of_floats(call, args):
    """`call` as a function from float tensors to float tensors, and its arguments."""

    def function(*floats):
        given = iter(floats)
        result = call(*map_arrays(lambda a: next(given) if is_float(a) else a, args))
        return tuple(array for array in arrays_of(result) if is_float(array))

    return function, tuple(array for array in arrays_of(args) if is_float(array))


def _finite(function):
    return lambda *args: tuple(y.masked_fill(y.isinf(), 0) for y in function(*args))


@pytest.fixture
def without_back_ends(monkeypatch):
    monkeypatch.setattr(internals, "WATCHERS", [lambda: True])
    monkeypatch.setattr(Operator, "has_back_end", lambda *_: False)


def test_every_differentiable_operator_has_a_portable_form():
    assert [op.name for op in DEFINED if op.gradient and not op.portable] == []


def test_every_back_end_that_an_operator_names_exists():
    named = [part for op in DEFINED for part in (op.gpu, op.onnx, op.portable)]
    named = [part for part in named if hasattr(part, "_path")]  # the rest are functions already
    assert named
    assert all(callable(pkgutil.resolve_name(part._path)) for part in named)


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_ordinary_calls_never_take_it(op, rng, monkeypatch):
    monkeypatch.setattr(portable, "run", None)
    args = as_torch(op.sample(rng, SHORT), "float64")
    assert_close(gradients(op.call(*args), args), gradients(op.reference(*args), args), 1e-11)


@pytest.mark.usefixtures("without_back_ends")
@pytest.mark.parametrize("op", ALL, ids=str)
class TestDeviceWithNoBackEnd:
    @pytest.mark.parametrize("batch", LENGTHS)
    def test_values_and_gradients(self, op, batch, rng):
        args = as_torch(op.sample(rng, LENGTHS[batch]), "float64")
        result, expected = op.call(*args), op.reference(*args)
        assert_close(result, expected, 1e-11)
        if op.differentiable:
            assert_close(gradients(result, args), gradients(expected, args), 1e-11)

    def test_bad_input(self, op, rng):
        for args, error, pattern in op.bad(*op.sample(rng, LENGTHS["mixed"])):
            with pytest.raises(error, match=pattern):
                op.call(*as_torch(args, "float64"))


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_gradgradcheck(op, rng):
    function, floats = _of_floats(op.call, as_torch(op.sample(rng, [2, 3, 0, 1]), "float64"))
    floats = [(x + torch.rand_like(x) / 100).detach().requires_grad_() for x in floats]  # no ties
    assert torch.autograd.gradgradcheck(_finite(function), floats, fast_mode=True)


@pytest.mark.parametrize("op", DENSE, ids=str)
def test_forward_mode(op, rng):
    args = as_torch(op.sample(rng, SHORT), "float64")
    (function, floats), (reference, _) = _of_floats(op.call, args), _of_floats(op.reference, args)
    tangents = tuple(map(torch.randn_like, floats))
    expected = torch.autograd.functional.jvp(reference, floats, tangents)
    assert_close(torch.func.jvp(function, floats, tangents), expected, 1e-10)
    with forward_ad.dual_level():
        duals = function(*map(forward_ad.make_dual, floats, tangents))
        assert_close([forward_ad.unpack_dual(y).tangent for y in duals], expected[1], 1e-10)


@pytest.mark.parametrize("op", DENSE, ids=str)
def test_vmap_of_grad(op, rng):
    function, floats = _of_floats(op.call, as_torch(op.sample(rng, SHORT), "float64"))

    def loss(floats):
        return sum(y.sin().sum() for y in _finite(function)(*floats))

    samples = [floats, tuple(x * 0.5 for x in floats)]
    found = torch.vmap(torch.func.grad(loss))(tuple(map(torch.stack, zip(*samples, strict=True))))
    for at, sample in enumerate(samples):
        assert_close([x[at] for x in found], torch.autograd.grad(loss(sample), sample), 1e-10)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", ALL, ids=str)
def test_a_trace_is_right_or_refused(op, rng):
    example, other = (as_torch(op.sample(rng, n), "float64") for n in ([3, 2, 4], [1, 6, 2]))
    tree = torch.utils._pytree
    leaves, spec = tree.tree_flatten(example)

    def tensors_of(args):
        return tuple(leaf for leaf in tree.tree_leaves(args) if torch.is_tensor(leaf))

    def function(*tensors):
        given = iter(tensors)
        args = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return tensors_of(op.call(*tree.tree_unflatten(args, spec)))

    try:
        traced = torch.jit.trace(function, tensors_of(example), check_trace=False)
    except RuntimeError as error:
        if "jit.trace" not in str(error):
            raise
    else:
        assert_close(traced(*tensors_of(other)), function(*tensors_of(other)), 1e-11)


def _loss(x):
    batch = Ragged.from_lengths(x, [3, 2])
    return nopad.crf_loss(batch, batch.with_values(torch.arange(5) % 4), torch.eye(4)).sum()


def test_an_input_edited_in_place_spoils_only_the_second_derivative():
    leaf = torch.randn(5, 4, requires_grad=True)
    loss = _loss(x := leaf.clone())
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, leaf, create_graph=True)
    assert_close(torch.autograd.grad(loss, leaf), torch.autograd.grad(_loss(leaf), leaf), 0)


def test_backward_lets_go_of_the_inputs():
    x = torch.randn(5, 4, requires_grad=True).clone()
    loss, held = _loss(x), weakref.ref(x)
    del x
    loss.backward()
    assert held() is None


def test_second_derivative_through_a_checkpoint():
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: checkpoint(_loss, x, use_reentrant=False), [x])


def test_second_derivative_where_one_input_comes_from_another():
    def loss(x):
        return nopad.crf_marginals(Ragged.from_lengths(x, [3, 1]), x, x[0], x[0]).values[:, 0].sum()

    x = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    slopes = [torch.autograd.grad(loss(x), x, create_graph=keep) for keep in (True, False)]
    assert_close(*slopes, 1e-11)


def test_vmap_refuses_lengths_that_differ_by_sample():
    def pool(lengths):
        return nopad.sequence_pool(Ragged.from_lengths(torch.ones(3), lengths), "sum")

    with pytest.raises(RuntimeError, match="vmap cannot map over lengths"):
        torch.vmap(pool)(torch.tensor([[1, 2], [2, 1]]))


def test_vmap_refuses_masks_that_differ_by_sample():
    crf, tags = nopad.nn.CRF(2), torch.zeros(3, 1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="vmap cannot map over lengths"):
        torch.vmap(crf, (None, None, 0))(torch.ones(3, 1, 2), tags, torch.ones(2, 3, 1).bool())


def test_vmap_checks_every_sample():
    with pytest.raises(IndexError, match=r"input\[1\] is 7"):
        torch.vmap(nopad.nn.Embedding(5, 2), 1)(torch.tensor([[0, 1, 2], [3, 4, 7]]))


def test_a_graph_names_the_source_and_the_vector_width(monkeypatch, tmp_path):
    """Inductor's cache keeps the shapes of saved tensors, and tells graphs apart by their text."""
    trace = make_fx(lambda x, cuts: nopad.sequence_pool(Ragged(x, cuts), "sum"), None, "fake")
    build = f"{registry._name_source()}/{VECTOR_BITS}"
    assert build in trace(torch.ones(3), torch.tensor([0, 3])).code

    (rule := tmp_path / "ops/crf/definitions.py").parent.mkdir(parents=True)
    monkeypatch.setattr(registry, "__file__", tmp_path / "ops/registry.py")
    names = set()
    for source in "old", "new":
        rule.write_text(source)
        names.add(registry._name_source())
    assert len(names) == 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: nopad.ctc_loss(x, nopad.Ragged.from_list([[1]]), normalize=False),
        lambda x: nopad.crf_loss(x, x.with_values([0, 1]), torch.eye(2)),
    ],
    ids=["ctc_loss", "crf_loss"],
)
def test_a_finite_mask_that_no_path_avoids_is_refused(loss):
    scores = torch.tensor([[1, 2], [-1e30, -1e30]])
    with pytest.raises(ValueError, match="every path of sequence 0 meets a score near -1e"):
        torch.func.grad(lambda x: loss(nopad.Ragged.from_lengths(x, [2])).sum())(scores)
