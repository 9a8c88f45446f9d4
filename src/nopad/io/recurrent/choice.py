"""Gather the recurrent layers that saved weights hold, and pick the one that the caller means."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from nopad.io.onnx.arrays import OnnxArrays
from nopad.io.recurrent import by_name, mxnet_graph, paddle_graph
from nopad.io.recurrent.layer import Arrays, Layer, shape_of, torch_name, trim

# Each takes the path and its arrays, and finds nothing unless its kind of graph is there.
_GRAPH_READERS = (mxnet_graph.find, paddle_graph.find)


def find_layers(path: Path | None, arrays: Arrays) -> list[Layer]:
    """What a graph tells, and then what only names do."""
    layers: list[Layer] = []
    for layer in [it for find in _GRAPH_READERS for it in find(path, arrays)] if path else []:
        # A layer that a model runs twice, as a matcher does, is still one.
        same = [it for it in layers if (layer.roles, layer.options) == (it.roles, it.options)]
        if same:
            same[0].questions |= layer.questions
        else:
            layers.append(layer)
    taken = {name for layer in layers for name in layer.names}
    return layers + by_name.find({k: v for k, v in arrays.items() if k not in taken}, {})


def choose(op: str, layers: list[Layer], arrays: Arrays, prefix: str | None) -> Layer:
    found = sorted({layer.prefix for layer in layers})
    if prefix is None:
        if len(layers) == 1:
            return layers[0]
        raise ValueError(
            f"{op}: arrays holds the recurrent layers {found}. Choose one with prefix=."
            if found
            else f"{op}: no name in arrays is that of an MXNet, Paddle or torch recurrent "
            "weight. If the model chose its own, pass its path, with the graph beside the weights, "
            "or give the usual names with rename=. "
            "For ONNX, pass the path, or the very dict from io.load, which carries the nodes."
        )
    prefix = trim(prefix)
    for fits in (
        lambda layer: prefix == layer.prefix,
        lambda layer: prefix in layer.aliases,
        lambda layer: layer.traced and layer.prefix.startswith((f"{prefix}_", f"{prefix}.")),
    ):
        if len(fitting := [*filter(fits, layers)]) > 1:
            raise ValueError(
                f"{op}: prefix {prefix!r} fits several layers, with the arrays "
                f"{[sorted(layer.names) for layer in fitting]}. Pass a dict of one layer's arrays."
            )
        if fitting:
            return fitting[0]
    if (layer := _part_of_stack(layers, prefix) or _named_by_user(arrays, prefix)) is None:
        raise ValueError(f"{op}: prefix is {prefix!r}, but the recurrent layers are {found}.")
    return layer


def choose_onnx(op: str, arrays: OnnxArrays, prefix: str | None) -> Layer:
    if arrays.graph is None:
        raise ValueError(
            f"{op}: these arrays were converted from an ONNX file, whose nodes are needed to give "
            "their roles and the options. Pass the .onnx file itself."
        )
    from nopad.io.recurrent import onnx_layers  # it imports onnx, which is an extra

    return onnx_layers.choose(op, arrays.graph, arrays, prefix)


def with_fc(op: str, layer: Layer, arrays: Arrays, fc: str | Literal[False]) -> Layer:
    if not layer.is_fluid:
        raise ValueError(f"{op}: fc is only for fluid layers, and {layer.prefix!r} is not one.")
    if fc is False:
        roles = {role: it for role, it in layer.roles.items() if not role.startswith("fc.")}
        return replace(layer, roles=roles)
    fc = trim(fc)
    if layer.traced:
        weight = layer.roles.get("fc.w_0", [""])[0]
        if fc in layer.fc_names or (weight and f"{weight}.".startswith((f"{fc}.", f"{fc}_"))):
            return layer
        feeder = f"the fc with the weight {weight!r}" if weight else "no single linear fc"
        raise ValueError(
            f"{op}: fc is {fc!r}, but in the program {feeder} feeds {layer.prefix!r}. Pass the "
            "model's path without fc, or dict(io.load(path)) to go by names alone."
        )
    feeder_layer = by_name.fluid_layer(fc, arrays)
    if "w_0" not in feeder_layer.roles or "w_1" in feeder_layer.roles:
        raise ValueError(
            f"{op}: fc must name a layer with the one weight '{fc}.w_0', "
            f"but it has {[*feeder_layer.roles]}."
        )
    roles = {f"fc.{part}": names for part, names in feeder_layer.roles.items()}
    return replace(layer, roles=layer.roles | roles, stems=layer.stems | feeder_layer.stems)


def regrouped(layer: Layer, depth: int) -> Layer:
    """Cells whose places were open, as `depth` layers, if they can be that."""
    if "layers" not in layer.questions:
        return layer
    places = sorted(
        {role.partition("_l")[2] for role in layer.roles},
        key=lambda place: (int(place.removesuffix("_reverse")), place),
    )
    if len(places) not in (depth, 2 * depth):
        return layer
    roles = {}
    for role, names in layer.roles.items():
        kind, _, place = role.partition("_l")
        roles[torch_name(kind, *divmod(places.index(place), len(places) // depth))] = names
    return replace(layer, roles=roles)


def _part_of_stack(layers: list[Layer], prefix: str) -> Layer | None:
    """One cell of a larger layer, such as "encoder.1" or "lstm_cell_2", as a layer of its own."""
    for layer in layers:
        own = {
            role: names
            for role, names in layer.roles.items()
            if names[0].removeprefix("arg:").startswith((f"{prefix}.", f"{prefix}_"))
        }
        places = {role.partition("_l")[2] for role in own}
        if len(places) == 1 and "" not in places:
            roles = {f"{role.partition('_l')[0]}_l0": names for role, names in own.items()}
            stems = {stem for stem in layer.stems if stem.startswith(prefix)}
            part = replace(layer, prefix=prefix, roles=roles, stems=stems, fault=None)
            part.questions = {k: it for k, it in layer.questions.items() if k != "layers"}
            if places.pop().endswith("_reverse"):
                part.options = layer.options | {"reverse": True}
                if "layers" in layer.questions and any(it.endswith(".w_0") for it in part.names):
                    part.ask_about_direction()  # only the shapes of Paddle 2's cells suggest it
            return part
    return None


def _named_by_user(arrays: Arrays, prefix: str) -> Layer | None:
    """A fluid layer that was given a name, so that only `prefix` marks it as recurrent."""
    layer = by_name.fluid_layer(prefix, arrays)
    return layer if layer.is_fluid and len(shape_of(arrays[layer.roles["w_0"][0]])) != 1 else None
