"""The recurrent operator as a function of its weights. The modules and `compat` call this."""

from collections.abc import Callable, Mapping
from typing import Any

from nopad import torch_bridge as bridge
from nopad.cpu.instructions import has_bfloat16_dot
from nopad.gpu.routing import on_gpu
from nopad.ops.prepared import once_per_kind
from nopad.ops.rnn.definitions import LAYER
from nopad.ops.rnn.options import Options, parse_options
from nopad.ops.rnn.shapes import Network, describe, layers_of, order_of, split_state
from nopad.tensors.arrays import Array, is_torch, namespace
from nopad.tensors.checks import as_floats, check_shape, in_dtype_of
from nopad.tensors.ragged import Ragged, check_ragged, count_sequences, shape_of, with_result
from nopad.tensors.shape import Shape
from nopad.torch_bridge.forms import may_train, unless_jit_traced, unless_traced, unless_transformed

HAS_BFLOAT16 = has_bfloat16_dot()  # without the instruction, float32 is faster too


def recur(
    op: str,
    mode: str,
    x: Ragged,
    state: Any,
    weights: Mapping[str, Array],
    *,
    dropout: float = 0.0,
    with_cells: bool = False,
    **options: Any,
) -> tuple[Ragged, Any, Any]:
    """`run`, with the options as keyword arguments."""
    return run(op, parse_options(op, mode, options), x, state, weights, dropout, with_cells)


def run(
    op: str,
    options: Options,
    x: Ragged,
    state: Any,
    weights: Mapping[str, Array],
    dropout: float = 0.0,
    with_cells: bool = False,
) -> tuple[Ragged, Any, Any]:
    """Run every layer over the innermost sequences of `x`.

    The weights are packed anew on each call, so they are never stale. Dropout acts between layers,
    and on tensors only: NumPy callers are not training.

    Returns:
        The last layer's outputs; its cell states if `with_cells`, else None; the final state.
    """
    check_cells(op, options, with_cells)
    given = x, *split_state(op, options.mode, state), *weights.values()
    (network, order), arrays = _check((op, options, *weights), *given, may_lend=not dropout)
    values, h, c, *floats, batch = arrays
    floats = [floats[at] for at in order]
    if HAS_BFLOAT16 and _is_under_autocast(x.values):
        network = network._replace(in_bfloat16=True)

    if type(batch) is Shape:  # the arrays are lent
        results = _run_in_turn(values, network, batch, h, c, floats, 0, with_cells, _run_on_host)
        y, cells, h, c = results if values is x.values else bridge.eager.to_tensors(results)
    else:
        y, cells, h, c = results = run_layers(network, values, x, h, c, floats, dropout, with_cells)
        if values is not x.values:
            y, cells, h, c = [in_dtype_of(result, x.values) for result in results]
    state = (h, c) if options.mode == "lstm" else h
    return with_result(x, y), with_result(x, cells) if with_cells else None, state


@once_per_kind
def _check(settings: Any, x: Ragged, h: Any, c: Any, *weights: Any) -> tuple[Any, list[Any]]:
    """Find the network, and the order in which back ends take these weights."""
    op, options, *names = settings
    check_ragged(op, "x", x)
    floats = as_floats(op, x=x.values, h=h, c=c, **dict(zip(names, weights, strict=True)))
    network = describe(op, options, dict(zip(names, floats[3:], strict=True)))
    check_call(op, network, floats[0], count_sequences(x), *floats[1:3])
    return (network, order_of(network, *names)), [*floats, x]


def _is_under_autocast(x: Array) -> bool:
    if not is_torch(x) or not x.is_cpu or x.itemsize == 8:
        return False
    torch = namespace(x)
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def run_layers(
    network: Network,
    values: Any,
    batch: Ragged,
    h: Any,
    c: Any,
    weights: list[Any],
    dropout: float,
    with_cells: bool,
) -> tuple[Array, ...]:
    """Return y, the cell states, and the final h and c, of `values` cut as `batch` is."""
    if on_gpu(values) and not with_cells:
        return _run_on_gpu(values, network, batch, h, c, weights, dropout)
    return _run_in_turn(values, network, batch, h, c, weights, dropout, with_cells)


def _run_in_turn(
    values: Any,
    network: Network,
    batch: Any,
    h: Any,
    c: Any,
    weights: list[Any],
    dropout: float,
    with_cells: bool = False,
    run_layer: Callable[..., tuple[Any, ...]] | None = None,
) -> tuple[Array, ...]:
    run_layer, finals = run_layer or _run_layer, []
    for number, (layer, places) in enumerate(layers_of(network)):
        if number and dropout and is_torch(values):
            values = namespace(values).nn.functional.dropout(values, dropout)
        state = [h, c]
        if network.layers > 1:
            own = slice(number * network.directions, (number + 1) * network.directions)
            state = [None if part is None else part[own] for part in state]
        keeps_cells = with_cells and number == network.layers - 1
        values, cells, *final = run_layer(values, batch, state, weights[places], keeps_cells, layer)
        finals.append(final)
    if network.layers > 1:
        final = [namespace(values).concatenate([each[part] for each in finals]) for part in (0, 1)]
    return values, cells, *final


def _run_on_gpu_in_graph(values: Any, network: Network, *rest: Any) -> tuple[Array, ...]:
    from nopad.ops.rnn.gpu import cudnn, traced

    run_layer = traced.run_layer if cudnn.covers(network) else None
    return _run_in_turn(values, network, *rest, run_layer=run_layer)  # type: ignore[misc]


@unless_jit_traced(_run_in_turn)
@unless_transformed(_run_in_turn)
@unless_traced(_run_on_gpu_in_graph)
def _run_on_gpu(
    values: Any,
    network: Network,
    batch: Ragged,
    h: Any,
    c: Any,
    weights: list[Any],
    dropout: float,
) -> tuple[Array, ...]:
    from nopad.ops.rnn.gpu import cudnn

    if not cudnn.covers(network) or not cudnn.takes(shape := shape_of("rnn", "x.offsets", batch)):
        return _run_in_turn(values, network, batch, h, c, weights, dropout)
    y, h, c = cudnn.run_in_autocast_dtype(network, values, shape, h, c, weights, dropout)
    return y, y.new_empty(len(y), 0), h, c


def _run_layer(
    x: Any, batch: Ragged, state: list[Any], weights: list[Any], with_cells: bool, layer: Network
) -> tuple[Any, ...]:
    taped = may_train(x, *state, *weights)
    return LAYER(x, batch, *state, weights, with_cells, taped, layer)[:4]


def _run_on_host(
    x: Any, shape: Shape, state: list[Any], weights: list[Any], with_cells: bool, layer: Network
) -> tuple[Any, ...]:
    return LAYER.cpu(x, shape, *state, weights, with_cells, False, layer)[:4]


def check_cells(op: str, options: Options, with_cells: bool) -> None:
    if with_cells and options.mode != "lstm":
        raise ValueError(f"{op}: only an lstm has cell states, and this is a {options.mode}.")


def check_call(
    op: str, network: Network, x: Array, sequences: int | None, h: Array | None, c: Array | None
) -> None:
    """Check the shapes of input and state. With `sequences` of None, each row is one."""
    _, layers, directions, inputs, hidden, projection, _, _ = network
    if x.ndim != 2 or x.shape[1] != inputs:
        check_shape(op, "x", x, "rows", inputs)
    count, sequences = layers * directions, x.shape[0] if sequences is None else sequences
    if h is not None and h.shape != (count, sequences, projection or hidden):
        check_shape(op, "the state h", h, count, sequences, projection or hidden)
    if c is not None and c.shape != (count, sequences, hidden):
        check_shape(op, "the state c", c, count, sequences, hidden)
