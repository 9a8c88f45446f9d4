"""Notice the arrays that may belong to a layer, but that got no role in it."""

import re
from collections.abc import Iterator

from nopad.io.recurrent.layer import Arrays, Layer, Weights, is_zero, shape_of


def complaints(layer: Layer, found: list[Layer], weights: Weights, arrays: Arrays) -> Iterator[str]:
    """None where a graph gave the roles."""
    if layer.traced:
        return
    taken = {name for other in (layer, *found) for name in other.names}
    # An optimiser names its state after the parameter. Zeros change nothing as a bias or a state.
    copies = tuple(f"{name}_" for name in taken)
    spare = [k for k, it in arrays.items() if k not in taken and shape_of(it) and not is_zero(it)]
    beside = [it for it in spare if _is_under(layer.stems, it) and not it.startswith(copies)]
    inner = [other for other in found if other.prefix.startswith(f"{layer.prefix}.")]
    beside += sorted({name for other in inner for name in other.names} - layer.names)
    if beside := beside + _between_cells(layer, arrays):
        yield (
            f"{beside} are named like the arrays of {layer.prefix!r}, but have no role in it. "
            f"If the layer is whole without them, pass rename={dict.fromkeys(beside)}. To load "
            "one cell of several, name it with prefix=."
        )
    if not (recurrent := shape_of(weights.get("weight_hh_l0"))):
        return
    shapes = (recurrent[:1], (1, recurrent[0]))
    fitting = [name for name in spare if shape_of(arrays[name]) in shapes]
    suspects = [it for it in fitting if not _has_own_weight(it, arrays) and it not in beside]
    if suspects and (absent := _absent_biases(layer)):
        yield (
            f"there is no {absent[0]!r}, but {suspects} could be it under another name. Pass "
            f"rename={ {suspects[0]: absent[0]} } if so, or rename={dict.fromkeys(suspects)} if "
            "there is no such bias. Or pass the model's path, so that its graph tells."
        )


def _between_cells(layer: Layer, arrays: Arrays) -> list[str]:
    """The arrays of other blocks that a container numbers between the cells of a stack."""
    numbered = re.compile(rf"(?:arg:|aux:)?{re.escape(layer.prefix)}\.?(\d+)\.")
    numbers = {name: int(match[1]) for name in arrays if (match := numbered.match(name))}
    own = {numbers[name] for name in layer.names if name in numbers}
    return [k for k, it in numbers.items() if own and min(own) < it < max(own) and it not in own]


def _is_under(stems: set[str], name: str) -> bool:
    name = name.removeprefix("arg:")
    return any(name.startswith(stem) and "." not in name.removeprefix(stem) for stem in stems)


def _absent_biases(layer: Layer) -> list[str]:
    """The usual name of each bias that the layer could have, but lacks."""
    return [
        _bias_beside(names[0])
        for role, names in layer.roles.items()
        if (role.startswith(("weight_ih", "weight_hh")) or role.endswith("w_0"))
        and _bias_beside(role) not in layer.roles
    ]


def _bias_beside(weight: str) -> str:
    return re.sub(r"w(?=_\d$)", "b", "bias".join(weight.rsplit("weight", 1)))


def _has_own_weight(name: str, arrays: Arrays) -> bool:
    weight = re.sub(r"b(?=_\d$)", "w", "weight".join(name.rsplit("bias", 1)))
    return weight != name and weight in arrays
