"""`FrozenLinear`: a linear layer for inference, with its weights packed once."""

from typing import Any, overload

import numpy as np

from nopad.cpu.formats import FORMATS
from nopad.cpu.runtime import memory
from nopad.gpu.routing import on_gpu
from nopad.ops.linear.cpu.forward import linear
from nopad.ops.linear.cpu.rows import ACTIVATIONS
from nopad.ops.linear.cpu.weights import Matrix, pack, repack, rounded, unpack
from nopad.tensors.arrays import Array, ArrayT, is_torch, like, to_host
from nopad.tensors.checks import (
    as_array,
    as_floats,
    check_choice,
    check_pickle_version,
    check_shape,
    in_dtype_of,
)
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import uncompiled

_OP = "FrozenLinear"
_PICKLE_VERSION = 1


class FrozenLinear:
    """`activation(x @ weight.T + bias)` for inference on a CPU, on NumPy arrays or tensors.

    A row's result has the same bits in any batch. It owns a copy of the weights, keeps nothing for
    backward, and may be called from several threads at once. The input sets the result's dtype.

    Args:
        weight: `(outputs, inputs)`, as in `torch.nn.Linear`.
        bias: `(outputs,)`.
        precision: Of the operands of the product: "full", "bfloat16" or "int8". The last two
            compute in float32, and keep no float weights. "int8" needs no calibration.
        activation: None, "relu", "gelu", "gelu_tanh", "silu", "tanh" or "sigmoid".

    Example:
        >>> import numpy as np
        >>> layer = FrozenLinear(np.array([[1.0, 2.0], [-1.0, 0.0]]), activation="relu")
        >>> layer(np.array([[3.0, 4.0]]))
        array([[11.,  0.]])
    """

    __module__ = "nopad"  # pickles name the public path, which never moves

    @uncompiled
    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        precision: str = "full",
        activation: str | None = None,
    ) -> None:
        check_choice(_OP, "precision", precision, FORMATS)
        if activation is not None:
            check_choice(_OP, "activation", activation, [name for name in ACTIVATIONS if name])
        weight, bias = as_floats(_OP, weight=_detached(weight), bias=_detached(bias))
        check_shape(_OP, "weight", weight, "outputs", "inputs")
        if 0 in weight.shape:
            raise ValueError(f"{_OP}: weight has shape {tuple(weight.shape)}, with no value in it.")
        if bias is not None:
            check_shape(_OP, "bias", bias, len(weight))
        dtype = None if precision == "full" else np.float32
        with np.errstate(over="ignore"):
            matrix = np.asarray(to_host(weight), dtype)
            vector = None if bias is None else np.asarray(to_host(bias), dtype)
        packed = pack([rounded(_OP, "weight", matrix, vector, FORMATS[precision])], 1)
        self._set(packed, precision, activation)

    def _set(self, matrix: Matrix, precision: str, activation: str | None) -> None:
        self._matrix, self._precision, self._activation = matrix, precision, activation
        self._by_dtype = {matrix.bias.dtype: matrix}

    @overload
    def __call__(self, x: Ragged[ArrayT]) -> Ragged[ArrayT]: ...
    @overload
    def __call__(self, x: ArrayT) -> ArrayT: ...
    @uncompiled
    def __call__(self, x: Any) -> Any:
        """Take `(..., inputs)` to `(..., outputs)`. A `Ragged` keeps its sequences."""
        if isinstance(x, Ragged):
            if x.values.ndim == 1:
                check_shape(_OP, "x.values", x.values, "rows", self._matrix.depth)
            return x.with_values(self(x.values))
        (values,), depth, units = as_floats(_OP, x=x), self._matrix.depth, self._matrix.units
        check_shape(_OP, "x", values, *values.shape[:-1], depth)
        if is_torch(values) and on_gpu(values):
            raise ValueError(f"{_OP}: it runs on the CPU, but x is on {values.device}. Move x.")
        given = to_host(values).reshape(-1, depth)
        rows = given if self._precision == "full" else given.astype(np.float32, copy=False)
        out = memory.empty((len(rows), units), rows.dtype)
        linear(rows, self._in_dtype(rows.dtype), ACTIVATIONS.index(self._activation), out)
        out = out.astype(given.dtype, copy=False).reshape(*values.shape[:-1], units)
        return in_dtype_of(like(out, values), as_array(_OP, "x", x))

    def _in_dtype(self, dtype: np.dtype[Any]) -> Matrix:
        if dtype not in self._by_dtype:
            (stored,) = unpack(self._matrix)
            cast = {name: stored[name].astype(dtype) for name in ("words", "bias")}
            self._by_dtype[dtype] = repack([stored | cast])
        return self._by_dtype[dtype]

    def __getstate__(self) -> dict[str, Any]:
        options = {"precision": self._precision, "activation": self._activation}
        return {"version": _PICKLE_VERSION, "weights": unpack(self._matrix), **options}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_pickle_version(_OP, stored["version"], _PICKLE_VERSION)
        precision = stored["precision"]
        self._set(repack(stored["weights"], FORMATS[precision]), precision, stored["activation"])

    def __repr__(self) -> str:
        sizes = f"inputs={self._matrix.depth}, outputs={self._matrix.units}"
        return f"{_OP}({sizes}, precision={self._precision!r}, activation={self._activation!r})"


def _detached(array: Array | None) -> Any:
    return array.detach().cpu() if is_torch(array) else array
