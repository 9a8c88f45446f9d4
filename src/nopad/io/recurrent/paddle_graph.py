"""Find recurrent layers in a Paddle program, which gives every array's role and the options."""

from collections.abc import Mapping
from pathlib import Path

from nopad.io.paddle import dataflow, model as paddle_model, program
from nopad.io.paddle.program import Operation
from nopad.io.recurrent import by_name, fluid_layers
from nopad.io.recurrent.layer import Arrays, Layer, is_zero, torch_name
from nopad.tensors.errors import FormatError, blaming

_RECURRENT = {*fluid_layers.MODES, "rnn"}
_FLIPS = {"sequence_reverse", "reverse", "flip"}
# These move the elements of their first input, and so keep zeros, as do the next with all theirs.
_MOVES = {"assign", "cast", "dropout", "lod_reset", "slice", "strided_slice", "split", "gather"}
_MOVES |= {f"{it}{n}" for it in ("reshape", "squeeze", "unsqueeze", "transpose") for n in ("", 2)}
_SPREADS = {"expand", "expand_v2", "expand_as", "expand_as_v2", "tile", "sequence_expand", "tanh"}
_SPREADS |= {"sequence_expand_as", "sequence_pool", "reorder_lod_tensor_by_rank", "reduce_sum"}
_JOINS = {"concat", "stack", "sum", "elementwise_add", "elementwise_sub", "elementwise_mul"}


def find(path: Path, arrays: Arrays) -> list[Layer]:
    """The layers that the program or the `.info` file beside the weights tells of."""
    layers: list[Layer] = []
    has_flips = False
    if len(programs := paddle_model.possible_programs(path)) > 1:
        raise FormatError(
            f"any of the programs {[it.name for it in programs]} may give the options of {path}. "
            "Rename the right one to __model__, or pass dict(io.load(path)) to go by names alone."
        )
    for program_path in programs:
        saved = program.read(program_path)
        operations = dataflow.single_assignment(saved.operations + saved.nested, saved.parameters)
        made_by = dataflow.makers(operations)
        has_flips = any(operation.type in _FLIPS for operation in operations)
        with blaming(program_path):
            for operation in operations:
                if operation.type in fluid_layers.MODES and operation.input("Weight") in arrays:
                    layer = _fluid(operation, made_by, arrays)
                elif operation.type == "rnn" and operation.input("WeightList") in arrays:
                    layer = _fused(operation)
                else:
                    continue
                layer.ask_about_state(_state_origins(operation, made_by, arrays))
                if _may_be_reversed(operation, made_by, arrays):
                    layer.ask_about_direction()
                layers.append(layer)
        path = (paddle_model.find_combined(program_path) or path) if path.is_dir() else path
    spelled = {} if path.is_dir() else paddle_model.structured_names(path)
    for named in by_name.find(arrays, spelled) if spelled or has_flips else []:
        traced = [layer for layer in layers if layer.names & named.names]
        for layer in traced:
            layer.aliases.add(named.prefix)
        if not traced:
            # `paddle.nn.RNN` runs its cell in a loop, after a flip if it is to go backwards.
            if has_flips and not any(role.endswith("_reverse") for role in named.roles):
                named.ask_about_direction()
            layers.append(named)
    return layers


def _state_origins(
    operation: Operation, made_by: Mapping[str, Operation], arrays: Arrays
) -> set[str]:
    """What makes its initial state other than zeros, a feed or another layer's result."""
    pending = [it for slot in ("H0", "C0", "PreState") for it in operation.inputs.get(slot, [])]
    seen, origins = set(), set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if (maker := made_by.get(name)) is None:
            is_own = name in arrays and not is_zero(arrays[name])
        elif maker.type.startswith("fill_"):
            is_own = bool(maker.attributes.get("value") or maker.input("ValueTensor"))
        elif maker.type in _JOINS:
            pending, is_own = pending + maker.inputs.get("X", []) + maker.inputs.get("Y", []), False
        elif maker.type in _MOVES | _SPREADS | _FLIPS | {"scale"}:
            pending, is_own = [*pending, _moved(maker)], bool(maker.attributes.get("bias"))
        else:
            is_own = maker.type not in _RECURRENT | {"feed"}
        origins |= {dataflow.variable_of(name)} if is_own else set()
    return origins


def _may_be_reversed(
    operation: Operation, made_by: Mapping[str, Operation], arrays: Arrays
) -> bool:
    """Whether its input, or that of its `fc`, was flipped along whichever axis."""
    name, seen = operation.input("Input") or "", set()
    if operation.type != "rnn" and (fc := dataflow.affine_ending_in(name, made_by, arrays)):
        name = fc.inputs[0]
    while name not in seen and (maker := made_by.get(name)) and maker.type in _MOVES | _FLIPS:
        strides = maker.attributes.get("strides")
        if maker.type in _FLIPS or (isinstance(strides, list) and -1 in strides):
            return True
        seen.add(name)
        name = _moved(maker)
    return False


def _moved(operation: Operation) -> str:
    return operation.input("X") or operation.input("Input") or ""


def _fluid(operation: Operation, made_by: Mapping[str, Operation], arrays: Arrays) -> Layer:
    inputs = operation.inputs
    roles = {part: inputs[slot] for slot, part in fluid_layers.PARTS.items() if slot in inputs}
    fc = dataflow.affine_ending_in(operation.input("Input") or "", made_by, arrays)
    layer = Layer(
        roles["w_0"][0].removesuffix(".w_0"),
        roles,
        fluid_layers.unpack,
        aliases={
            (operation.output("Hidden") or operation.output("Projection") or "").split(".")[0]
        },
        mode=fluid_layers.MODES[operation.type],
        options=fluid_layers.options_of(operation),
        traced=True,
    )
    if fc is not None and len(fc.weights) == 1:
        layer.roles |= {"fc.w_0": fc.weights} | ({"fc.b_0": [fc.bias]} if fc.bias else {})
        layer.fc_names = {value.split(".")[0] for value in fc.made}
    else:
        layer.questions["fc"] = (
            f"no single linear fc feeds {layer.prefix!r}, so none can be folded in. Pass fc=False "
            "for a layer that takes what fluid's took, or run the whole model with "
            "compat.paddle.load_inference_model."
        )
    return layer


def _fused(operation: Operation) -> Layer:
    """Paddle 2's operator lists two weights for each cell, and then two biases for each."""
    names, given = operation.inputs["WeightList"], operation.attributes
    directions, layers = 2 if given.get("is_bidirec") else 1, given.get("num_layers", 1)
    if not isinstance(layers, int) or not isinstance(given.get("mode"), str):
        raise FormatError("its rnn operator lacks its mode or its number of layers.")
    cells = layers * directions
    layer = Layer(
        (operation.output("Out") or "").split(".")[0],
        aliases={name.rpartition("_cell_")[0] + "_cell" for name in names},
        mode=given["mode"].lower(),
        traced=True,
    )
    if len(names) not in (2 * cells, 4 * cells):
        layer.fault = f"its {cells} cells have {len(names)} arrays, not two or four each."
        layer.roles["unknown"] = names
        return layer
    for k, name in enumerate(names):
        role = f"{'weight' if k < 2 * cells else 'bias'}_{'hh' if k % 2 else 'ih'}"
        layer.roles[torch_name(role, *divmod(k // 2 % cells, directions))] = [name]
    return layer
