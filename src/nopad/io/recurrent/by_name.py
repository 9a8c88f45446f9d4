"""Find recurrent layers by the names that Gluon, `mx.rnn`, `paddle.nn` and fluid give arrays."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from nopad.io.recurrent import fluid_layers
from nopad.io.recurrent.layer import Arrays, Layer, shape_of, torch_name, trim

_MXNET = r"(?P<link>i2h|h2h|h2r)(?:_(?P<gate>[ifcorz]))?_(?P<role>weight|bias)"
_PADDLE = r"(?P<role>weight|bias)_(?P<link>ih|hh)"
_NUMBERED = rf"(?P<prefix>.*)(?:l|(?P<back>r))(?P<layer>\d+)_{_MXNET}"
_LAYERS = [
    rf"(?P<prefix>.*)_unfused\.(?P<layer>\d+)\.(?:l_cell\.|(?P<back>r_cell\.))?{_MXNET}",
    _NUMBERED,
    r"(?P<prefix>.*)(?P<role>weight|bias)_(?P<link>ih|hh|hr)_l(?P<layer>\d+)(?P<back>_reverse)?",
]
_IN_STACK = r"(?P<prefix>(?:.*?\.)??)(?:(?P<layer>\d+)\.)?"
_CELLS = [
    rf"{_IN_STACK}(?:l_cell\.|(?P<back>r_cell\.))?{_MXNET}",
    rf"{_IN_STACK}(?:cell\.|cell_fw\.|(?P<back>cell_bw\.))?{_PADDLE}",
    rf"(?P<prefix>.*?){_MXNET}",
]
_TORCH_LINKS = {"i2h": "ih", "h2h": "hh", "h2r": "hr"}
# Gluon's own ways to name a cell's array. Any other may come from one that was unrolled by hand.
_SURELY_GLUON = re.compile(
    r"^(?!arg:)(.*\.([lr]\d+_)?)?[ih]2h_\w+$|(lstm|gru)\d+_([lr]\d+_)?[ih]2h|(^|[_.:])r\d+_[ih]2h|h2r_"
)
_FLUID_WEIGHT = re.compile(r"(?:(?P<prefix>.*(?:lstmp?|gru)_\d+)\.)?w_0")
_INTERNAL = re.compile(r"(?P<kind>.*(?:lstm|gru|simple_rnn)_cell)_(?P<number>\d+)\.w_0")
_INTERNAL_ROLES = {"w_0": "weight_ih", "w_1": "weight_hh", "b_0": "bias_ih", "b_1": "bias_hh"}


def find(arrays: Arrays, spelled: Mapping[str, str]) -> list[Layer]:
    """`spelled` may give an array a more telling name than the one under which it is saved."""
    layers = _named_by_role({name: spelled.get(name, name) for name in arrays})
    taken = {name for layer in layers for name in layer.names}
    rest = {name: array for name, array in arrays.items() if name not in taken}
    return [*layers, *_fluid(rest), *_internal(rest), *_flat(rest)]


def fluid_layer(prefix: str, arrays: Arrays) -> Layer:
    stem = f"{prefix}." if prefix else ""
    parts = [part for part in fluid_layers.PARTS.values() if stem + part in arrays]
    roles = {part: [stem + part] for part in parts}
    return Layer(prefix, roles, fluid_layers.unpack, stems={stem} - {""})


def _named_by_role(spellings: Mapping[str, str]) -> list[Layer]:
    groups: dict[tuple[str, bool], dict[str, re.Match[str]]] = defaultdict(dict)
    first_layers = {
        it.removeprefix("arg:").rpartition("l0_")[0] for it in spellings.values() if "l0_" in it
    }
    for name, spelling in spellings.items():
        for naming in (*_LAYERS, *_CELLS):
            match = re.fullmatch(naming, spelling.removeprefix("arg:"))
            # "layer1_" and "cell1_" also end as "r1_" and "l1_" do, but have no "l0_" beside them.
            if match and (naming != _NUMBERED or match["prefix"] in first_layers):
                groups[trim(match["prefix"]), naming in _CELLS][name] = match
                break
    layers = {key: _assemble(*key, matches) for key, matches in groups.items()}
    # paddle.nn.LSTM saves each array twice: as its own, and as that of a cell inside it.
    return [
        it for (prefix, cell), it in layers.items() if not cell or (prefix, False) not in layers
    ]


def _assemble(prefix: str, is_cell: bool, matches: dict[str, re.Match[str]]) -> Layer:
    layer = Layer(prefix, is_cell=is_cell)
    parts = {name: defaultdict(str, match.groupdict("")) for name, match in matches.items()}
    # A stack also numbers its dropout cells, which have no arrays.
    numbers = sorted({int(part["layer"] or 0) for part in parts.values()})
    by_gate: dict[str, dict[str, str]] = defaultdict(dict)
    for name, part in parts.items():
        number = int(part["layer"] or 0)
        link = _TORCH_LINKS.get(part["link"], part["link"])
        depth = numbers.index(number) if is_cell else number
        role = torch_name(f"{part['role']}_{link}", depth, part["back"])
        if (other := by_gate[role].setdefault(part["gate"], name)) != name:
            layer.fault = f"{other!r} and {name!r} are both {role}. Remove one."
        match = matches[name]
        layer.stems.add(match.string[: min(match.start("link"), match.start("role"))])
    for role, names in by_gate.items():
        order = next((it for it in ([""], [*"ifco"], [*"rzo"]) if {*it} == {*names}), None)
        if order is None:
            layer.fault = f"{role} has the parts {sorted(names.values())}, not one for each gate."
        layer.roles[role] = [names[gate] for gate in order or names]
    if any(part["gate"] for part in parts.values()):
        layer.gates = "ifgo" if any(part["gate"] == "f" for part in parts.values()) else "rzn"
    elif any("2" in part["link"] for part in parts.values()) and not any(
        map(_SURELY_GLUON.search, matches)
    ):
        layer.ask_about_gates("these names are also those of a cell that was unrolled by hand")
    if is_cell and numbers[-1] - numbers[0] >= len(numbers):
        layer.questions["layers"] = (
            f"the cells of {prefix!r} are numbered {numbers}, so something lies between them. If "
            f"that is only dropout, pass layers={len(numbers)}. Else name one cell with prefix=."
        )
    return layer


def _fluid(arrays: Arrays) -> Iterator[Layer]:
    for match in filter(None, map(_FLUID_WEIGHT.fullmatch, arrays)):
        # Paddle 2 has a vector of the same name, which only repeats the arrays of its cells.
        if len(shape_of(arrays[match[0]])) != 1:
            yield fluid_layer(match["prefix"] or "", arrays)


def _internal(arrays: Arrays) -> Iterator[Layer]:
    """Paddle 2 numbers its cells as it makes them, so only their shapes hint at their places."""
    kinds: dict[str, list[int]] = defaultdict(list)
    for match in filter(None, map(_INTERNAL.fullmatch, arrays)):
        kinds[match["kind"]].append(int(match["number"]))
    for kind, numbers in kinds.items():
        cells = [f"{kind}_{number}" for number in sorted(numbers)]
        fitting = [count for count in (1, 2) if _fit_together(cells, count, arrays)]
        directions = fitting[0] if fitting else 1
        layer = Layer(kind, stems={f"{cell}." for cell in cells}, is_cell=True)
        for k, cell in enumerate(cells):
            for part, role in _INTERNAL_ROLES.items():
                if f"{cell}.{part}" in arrays:
                    layer.roles[torch_name(role, *divmod(k, directions))] = [f"{cell}.{part}"]
        if len(cells) > 1:
            counts = " or ".join(f"layers={len(cells) // count}" for count in fitting)
            layer.questions["layers"] = (
                f"nothing tells whether {cells} are layers, directions or apart. Pass the path, "
                "with the .pdmodel file beside it, or name one cell with prefix=."
                + (f" If they are one stack, pass {counts}." if fitting else "")
            )
        yield layer


def _fit_together(cells: list[str], directions: int, arrays: Arrays) -> bool:
    shapes = [[shape_of(arrays.get(f"{cell}.w_{k}")) for k in (0, 1)] for cell in cells]
    first, recurrent = shapes[0]
    if len(cells) % directions or len(recurrent) != 2:
        return False
    later = [(recurrent[0], directions * recurrent[1]), recurrent]
    return shapes == [[first, recurrent]] * directions + [later] * (len(cells) - directions)


def _flat(arrays: Arrays) -> Iterator[Layer]:
    for name, array in arrays.items():
        match = re.fullmatch(r"(.*)(?:parameters|rnn_param)", name)
        if match and len(shape_of(array)) == 1:
            fault = (
                f"{name!r} holds all of a layer's weights in one vector, whose sizes only the "
                "graph tells. Pass the path of the .params file, with the -symbol.json beside it."
            )
            yield Layer(trim(match[1]), {"flat": [name]}, is_cell=True, fault=fault)
