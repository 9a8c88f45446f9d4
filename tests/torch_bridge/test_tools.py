"""Layers by tools: each row of the table in docs/deployment.md, on each layer."""

import copy
import io
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nopad import Ragged, nn
from nopad.cpu.instructions import has_bfloat16_dot
from tests.torch_bridge.layers import LAYERS, build

pytestmark = pytest.mark.filterwarnings("ignore")
RAGGED = [name for name in LAYERS if name.endswith("ragged")]
PACKED = ["GRU-packed"]  # torch's own packing has only a first derivative, and no fake form
WEIGHTLESS = ["CTCLoss"]
PRIVATE = ["Conv1d", "Embedding", "EmbeddingBag"]  # those that Opacus can train
ROWS = {"autograd.Function", "DataParallel"}  # `test_functions.py` and `test_trainers.py` run these


def tool(*rows, but=()):
    """Run a test on every layer but some, on behalf of the table's `rows`."""
    ROWS.update(rows)
    return pytest.mark.parametrize("name", [name for name in LAYERS if name not in but])


def leaves_of(model, args):
    floats = [arg.requires_grad_() for arg in args if arg.is_floating_point()]
    return floats + list(model.parameters())


def outcome(model, args, call=None):
    """The result, and the gradients of the float arguments and the parameters."""
    leaves, result = leaves_of(model, args), (model if call is None else call)(*args)
    return result, torch.autograd.grad(result.sin().sum(), leaves)


def loss_of(model):
    return lambda weights, *args: functional_call(model, weights, args).sin().sum()


def a_matrix(model):
    return next(name for name, weight in model.layer.named_parameters() if weight.ndim >= 2)


@tool("torch.compile", but=PACKED)
def test_compile(name):
    model, args, _ = build(name)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=name not in ("CRF", "CTCLoss"))
    assert_close(outcome(model, args, compiled), outcome(model, args))


@tool("torch.export", but=PACKED)
def test_export(name):
    model, args, _ = build(name)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, args), file)
    # The same sizes, with the lengths and all else in another order.
    other = [arg.flip(-1) if arg.ndim < 3 and name != "CTCLoss" else arg for arg in args]
    if name == "CTCLoss":
        other[2:] = args[2].flip(0), args[3].flip(0)
    assert_close(outcome(torch.export.load(file).module(), other), outcome(model, other))


@tool("torch.jit.trace")
def test_trace_follows_new_lengths_and_trains(name):
    model, example, other = build(name)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, example), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_close(outcome(loaded, other), outcome(model, other))


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: Ragged.from_list([a, b]),
        lambda a, b: Ragged.from_lengths(torch.cat([a, b]), [a.shape[0], b.shape[0]]),
        lambda a, b: Ragged(torch.cat([a, b]), [0, a.shape[0], a.shape[0] + b.shape[0]]),
    ],
    ids=["from_list", "from_lengths", "offsets"],
)
def test_trace_follows_lengths_that_are_sizes(join):
    traced = torch.jit.trace(lambda a, b: join(a, b).sum(1), (torch.ones(2), torch.ones(3)))
    assert traced(torch.ones(4), torch.ones(1)).tolist() == [4, 1]


def test_traces_load_in_a_new_process(run_python, tmp_path):
    for name in LAYERS:
        model, example, other = build(name)
        torch.jit.trace(model, example, check_trace=False).save(tmp_path / f"{name}.trace")
        torch.save((other, model(*other)), tmp_path / f"{name}.call")
    code = """
import pathlib, sys, torch, nopad.nn
for path in pathlib.Path(sys.argv[1]).glob("*.trace"):
    args, expected = torch.load(path.with_suffix(".call"))
    torch.testing.assert_close(torch.jit.load(path)(*args), expected)
    print(path.stem)
"""
    assert sorted(run_python("-c", code, tmp_path).split()) == sorted(LAYERS)


@tool("torch.jit.script")
def test_script_is_refused(name):
    with pytest.raises(RuntimeError, match=r"torch.jit.script cannot compile nopad.nn.\w+"):
        torch.jit.script(build(name)[0])


@tool("torch.fx", but=RAGGED + PACKED)
def test_fx_keeps_the_layer_whole(name):
    model, args, _ = build(name)
    calls = []
    model.layer.register_forward_hook(lambda *_: calls.append(1))
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["layer"]
    assert_close(traced(*args), model(*args))
    assert len(calls) == 2


