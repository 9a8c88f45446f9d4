"""What names or a graph tell of a saved recurrent layer. Every finder returns these records."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nopad.tensors.arrays import HostArray, dtype_name, to_host
from nopad.tensors.checks import as_array, as_floats

Weights = dict[str, HostArray]
Arrays = Mapping[str, object]  # from `load`, or the caller's own


@dataclass
class Layer:
    """One stack of cells, in one or two directions.

    Attributes:
        prefix: What `prefix=` calls it, as do `aliases`. `fc=` calls its `fc` one of `fc_names`.
        roles: The arrays that make up each weight, end to end. Keys are torch's names, unless
            there is `unpack`.
        unpack: Turns the roles into torch's weights, and gives the options that they imply.
        stems: What the names of its arrays start with, for noticing those left out.
        mode: None if nothing tells, as for `gates`, the order of the gates in the arrays.
        options: Those of `FrozenRNN` that the graph records.
        traced: Whether a graph gave the roles, so that a missing bias really is absent.
        questions: What the files leave open, by the argument that settles it.
        fault: Why it cannot be loaded.
    """

    prefix: str
    roles: dict[str, list[str]] = field(default_factory=dict)
    unpack: Callable[[str, Weights], tuple[Weights, dict[str, Any]]] | None = None
    stems: set[str] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)
    fc_names: set[str] = field(default_factory=set)
    mode: str | None = None
    gates: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    traced: bool = False
    is_cell: bool = False
    questions: dict[str, str] = field(default_factory=dict)
    fault: str | None = None

    @property
    def names(self) -> set[str]:
        return {name for names in self.roles.values() for name in names}

    @property
    def is_fluid(self) -> bool:
        return "w_0" in self.roles

    def ask_about_state(self, origins: Collection[str]) -> None:
        if origins:
            self.questions["ignore_state"] = (
                f"the graph starts {self.prefix!r} from a state made with {sorted(origins)}, but "
                "a layer holds no initial state. Pass ignore_state=True, and then that state in "
                "each call."
            )

    def ask_about_direction(self) -> None:
        self.questions["reverse"] = (
            f"the files leave open in which order {self.prefix!r} reads its steps: they may be "
            "reversed first. Pass reverse=True to read from last to first, with each output at "
            "its own step, or reverse=False to read the steps as you give them."
        )

    def ask_about_gates(self, reason: str) -> None:
        self.questions["gates"] = (
            f"nothing tells the order of the gates of {self.prefix!r}: {reason}. Pass "
            "gates='ifgo' or gates='rzn' for MXNet's own LSTM or GRU, or gates='igfo' for its old "
            "examples. Or pass the path, with the -symbol.json file beside it."
        )


def torch_name(role: str, layer: int | str, backward: object) -> str:
    return f"{role}_l{layer}{'_reverse' if backward else ''}"


def trim(prefix: str) -> str:
    return prefix.removeprefix("arg:").rstrip("._")


def dense(op: str, arrays: Arrays, name: str) -> HostArray:
    if name not in arrays:
        raise ValueError(
            f"{op}: the graph gives the layer the array {name!r}, which is missing. "
            "To go by names alone, pass dict(io.load(path))."
        )
    array = as_array(op, repr(name), arrays[name])
    if "float" not in (dtype := dtype_name(array)):
        raise ValueError(
            f"{op}: {name!r} is {dtype}, so it may hold bits or quantised values, where a weight "
            "must hold floats. Pass a dict with it converted. For the bits of bfloat16, that is "
            "(bits.astype('uint32') << 16).view('float32')."
        )
    return to_host(as_floats(op, weight=array)[0] if dtype == "bfloat16" else array)


def shape_of(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def is_zero(value: object) -> bool:
    return 0 in shape_of(value) or (isinstance(value, np.ndarray) and not value.any())
