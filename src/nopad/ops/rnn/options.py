"""The options of the recurrent operator, checked once and then carried as one value."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nopad.tensors.checks import check_choice

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")

_SHARED = ("reverse", "preprojected", "candidate_activation")


class Cell(NamedTuple):
    """The traits of a mode."""

    gates: int
    has_cell_state: bool  # a c beside h, and so perhaps a projection
    options: tuple[str, ...]  # those that have a meaning for it


_LSTM = ("cell_activation", "peepholes", "cell_clip", "clip_nan", "proj_activation", "proj_clip")
CELLS = {
    "lstm": Cell(4, True, (*_SHARED, "gate_activation", *_LSTM)),
    "gru": Cell(3, False, (*_SHARED, "gate_activation", "reset_after", "update_keeps_state")),
    "rnn_tanh": Cell(1, False, _SHARED),
    "rnn_relu": Cell(1, False, _SHARED),
}


class Options(NamedTuple):
    """docs/rnn.md gives the equations."""

    mode: str
    reverse: bool = False
    preprojected: bool = False
    gate_activation: str = "sigmoid"
    candidate_activation: str = "tanh"
    cell_activation: str = "tanh"
    proj_activation: str = "identity"
    peepholes: bool = False
    cell_clip: tuple[float, float] | None = None
    clip_nan: bool = False
    proj_clip: tuple[float, float] | None = None
    reset_after: bool = True
    update_keeps_state: bool = True

    @property
    def cell(self) -> Cell:
        return CELLS[self.mode]

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults, as keyword arguments."""
        defaults = _defaults(self.mode)
        return {
            name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]
        }


def _defaults(mode: str) -> dict[str, Any]:
    relu = {"candidate_activation": "relu"} if mode == "rnn_relu" else {}
    return Options._field_defaults | relu


def parse_options(op: str, mode: str, given: Mapping[str, Any]) -> Options:
    check_choice(op, "mode", mode, CELLS)
    values = _defaults(mode)
    for name, value in given.items():
        if name not in values:
            raise TypeError(
                f"{op}: there is no option {name!r}. Those of mode {mode!r} are "
                f"{', '.join(CELLS[mode].options)}."
            )
        value = _parse(op, name, value)
        if name not in CELLS[mode].options and value != values[name]:
            raise ValueError(f"{op}: {name}={value!r} has no meaning in mode {mode!r}. Drop it.")
        values[name] = value
    if values["clip_nan"] and values["cell_clip"] is None:
        raise ValueError(f"{op}: clip_nan=True turns NaN into the lower bound, so set cell_clip.")
    return Options(mode, **values)


def _parse(op: str, name: str, value: Any) -> Any:
    if name.endswith("_activation"):
        check_choice(op, name, value, ACTIVATIONS)
        return value
    if name.endswith("_clip"):
        return None if value is None else _parse_clip(op, name, value)
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, but is {value!r}.")
    return bool(value)


def _parse_clip(op: str, name: str, value: Any) -> tuple[float, float]:
    bounds = (-value, value) if isinstance(value, numbers.Real) else value
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    are_numbers = is_pair and all(isinstance(b, numbers.Real) for b in bounds)
    if isinstance(value, bool) or not are_numbers:
        raise TypeError(f"{op}: {name} must be a number or a pair (min, max), but is {value!r}.")
    low, high = map(float, bounds)
    if not low < high:
        raise ValueError(
            f"{op}: {name} must be above 0, or a pair with min < max, but is {value!r}. "
            "For no clipping, pass None."
        )
    return low, high