def test_fx_says_how_to_make_a_ragged():
    with pytest.raises(TypeError, match=r"Ragged.from_lengths: .* under torch.fx.wrap"):
        torch.fx.symbolic_trace(build("LSTM-ragged")[0])


@tool("Second derivatives", but=PACKED)
def test_second_derivatives(name):
    model, args, _ = build(name)
    leaves = leaves_of(model, args)
    # The check nudges the leaves in place, so the model sees that.
    assert torch.autograd.gradgradcheck(lambda *_: model(*args), leaves, fast_mode=True)


@tool("Forward mode", but=PACKED)
def test_forward_mode(name):
    model, args, _ = build(name)
    weights = dict(model.named_parameters())
    floats = [arg for arg in args if arg.is_floating_point()]

    def loss(floats, weights):
        return loss_of(model)(weights, *floats, *args[len(floats) :])

    ones = torch.utils._pytree.tree_map(torch.ones_like, (floats, weights))
    expected = sum(gradient.sum() for gradient in outcome(model, args)[1])
    assert_close(torch.func.jvp(loss, (floats, weights), ones)[1], expected)


@tool("torch.func", but=PACKED + WEIGHTLESS)
def test_gradients_per_sample(name):
    model, (x, *rest), _ = build(name)
    weights, samples = dict(model.named_parameters()), torch.stack([x, x.flip(0)])
    found = vmap(lambda x: grad(loss_of(model))(weights, x, *rest))(samples)
    for at, sample in enumerate(samples):
        expected = outcome(model, (sample.clone(), *rest))[1][-len(weights) :]
        assert_close([gradient[at] for gradient in found.values()], list(expected))


@tool("torch.func", but=PACKED + WEIGHTLESS)
def test_an_ensemble(name):
    (one, args, _), (two, _, _) = build(name), build(name)
    weights, _ = torch.func.stack_module_state([one, two])
    found = vmap(lambda own: functional_call(one, own, args))(weights)
    assert_close(found, torch.stack([one(*args), two(*args)]))


@tool("torch.func", but=PACKED)
def test_batched_gradients(name):
    model, args, _ = build(name)
    leaves, result = leaves_of(model, args), model(*args)
    weights = torch.randn(2, *result.shape, dtype=result.dtype)
    found = torch.autograd.grad(result, leaves, weights, retain_graph=True, is_grads_batched=True)
    assert_close([each[1] for each in found], list(torch.autograd.grad(result, leaves, weights[1])))


@tool("Autocast")
def test_autocast(name):
    model, args, _ = build(name)
    args = [arg.float() if arg.is_floating_point() else arg for arg in args]
    with torch.autocast("cpu", torch.bfloat16):
        result = model.float()(*args)
    uses_torch = "Cell" in name or "Attention" in name or name == "Conv1d"  # for its products
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in model.modules())
    is_rounded = uses_torch or (is_recurrent and has_bfloat16_dot())
    assert_close(result.float(), model(*args), rtol=0, atol=0.02 if is_rounded else 0)


@tool("Checkpointing")
def test_checkpoint_inference_mode_and_copies(name):
    model, args, _ = build(name)
    expected, file = outcome(model, args), io.BytesIO()
    saving = outcome(model, args, lambda *args: checkpoint(model, *args, use_reentrant=False))
    assert_close(saving, expected)
    torch.save(model, file)
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        with torch.inference_mode():
            assert_close(twin(*args), expected[0])


@tool("The meta device", but=WEIGHTLESS)
@pytest.mark.parametrize("assign", [False, True])
def test_built_on_the_meta_device(name, assign):
    model, args, _ = build(name)
    with torch.device("meta"):
        loaded = LAYERS[name][0]().double()
    assert all(weight.is_meta for weight in loaded.parameters())
    loaded = loaded if assign else loaded.to_empty(device="cpu")
    loaded.load_state_dict(model.state_dict(), assign=assign)
    assert_close(outcome(loaded, args), outcome(model, args))


