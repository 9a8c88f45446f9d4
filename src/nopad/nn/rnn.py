"""`LSTM`, `GRU` and `RNN`: torch's modules in all but their kernels, and for `Ragged` too."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from nopad.nn.exporting import run_packed
from nopad.nn.layer import Layer
from nopad.ops.rnn import api, needs
from nopad.ops.rnn.frozen import FrozenRNN
from nopad.ops.rnn.options import Options, parse_options
from nopad.ops.rnn.shapes import Network, describe, split_state
from nopad.tensors.arrays import Array, to_host
from nopad.tensors.checks import as_array, check_choice, check_shape
from nopad.tensors.convert.packed import packed_plan
from nopad.tensors.ragged import Ragged, trusted
from nopad.torch_bridge.forms import uncompiled, unless_exported, unless_traced
from nopad.torch_bridge.internals import detach_flat_weights

_Input = TypeVar("_Input", Tensor, Ragged[Tensor], PackedSequence)
_State = TypeVar("_State")
_Pair = tuple[Tensor, Tensor]


class _Recurrent(Layer, torch.nn.RNNBase, Generic[_State]):
    """Torch's base class makes and initialises the parameters. Dynamo refuses its subclasses."""

    def __init__(self, mode: str, options: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        parsed = parse_options(type(self).__name__, mode, options)
        super().__init__(mode.upper(), *args, **kwargs)
        self._options = parsed
        self._weight_names = [name for name, _ in self.named_parameters()]
        for name in self._weight_names.copy():
            if parsed.preprojected and name.startswith("weight_ih_l0"):
                setattr(self, name, None)
                self._weight_names.remove(name)
            if parsed.peepholes and name.startswith("weight_hh"):
                self._add_peephole(name.replace("_hh", "_peephole"), getattr(self, name))
        network = describe(type(self).__name__, parsed, self._weights())
        if network.inputs != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: with preprojected=True, input_size must be directions * "
                f"gates * hidden_size = {network.inputs}, but is {self.input_size}."
            )

    def _add_peephole(self, name: str, model: Tensor) -> None:
        bound = self.hidden_size**-0.5
        weight = model.new_empty(3, self.hidden_size).uniform_(-bound, bound)
        self.register_parameter(name, torch.nn.Parameter(weight))
        self._weight_names.append(name)

    def _adopt(self) -> None:
        self._options = options = parse_options(type(self).__name__, self.mode.lower(), {})
        sizes = self.input_size, self.hidden_size, self.proj_size
        network = Network(options, self.num_layers, 1 + self.bidirectional, *sizes, self.bias)
        self._weight_names = list(network.shapes())
        detach_flat_weights(self)

    def _release(self) -> None:
        del self._options, self._weight_names

    def _beyond_torch(self) -> dict[str, Any]:
        return self._options.changed()

    def _how_to_quantize(self) -> str:
        return 'For int8, use its freeze(precision="int8"), or call nopad.nn.to_torch(model) first.'

    def flatten_parameters(self) -> None:
        super().flatten_parameters()
        detach_flat_weights(self)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Refuse what `io.rnn_state_dict` read from a layer with other equations."""
        marks = {
            key: key[len(prefix) :] for key in state_dict if key.startswith(prefix + needs.MARK)
        }
        own, told = needs.equations(self._options), metadata.get(needs.METADATA_KEY)
        wanted = told or [mark.removeprefix(needs.MARK) for mark in marks.values()]
        if (told and told != own) or not {*wanted} <= {*own}:
            errors = rest[-1]
            errors.append(
                f"{type(self).__name__}: the weights are of a layer with {', '.join(wanted)}, but "
                f"this one has {', '.join(own)}. Build it with the same. If the saved layer had "
                "other options than its files tell, pass those to io.rnn_state_dict."
            )
            return
        for key in marks:
            del state_dict[key]  # torch passes a copy
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _weights(self) -> dict[str, Tensor]:
        # Looked up on each call, so that pruning, parametrisations and weight dropout are seen.
        return {name: getattr(self, name) for name in self._weight_names}

    def forward(self, input: _Input, hx: _State | None = None) -> tuple[_Input, _State]:
        """Run a `Ragged`, a `PackedSequence` or a dense tensor. The output is of the same kind."""
        if self._is_expanded(input):
            return self._as_torch(getattr(torch.nn, self.mode.partition("_")[0])).forward(input, hx)
        y, _, state = self._run(input, hx, False)
        return y, state

    if TYPE_CHECKING:
        __call__ = forward

    def freeze(self, *, precision: str = "full") -> FrozenRNN:
        """A `FrozenRNN` with a copy of the present weights, no dropout, and that `precision`."""
        options = self._options
        return FrozenRNN(options.mode, self._weights(), precision=precision, **options.changed())

    def _run(self, input: Any, hx: Any, with_cells: bool) -> tuple[Any, Any, Any]:
        if isinstance(input, Ragged):
            return self._run_ragged(input, hx, with_cells)
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx, with_cells)
        if not isinstance(input, Tensor):
            raise TypeError(
                f"{type(self).__name__}: input must be a Ragged, a PackedSequence or a tensor, "
                f"not {type(input).__name__}."
            )
        if input.is_nested:
            raise TypeError(
                f"{type(self).__name__}: input is a nested tensor. Wrap it with Ragged.from_nested."
            )
        if input.dim() == 2:
            return self._run_unbatched(input, hx, with_cells)
        return self._run_dense(input, hx, with_cells)

    def _run_ragged(self, x: Ragged, hx: Any, with_cells: bool) -> tuple[Any, Any, Any]:
        op, dropout = type(self).__name__, self.dropout if self.training else 0.0
        return api.run(op, self._options, x, hx, self._weights(), dropout, with_cells)

    @unless_exported(lambda layer, *args: run_packed(layer._run_ragged, *args))
    @uncompiled
    def _run_packed(self, packed: Any, hx: Any, with_cells: bool) -> tuple[Any, Any, Any]:
        offsets, rows = _unpacking(packed.batch_sizes, packed.sorted_indices)
        check_shape(type(self).__name__, "input.data", packed.data, rows.shape[0], self.input_size)
        rows = rows.to(packed.data.device)
        positions = torch.arange(rows.shape[0], device=rows.device)
        back = torch.empty_like(rows).index_copy_(0, rows, positions)
        x = trusted(packed.data.index_select(0, rows), [offsets])
        y, cells, state = self._run_ragged(x, hx, with_cells)

        def repack(ragged: Ragged) -> PackedSequence:
            return PackedSequence(ragged.values.index_select(0, back), *packed[1:])

        return repack(y), repack(cells) if with_cells else None, state

    def _run_dense(self, input: Tensor, hx: Any, with_cells: bool) -> tuple[Any, Any, Any]:
        axes = ("batch", "steps") if self.batch_first else ("steps", "batch")
        check_shape(type(self).__name__, "input", input, *axes, self.input_size)
        by_sequence = input if self.batch_first else input.transpose(0, 1)
        batch, steps = by_sequence.shape[:2]
        offsets = torch.arange(batch + 1, device="cpu") * steps
        y, cells, state = self._run_ragged(
            trusted(by_sequence.flatten(0, 1), [offsets]), hx, with_cells
        )

        def restore(ragged: Ragged) -> Tensor:
            dense = ragged.values.view(batch, steps, ragged.values.shape[1])
            return dense if self.batch_first else dense.transpose(0, 1).contiguous()

        return restore(y), restore(cells) if with_cells else None, state

    def _run_unbatched(self, input: Tensor, hx: Any, with_cells: bool) -> tuple[Any, Any, Any]:
        op, is_lstm = type(self).__name__, self._options.mode == "lstm"
        h, c = split_state(op, self._options.mode, hx)
        count = self.num_layers * (2 if self.bidirectional else 1)
        if h is not None:
            h = as_array(op, "the state h", h)
            check_shape(op, "the state h", h, count, self.proj_size or self.hidden_size)
            h = h[:, None]
        if c is not None:
            c = as_array(op, "the state c", c)
            check_shape(op, "the state c", c, count, self.hidden_size)
            c = c[:, None]
        x = trusted(input, [torch.arange(2, device="cpu") * input.shape[0]])
        y, cells, state = self._run_ragged(x, (h, c) if is_lstm else h, with_cells)
        state = (state[0].squeeze(1), state[1].squeeze(1)) if is_lstm else state.squeeze(1)
        return y.values, cells.values if with_cells else None, state

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options.changed().items())
        return ", ".join([super().extra_repr(), *options])

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that a pickle names no internal class.
        return super().__getstate__() | {"_options": (self._options.mode, self._options.changed())}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        options = stored["_options"]
        if not isinstance(options, Options):  # as it is in a module's own `__dict__`
            options = parse_options(type(self).__name__, *options)
        super().__setstate__(stored | {"_options": options})


def _unpacking_in_graph(sizes: Tensor, order: Tensor | None) -> tuple[Tensor, Tensor]:
    ranks = torch.arange(sizes[0], device="cpu") if order is None else order.cpu().argsort()  # type: ignore[call-overload]
    reaches = ranks[:, None] < sizes
    offsets = torch.nn.functional.pad(reaches.sum(1).cumsum(0), (1, 0))
    return offsets, (ranks[:, None] + sizes.cumsum(0) - sizes)[reaches]


@unless_traced(_unpacking_in_graph)
def _unpacking(sizes: Tensor, order: Tensor | None) -> tuple[Array, Tensor]:
    """The offsets of a packed batch's sequences, and where each of their rows lies in it."""
    cuts, rows = packed_plan(to_host(sizes), None if order is None else to_host(order))
    return cuts, torch.from_numpy(rows)


class LSTM(_Recurrent[_Pair]):
    """`torch.nn.LSTM`, with the keyword options of docs/rnn.md.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> x = Ragged.from_lengths(torch.randn(3, 4), [2, 0, 1])
        >>> y, (h, c) = LSTM(4, 8, bidirectional=True, peepholes=True)(x)
        >>> y.values.shape, h.shape
        (torch.Size([3, 16]), torch.Size([2, 3, 8]))
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        shape = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("lstm", options, *shape, proj_size, device, dtype)

    def with_cells(self, input: _Input, state: _Pair | None = None) -> tuple[_Input, _Input, _Pair]:
        """As a call, but return `(y, cells, state)`, with the last layer's c at every step."""
        return self._run(input, state, True)


class GRU(_Recurrent[Tensor]):
    """`torch.nn.GRU`, with the keyword options of docs/rnn.md."""

    __module__ = "nopad.nn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        shape = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("gru", options, *shape, device=device, dtype=dtype)


class RNN(_Recurrent[Tensor]):
    """`torch.nn.RNN`, with the keyword options of docs/rnn.md."""

    __module__ = "nopad.nn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        check_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        shape = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(f"rnn_{nonlinearity}", options, *shape, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity
