"""Fluid's recurrent operators as `FrozenRNN`s, each of which does as much of the program as it can.

`fuse` replaces them by operations of the type `FUSED`, whose attributes are such a layer's.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import nopad
from nopad.compat.paddle.inference import room
from nopad.compat.paddle.inference.arithmetic import as_matrix
from nopad.compat.paddle.inference.rules import Rule, plain
from nopad.io.paddle.dataflow import affine_ending_in, makers, values_in
from nopad.io.paddle.program import Operation
from nopad.io.recurrent import fluid_layers
from nopad.tensors.checks import check_shape
from nopad.tensors.ragged import Ragged, check_ragged

FUSED = "recurrent layer"
Activation = Literal["sigmoid", "tanh", "relu", "identity", ""]
Constants = dict[str, Any]

# Up to this size, an embedding is multiplied by the first layer's input weights once, at load.
LARGEST_PROJECTED_BYTES = 32 * 2**20


def gru(
    *,
    is_reverse: bool = False,
    origin_mode: bool = False,
    gate_activation: Activation = "sigmoid",
    activation: Activation = "tanh",
) -> None:
    """The attributes that `fuse` can follow. Nothing calls this, or `lstm`."""


def lstm(
    *,
    is_reverse: bool = False,
    use_peepholes: bool = True,
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    candidate_activation: Activation = "tanh",
    proj_activation: Activation = "tanh",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
) -> None:
    """As `gru`, for `lstm` and `lstmp`."""


def fuse(operations: list[Operation], constants: Constants) -> list[Operation]:
    """Return fewer operations with the same results. New arrays are added to `constants`."""
    for rewrite in _with_its_fc, _with_both_directions, _with_layer_below, _with_projected_table:
        operations = without_unread(operations)
        readers = Counter(name for it in operations for name in values_in(it.inputs))
        # The makers of the values that only one operation reads, which it may therefore absorb.
        private: dict[str, Operation] = {}
        for k, operation in enumerate(operations):
            operations[k] = rewrite(operation, private, constants) or operation
            made = makers([operations[k]])
            if sum(readers[name] for name in made) == 1:
                private |= made
    return without_unread(operations)


def without_unread(operations: list[Operation]) -> list[Operation]:
    """Drop the operations and the results that no `fetch` depends on."""
    kept, needed = [], set[str]()
    for operation in reversed(operations):
        outputs = {slot: it for slot, it in operation.outputs.items() if needed.intersection(it)}
        if outputs or operation.type == "fetch":
            kept.append(operation._replace(outputs=outputs))
            needed.update(values_in(operation.inputs))
    return kept[::-1]


def rule_for(operation: Operation, precision: str) -> Rule:
    mode, weights, options, has_fluid_gates = (
        operation.attributes[name] for name in ("mode", "weights", "options", "has_fluid_gates")
    )
    rnn = nopad.FrozenRNN(mode, weights, precision=precision, **options)
    wants_cells, width = "Cell" in operation.outputs, len(weights["weight_hh_l0"])

    def call(inputs: list[Ragged], h: Any, c: Any) -> tuple[Ragged, Ragged | None]:
        x = inputs[0]
        check_ragged(mode, "its input", x)
        room.check(sum(plain(it).size for it in inputs))
        if len(inputs) > 1 or x.values.ndim != 2:
            x = x.with_values(np.concatenate([as_matrix(plain(it), 1) for it in inputs], 1))
        if has_fluid_gates:
            check_shape(mode, "its input", x.values, "rows", width)
            x = x.with_values(fluid_layers.reorder_gates(mode, x.values))
        h, c = (None if state is None else plain(state)[None] for state in (h, c))
        state = (h, c) if mode == "lstm" else h
        return rnn.with_cells(x, state)[:2] if wants_cells else (rnn(x, state)[0], None)

    return Rule(call, "Input* H0? C0?", "Hidden Cell", "own")


def _with_its_fc(
    operation: Operation, private: dict[str, Operation], constants: Constants
) -> Operation | None:
    if operation.type not in fluid_layers.MODES:
        return None
    op, inputs = operation.type, operation.inputs
    slots = {slot: part for slot, part in fluid_layers.PARTS.items() if slot in inputs}
    if computed := [slot for slot in slots if inputs[slot][0] not in constants]:
        raise ValueError(f"nopad lacks {op} with a {computed[0]} that depends on the feeds.")
    parts = {part: plain(constants[inputs[slot][0]]) for slot, part in slots.items()}
    room.current.get().take(sum(part.size for part in parts.values()))  # each layer has a copy
    mode, weights, implied = fluid_layers.own_weights(op, parts)
    options = implied | fluid_layers.options_of(operation)
    if mode != fluid_layers.MODES[op]:
        raise ValueError(
            f"{op}: its weight has shape {parts['w_0'].shape}, which is another cell's."
        )
    # An fc that something else reads is computed anyway, so folding it would do the work twice.
    if fc := affine_ending_in(inputs["Input"][0], private, constants):
        room.current.get().take(sum(constants[name].size for name in fc.weights))
        parts["fc.w_0"] = np.concatenate([constants[name] for name in fc.weights])
        parts |= {"fc.b_0": constants[fc.bias]} if fc.bias else {}
        weights, inputs = fluid_layers.unpack(op, parts)[0], inputs | {"Input": fc.inputs}
    options["preprojected"] = fc is None
    return Operation(
        FUSED,
        {slot: names for slot, names in inputs.items() if slot not in slots},
        {"Cell" if slot == "Cell" else "Hidden": it for slot, it in operation.outputs.items()},
        {"mode": mode, "weights": weights, "options": options, "has_fluid_gates": fc is None},
    )


def _with_both_directions(
    operation: Operation, private: dict[str, Operation], constants: Constants
) -> Operation | None:
    if operation.type != "concat" or operation.attributes.get("axis") not in (1, -1):
        return None
    pair = [private.get(name) for name in operation.inputs["X"]]
    match pair:
        case [Operation() as ahead, Operation() as back] if (
            _is_simple(ahead)
            and _is_simple(back)
            and ahead.inputs == back.inputs
            and not ahead.attributes["options"]["reverse"]
            and ahead.attributes["options"] | {"reverse": True} == back.attributes["options"]
            and _shapes(ahead) == _shapes(back)
        ):
            more = {f"{name}_reverse": it for name, it in back.attributes["weights"].items()}
            return _with_weights(ahead, more)._replace(outputs={"Hidden": operation.outputs["Out"]})
    return None


def _with_layer_below(
    operation: Operation, private: dict[str, Operation], constants: Constants
) -> Operation | None:
    below = _only_source(operation, private, _is_simple)
    if below is None or below.attributes["options"] != operation.attributes["options"]:
        return None
    own, lowest = _shapes(operation), {k: v for k, v in _shapes(below).items() if "_l0" in k}
    if own.keys() != lowest.keys() or any(own[k] != lowest[k] for k in own if "weight_ih" not in k):
        return None
    depth = len(_shapes(below)) // len(own)
    more = {k.replace("_l0", f"_l{depth}"): v for k, v in operation.attributes["weights"].items()}
    return _with_weights(below, more)._replace(outputs=operation.outputs)


def _with_projected_table(
    operation: Operation, private: dict[str, Operation], constants: Constants
) -> Operation | None:
    """Look up each token's gates in place of its embedding: for LAC, a fifth of the products."""
    lookup = _only_source(operation, private, lambda it: it.type.startswith("lookup_table"))
    table = constants.get(lookup.inputs["W"][0]) if lookup else None
    if lookup is None or not isinstance(table, np.ndarray):
        return None
    weights = dict(operation.attributes["weights"])
    first = [weights.pop(name) for name in sorted(weights) if name.startswith("weight_ih_l0")]
    projection = np.concatenate(first).T
    count, free = len(table) * projection.shape[1], room.current.get()
    fits = count * table.itemsize <= LARGEST_PROJECTED_BYTES and count <= free.left // 2
    if table.shape[1:] != projection.shape[:1] or not fits:
        return None
    free.take(count)
    name = f"{lookup.inputs['W'][0]}\0for {lookup.outputs['Out'][0]}"
    constants[name], lookup.inputs["W"] = nopad.FrozenLinear(projection.T)(table), [name]
    options = operation.attributes["options"] | {"preprojected": True}
    return operation._replace(
        attributes=operation.attributes | {"weights": weights, "options": options}
    )


def _is_simple(operation: Operation) -> bool:
    """Whether it is a layer with its own input weights, no initial state, and one result."""
    slots = [*operation.inputs, *operation.outputs]
    is_plain = operation.type == FUSED and slots == ["Input", "Hidden"]
    return is_plain and not operation.attributes["options"]["preprojected"]


def _only_source(
    operation: Operation, private: dict[str, Operation], fits: Callable[[Operation], bool]
) -> Operation | None:
    if not _is_simple(operation) or len(operation.inputs["Input"]) != 1:
        return None
    source = private.get(operation.inputs["Input"][0])
    return source if source and fits(source) else None


def _shapes(operation: Operation) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in operation.attributes["weights"].items()}


def _with_weights(operation: Operation, more: dict[str, Any]) -> Operation:
    weights = operation.attributes["weights"] | more
    return operation._replace(attributes=operation.attributes | {"weights": weights})