@tool("Parametrisations", but=WEIGHTLESS)
@pytest.mark.parametrize("how", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_parametrised_and_copied(name, how):
    model, args, _ = build(name)
    plain, matrix = copy.deepcopy(model), a_matrix(model)
    how(model.layer, matrix)
    model.to("cpu").eval()(*args)
    getattr(plain.layer, matrix).data = getattr(model.layer, matrix).detach()
    assert_close(copy.deepcopy(model)(*args), plain(*args))


@tool("Parametrisations", but=WEIGHTLESS)
def test_pruned(name):
    model, args, _ = build(name)
    plain, matrix = copy.deepcopy(model), a_matrix(model)
    prune.l1_unstructured(model.layer, matrix, 0.5)
    getattr(plain.layer, matrix).data = getattr(model.layer, matrix).detach()
    assert_close(model(*args), plain(*args))


@tool("Module hooks", but=PACKED)
def test_hooks_fire_once(name):
    model, args, _ = build(name)
    plain, calls = outcome(model, args), []
    model.layer.register_forward_pre_hook(lambda *_: calls.append("pre"))
    model.layer.register_forward_hook(lambda *_: calls.append("forward"))
    model.layer.register_full_backward_hook(lambda *_: calls.append("backward"))
    model.layer.register_full_backward_pre_hook(
        lambda _, given: (2 * given[0], *given[1:]),
    )
    assert_close(outcome(model, args), (plain[0], [2 * gradient for gradient in plain[1]]))
    assert calls == ["pre", "forward", "backward"]


def test_hooks_see_ragged_going_forward_and_its_values_going_back():
    gru, seen, x = nn.GRU(3, 4), [], torch.randn(3, 3, requires_grad=True)
    gru.register_forward_hook(lambda _, args, result: seen.extend([args[0], result[0]]))
    gru.register_full_backward_hook(lambda _, inputs, outputs: seen.extend([*inputs, *outputs]))
    gru(Ragged.from_lengths(x, [2, 1]))[0].values.sum().backward()
    assert [type(item) for item in seen[:2]] == [Ragged, Ragged]
    assert_close(seen[2:], [x.grad, torch.ones(3, 4), None])


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    from torch.distributed.device_mesh import init_device_mesh

    store = torch.distributed.FileStore(str(tmp_path_factory.mktemp("fsdp") / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def input_gradients(model, args):
    args = [arg.clone().requires_grad_(arg.is_floating_point()) for arg in args]
    model(*args).sin().sum().backward()
    return [arg.grad for arg in args]


def test_a_freed_weight_is_never_read():
    layer, x = nn.Conv1d(3, 4, 1), torch.ones(2, 3, requires_grad=True)
    loss = layer(Ragged.from_lengths(x, [2])).sum()
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        loss.backward()


@tool("fully_shard", but=WEIGHTLESS)
def test_trains_when_sharded(name, mesh):
    from torch.distributed.fsdp import fully_shard

    model, args, _ = build(name)
    sharded = copy.deepcopy(model)
    fully_shard(sharded.layer, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    assert_close(*(input_gradients(one, args) for one in (sharded, model)))
    assert_trains_alike(model, sharded, lambda one: one(*args))


def test_sharded_blocks_take_and_return_ragged(mesh):
    from torch.distributed.fsdp import fully_shard

    blocks = [nn.Embedding(7, 3), nn.Conv1d(3, 4, 2, padding="same"), torch.nn.Linear(4, 2)]
    model, ids = torch.nn.Sequential(*blocks), Ragged.from_lengths(torch.arange(5), [2, 3])
    sharded = copy.deepcopy(model)
    for part in *sharded, sharded:
        fully_shard(part, mesh=mesh)
    assert_trains_alike(model, sharded, lambda one: one(ids).values)


def test_ddp_finds_the_parameters_behind_a_ragged_result(mesh):
    model, x = nn.Conv1d(8, 3, 3, padding=1), Ragged.from_lengths(torch.randn(5, 8), [3, 2])
    expected = torch.autograd.grad(model(x).square().sum(), model.weight)[0]
    model.spare = torch.nn.Linear(2, 2)
    shared = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        model.zero_grad()
        shared(x).square().sum().backward()
        assert_close(model.weight.grad, expected)


def assert_trains_alike(model, sharded, run):
    for one in model, sharded:
        optimiser = torch.optim.SGD(one.parameters(), lr=0.1)
        for _ in range(2):
            optimiser.zero_grad()
            run(one).sin().sum().backward()
            optimiser.step()
    assert_close([p.full_tensor() for p in sharded.parameters()], list(model.parameters()))


@tool("Opacus", but=WEIGHTLESS)
def test_opacus_is_right_or_refused(name):
    from opacus import GradSampleModule

    model, args, _ = build(name)
    if name not in PRIVATE:
        with pytest.raises(RuntimeError, match="Opacus"):
            GradSampleModule(model, strict=False)(*args)
        return
    private = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    private(*args).sin().sum().backward()
    found = [weight.grad_sample for weight in private.parameters()]
    for at, sample in enumerate(args[0].split(1)):
        expected = torch.autograd.grad(model(sample).sin().sum(), list(model.parameters()))
        assert_close([gradient[at] for gradient in found], list(expected))


@tool("Expanded weights", but=WEIGHTLESS)
def test_expanded_weights_are_right_or_refused(name):
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    model, args, _ = build(name)
    expanded = call_for_per_sample_grads(model, batch_size=2)
    if name not in ("Conv1d", "Embedding", "GRU", "GRU-packed", "RNN", "LSTM"):
        with pytest.raises(RuntimeError, match=r"(?i)expanded weights"):
            expanded(*args)
        return
    theirs = copy.deepcopy(model)
    if name == "Conv1d":  # torch's layer has no causal padding
        theirs.layer.padding = model.layer.padding = (1,)
    if name in ("GRU", "Embedding"):  # these take the batch first
        args = (args[0].transpose(0, 1),)
    call_for_per_sample_grads(nn.to_torch(theirs), batch_size=2)(*args).sin().sum().backward()
    expanded(*args).sin().sum().backward()
    assert_close(*([it.grad_sample for it in one.parameters()] for one in (model, theirs)))


def test_expanded_weights_name_an_option_that_torch_lacks():
    from opacus.grad_sample import GradSampleModuleExpandedWeights

    with pytest.raises(RuntimeError, match="torch's layer, which lacks peepholes"):
        GradSampleModuleExpandedWeights(nn.LSTM(3, 4, peepholes=True))(torch.ones(2, 2, 3))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_opacus_on_bags_with_offsets(mode):
    from opacus import GradSampleModule

    bag, ids = nn.EmbeddingBag(4, 2, mode=mode), torch.tensor([1, 1, 2, 3, 1])
    each = [bag(part[None]).sin().sum() for part in ids.split([3, 2])]
    expected = torch.stack([torch.autograd.grad(loss, bag.weight)[0] for loss in each])
    private = GradSampleModule(bag)
    private(ids, torch.tensor([0, 3])).sin().sum(1).mean().backward()
    assert_close(bag.weight.grad_sample, expected)
    with pytest.raises(RuntimeError, match="Opacus miscounts"):
        private(ids, torch.tensor([0, 3]), per_sample_weights=torch.ones(5))


@tool("quantize_dynamic", but=["CRF", *WEIGHTLESS])
def test_quantize_dynamic_refuses_a_layer_that_it_would_skip(name):
    model = build(name)[0].float()
    kind = type(model.layer)
    requests = [{kind}, {"layer"}, {getattr(torch.nn, kind.__name__)}]
    for request in requests + [None] * name.startswith(("LSTM", "GRU")):
        with pytest.raises(
            RuntimeError, match=f"leave nopad.nn.{kind.__name__} as it is.*to_torch"
        ):
            torch.ao.quantization.quantize_dynamic(model, request)


def test_quantize_dynamic_takes_the_layers_around_ours():
    model = torch.nn.ModuleList([nn.LSTM(3, 4), torch.nn.Linear(4, 2)])
    small = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    assert [bool(list(layer.parameters())) for layer in small] == [True, False]


def test_quantize_dynamic_works_after_to_torch():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*nopad")
        small = torch.ao.quantization.quantize_dynamic(nn.to_torch(build("GRU")[0].float()))
    assert not list(small.parameters())


def test_every_documented_tool_is_run():
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    table = page.partition("| Tool | Support |\n| --- | --- |\n")[2].partition("\n\n")[0]
    documented = {re.match(r"\| `?([^`,|]+)", row)[1].strip() for row in table.splitlines()}
    assert documented - {"torch.onnx.export"} == ROWS  # `export/` runs that one
