"""The weights that stand where fluid had a `ParamAttr`."""

from typing import Any

from nopad.tensors.arrays import Array
from nopad.tensors.checks import as_array, check_shape


def as_parameter(op: str, name: str, value: Any, *shape: int) -> Array:
    if value is None or isinstance(value, str):
        raise TypeError(
            f"{op}: {name} must be the weights themselves, of shape {shape}, but is {value!r}. "
            "Read fluid's with nopad.io.load."
        )
    array = as_array(op, name, value)
    check_shape(op, name, array, *shape)
    return array
