"""`FrozenRNN`: the recurrent operator for inference, with its weights packed once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nopad.cpu.formats import FORMATS, INT8, check_quantisable
from nopad.gpu.routing import on_gpu
from nopad.ops.rnn.api import check_call, check_cells, run_layers
from nopad.ops.rnn.cpu.stack import Stack, Widened
from nopad.ops.rnn.options import parse_options
from nopad.ops.rnn.shapes import describe, split_state
from nopad.tensors.arrays import Array, ArrayT, HostArray, is_torch, like, to_host
from nopad.tensors.checks import (
    as_array,
    as_floats,
    check_choice,
    check_pickle_version,
    in_dtype_of,
)
from nopad.tensors.ragged import Ragged, check_ragged, shape_of, trusted, with_result
from nopad.torch_bridge.forms import uncompiled

PRECISIONS = tuple(FORMATS)
_PICKLE_VERSION = 1


class FrozenRNN:
    """An LSTM, GRU or plain RNN for inference, on NumPy arrays or tensors.

    It owns a copy of the weights, keeps nothing for backward, and may be called from several
    threads at once. The input sets the dtype of the work and of the results.

    Args:
        mode: "lstm", "gru", "rnn_tanh" or "rnn_relu".
        weights: Named and shaped as in the `state_dict` of torch's module. They give the sizes,
            and the number of layers and directions.
        precision: Of the operands of the matrix products on a CPU: "full", "bfloat16" or "int8".
            Gates and the state stay float32. "int8" needs no calibration. A GPU takes only "full".
        **options: reverse, preprojected, peepholes, cell_clip, clip_nan, proj_clip,
            proj_activation, gate_activation, candidate_activation, cell_activation, reset_after
            and update_keeps_state, as docs/rnn.md defines them.

    Example:
        >>> import numpy as np
        >>> from nopad import Ragged
        >>> weights = {"weight_ih_l0": np.ones((1, 1)), "weight_hh_l0": np.ones((1, 1))}
        >>> running_sum = FrozenRNN("rnn_relu", weights)
        >>> y, h = running_sum(Ragged.from_lengths(np.ones((3, 1)), [2, 0, 1]))
        >>> y.values.ravel(), h.ravel()
        (array([1., 2., 1.]), array([2., 0., 1.]))
    """

    __module__ = "nopad"  # pickles name the public path, which never moves

    @uncompiled
    def __init__(
        self, mode: str, weights: Mapping[str, Array], *, precision: str = "full", **options: Any
    ) -> None:
        op = "FrozenRNN"
        check_choice(op, "precision", precision, PRECISIONS)
        self._precision = precision
        parsed = parse_options(op, mode, options)
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"{op}: weights must map names to arrays, as a state_dict does, "
                f"but is a {type(weights).__name__}."
            )
        self._weights = {name: _own_copy(name, weight) for name, weight in weights.items()}
        self._network = describe(op, parsed, self._weights)
        if precision == "int8":
            for name, weight in self._weights.items():
                check_quantisable(op, name, weight, INT8.MOST_DEPTH)
        self._ordered = [self._weights[name] for name in self._network.shapes()]
        self._dtype = self._weights["weight_hh_l0"].dtype
        self._stacks: dict[Any, Stack] = {}
        self._on_devices: dict[Any, list[Any]] = {}

    @uncompiled
    def __call__(self, x: Ragged[ArrayT], state: Any = None) -> tuple[Ragged[ArrayT], Any]:
        """Run the innermost sequences of `x`, whose values are `(rows, inputs)`.

        Args:
            state: `h`, or `(h, c)` for an LSTM, each `(layers * directions, sequences, width)`.
                None starts from zeros.

        Returns:
            The outputs, `(rows, directions * width)`, and each sequence's final state.
        """
        check_ragged("FrozenRNN", "x", x)
        y, _, state = self._run("FrozenRNN", x.values, x, state, False)
        return with_result(x, y), state

    @uncompiled
    def with_cells(
        self, x: Ragged[ArrayT], state: Any = None
    ) -> tuple[Ragged[ArrayT], Ragged[ArrayT], Any]:
        """As a call, but also return the last LSTM layer's cell state at every step."""
        op = "FrozenRNN.with_cells"
        check_cells(op, self._network.options, True)
        check_ragged(op, "x", x)
        y, cells, state = self._run(op, x.values, x, state, True)
        return with_result(x, y), with_result(x, cells), state

    @uncompiled
    def step(self, x_t: ArrayT, state: Any = None) -> tuple[ArrayT, Any]:
        """Advance independent streams by one step each; `x_t` is `(streams, inputs)`."""
        op = "FrozenRNN.step"
        if self._network.directions == 2 or self._network.options.reverse:
            raise ValueError(
                f"{op}: this network reads backwards, so it needs whole sequences. "
                "Call it with a Ragged."
            )
        if not hasattr(x_t, "dtype"):
            x_t = as_floats(op, x=x_t)[0].astype(self._dtype)
        y, _, state = self._run(op, x_t, None, state, False)
        return y, state

    def _run(
        self, op: str, x: Any, batch: Ragged | None, state: Any, with_cells: bool
    ) -> tuple[Any, ...]:
        """With no `batch` to cut them, each row is a sequence."""
        network = self._network
        shape = None if batch is None else shape_of(op, "x.offsets", batch)
        h, c = (None, None) if state is None else split_state(op, network.options.mode, state)
        values, h, c = as_floats(op, x=x, h=h, c=c)
        check_call(op, network, values, None if shape is None else shape.sequences, h, c)
        is_numpy = type(values) is np.ndarray
        if not is_numpy and on_gpu(values):
            results = self._run_on_gpu(values, batch, h, c, with_cells)
        else:
            rows = to_host(values)
            stack = self._stacks.get(rows.dtype) or self._pack(rows.dtype)
            h, c = None if h is None else to_host(h), None if c is None else to_host(c)
            results = stack.run(rows, shape, h, c, with_cells)
        if values is not x or not is_numpy:
            lead = as_array(op, "x", x)
            results = tuple([in_dtype_of(like(result, values), lead) for result in results])
        y, cells, h, c = results
        return y, cells, (h, c) if network.options.mode == "lstm" else h

    def _pack(self, dtype: Any) -> Any:
        form, single = FORMATS[self._precision], np.dtype(np.float32)
        if self._precision != "full" and dtype != single:
            return Widened(self._stacks.get(single) or self._pack(single))
        return self._stacks.setdefault(dtype, Stack(self._network, self._ordered, dtype, form))

    def _run_on_gpu(
        self, x: Any, batch: Ragged | None, h: Any, c: Any, with_cells: bool
    ) -> tuple[Array, ...]:
        if self._precision != "full":
            raise ValueError(
                f"FrozenRNN: precision={self._precision!r} is for the CPU, but x is on {x.device}. "
                "Move x to the CPU, or freeze the network with precision='full'."
            )
        import torch

        from nopad.ops.rnn.gpu import cudnn

        network, key = self._network, (x.device, x.dtype)
        if key not in self._on_devices:
            copies = [like(weight, x).to(x.dtype) for weight in self._ordered]
            copies = cudnn.flattened(network, copies) if cudnn.covers(network) else copies
            # The next call may come on another stream, which would not wait for these copies.
            torch.get_device_module(x.device).synchronize(x.device)
            self._on_devices[key] = copies
        batch = trusted(x, [np.arange(len(x) + 1)]) if batch is None else batch
        with torch.no_grad():
            return run_layers(network, x, batch, h, c, self._on_devices[key], 0.0, with_cells)

    def __getstate__(self) -> dict[str, Any]:
        # Plain weights, because the packed ones fit this processor only.
        return {
            "version": _PICKLE_VERSION,
            "mode": self._network.options.mode,
            "weights": self._weights,
            "options": self._changed(),
        }

    def _changed(self) -> dict[str, Any]:
        precision = {} if self._precision == "full" else {"precision": self._precision}
        return self._network.options.changed() | precision

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_pickle_version("FrozenRNN", stored["version"], _PICKLE_VERSION)
        FrozenRNN.__init__(self, stored["mode"], stored["weights"], **stored["options"])

    def __repr__(self) -> str:
        network = self._network
        sizes = ("inputs", "hidden", "projection", "layers", "directions")
        shown = {name: getattr(network, name) for name in sizes if getattr(network, name)}
        settings = (f"{name}={value!r}" for name, value in (shown | self._changed()).items())
        return f"FrozenRNN({network.options.mode!r}, {', '.join(settings)})"


def _own_copy(name: str, weight: Array) -> HostArray:
    weight = weight.detach().cpu() if is_torch(weight) else weight
    return to_host(as_floats("FrozenRNN", **{str(name): weight})[0]).copy()
