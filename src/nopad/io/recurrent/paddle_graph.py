"""Find recurrent layers in a Paddle program, which gives every array's role and the options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nopad.io.paddle import dataflow, model as paddle_model, program
from nopad.io.paddle.program import Operation
from nopad.io.recurrent import by_name, fluid_layers
from nopad.io.recurrent.layer import Layer, torch_name
from nopad.tensors.errors import FormatError, blaming

# The slots of which an operator reads only the shape or the offsets.
_SHAPE_SLOTS = {
    "fill_constant_batch_size_like": "Input",
    "shape": "Input",
    "fill_zeros_like": "X",
    "fill_any_like": "X",
    "sequence_expand": "Y",
    "sequence_expand_as": "Y",
    "expand_as": "target_tensor",
}


def find(path: Path, arrays: Mapping[str, Any]) -> list[Layer]:
    """The layers that the program or the `.info` file beside the weights tells of."""
    layers: list[Layer] = []
    if (program_path := paddle_model.find_program(path)) is not None:
        saved = program.read(program_path)
        operations = dataflow.single_assignment(saved.operations + saved.nested, saved.parameters)
        made_by = dataflow.makers(operations)
        with blaming(program_path):
            for operation in operations:
                if operation.type in fluid_layers.MODES and operation.input("Weight") in arrays:
                    layer = _fluid(operation, made_by, arrays)
                elif operation.type == "rnn" and operation.input("WeightList") in arrays:
                    layer = _fused(operation)
                else:
                    continue
                if learnt := _learnt_state(operation, made_by, arrays):
                    caveat = (
                        f"the program starts {layer.prefix!r} from a state made of {learnt}. "
                        "A layer holds no initial state, so pass it as state in each call."
                    )
                    layer.caveat = " ".join(filter(None, [layer.caveat, caveat]))
                layers.append(layer)
        path = (paddle_model.find_combined(program_path) or path) if path.is_dir() else path
    spelled = {} if path.is_dir() else paddle_model.structured_names(path)
    for named in by_name.find(arrays, spelled) if spelled else []:
        traced = [layer for layer in layers if layer.names & named.names]
        for layer in traced:
            layer.aliases.add(named.prefix)
        layers += [] if traced else [named]
    return layers


def _learnt_state(
    operation: Operation, made_by: Mapping[str, Operation], arrays: Mapping[str, Any]
) -> list[str]:
    """The arrays that make up an initial state in which no feed takes part."""
    found: set[str] = set()
    for slot in "H0", "C0", "PreState":
        pending, seen = [*operation.inputs.get(slot, [])], set()
        while pending:
            if (name := pending.pop()) not in seen and name in made_by:
                inputs, skipped = made_by[name].inputs, _SHAPE_SLOTS.get(made_by[name].type)
                pending += [it for key, names in inputs.items() if key != skipped for it in names]
            seen.add(name)
        if not any(made_by[name].type == "feed" for name in seen & made_by.keys()):
            found |= {name for name in seen if name in arrays}
    return sorted(found)


def _fluid(
    operation: Operation, made_by: Mapping[str, Operation], arrays: Mapping[str, Any]
) -> Layer:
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
        layer.caveat = (
            f"no single linear fc feeds {layer.prefix!r}, so none is folded in: the result takes "
            "what the fluid layer took. compat.paddle.load_inference_model runs the whole model."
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
