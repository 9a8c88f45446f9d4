"""What a set of weights describes, and the checks of weights, input and state against it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nopad.ops.rnn.options import ACTIVATIONS, CELLS, Options
from nopad.tensors.arrays import Array
from nopad.torch_bridge.forms import fixed, remembered, unless_jit_traced

_SUFFIXES = ("", "_reverse")
_ACTIVATIONS = tuple(name for name in Options._fields if name.endswith("_activation"))
_SWITCHES = tuple(name for name, value in Options._field_defaults.items() if type(value) is bool)
_NO_CLIP = (0.0, 0.0)  # no real clip has equal bounds


class Network(NamedTuple):
    """The options and sizes of some layers. A back end gets those of one, with flat weights."""

    options: Options
    layers: int
    directions: int
    inputs: int  # the width of x
    hidden: int
    projection: int  # 0 for none
    bias: bool
    in_bfloat16: bool = False  # the operands of the CPU's products

    @property
    def outputs(self) -> int:
        """The width of h."""
        return self.projection or self.hidden

    def layer(self, number: int) -> "Network":
        """One of the layers, as a network of its own."""
        options = self.options._replace(preprojected=False) if number else self.options
        inputs = self.directions * self.outputs if number else self.inputs
        return Network(options, 1, self.directions, inputs, *self[4:])

    def roles(self, layer: int = 0) -> dict[str, tuple[int, ...]]:
        """The shape of each weight of one direction of a layer."""
        rows = self.options.cell.gates * self.hidden
        shapes: dict[str, tuple[int, ...]] = {}
        if layer or not self.options.preprojected:
            shapes["weight_ih"] = (rows, self.directions * self.outputs if layer else self.inputs)
        shapes["weight_hh"] = (rows, self.outputs)
        if self.bias:
            shapes["bias_ih"] = shapes["bias_hh"] = (rows,)
        if self.projection:
            shapes["weight_hr"] = (self.projection, self.hidden)
        if self.options.peepholes:
            shapes["weight_peephole"] = (3, self.hidden)
        return shapes

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight by its full name, in the order in which back ends take them."""
        return {
            f"{role}_l{layer}{suffix}": shape
            for layer in range(self.layers)
            for suffix in _SUFFIXES[: self.directions]
            for role, shape in self.roles(layer).items()
        }


def to_plain(layer: Network) -> tuple[list[int], list[float]]:
    """One layer's record as torch's schema can hold it: its sizes and choices, and its clips."""
    options = layer.options
    codes = [*layer[2:6], int(layer.bias), list(CELLS).index(options.mode)]
    codes += [ACTIVATIONS.index(getattr(options, name)) for name in _ACTIVATIONS]
    codes += [int(getattr(options, name)) for name in _SWITCHES] + [1] * layer.in_bfloat16
    return codes, [*(options.cell_clip or _NO_CLIP), *(options.proj_clip or _NO_CLIP)]


def from_plain(codes: Sequence[int], clips: Sequence[float]) -> Network:
    directions, inputs, hidden, projection, bias, mode, *choices = map(int, codes)
    given: dict[str, Any] = {name: ACTIVATIONS[choices.pop(0)] for name in _ACTIVATIONS}
    given |= {name: bool(choices.pop(0)) for name in _SWITCHES}
    for name, clip in ("cell_clip", tuple(clips[:2])), ("proj_clip", tuple(clips[2:])):
        given[name] = None if clip == _NO_CLIP else clip
    options = Options(list(CELLS)[mode], **given)
    return Network(options, 1, directions, inputs, hidden, projection, bool(bias), bool(choices))


@remembered
def layers_of(network: Network) -> list[tuple[Network, slice]]:
    """Each layer, and where its weights are in the order of `Network.shapes`."""
    layers, start = [], 0
    for number in range(network.layers):
        end = start + len(network.roles(number)) * network.directions
        layers.append((network.layer(number), slice(start, end)))
        start = end
    return layers


@remembered
def order_of(network: Network, *names: str) -> list[int]:
    """Where among `names` each weight is, in the order of `Network.shapes`."""
    return [names.index(name) for name in network.shapes()]


def describe(op: str, options: Options, weights: Mapping[str, Array]) -> Network:
    """Read the sizes off the weights, and check that every one of them fits."""
    shapes = [(name, weight.shape) for name, weight in weights.items() if weight is not None]
    return _describe(op, options, _as_numbers(shapes))


@unless_jit_traced(lambda shapes: tuple((name, fixed(shape)) for name, shape in shapes))
def _as_numbers(shapes: list[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    return tuple(shapes)


@remembered
def _describe(op: str, options: Options, shapes: tuple[tuple[str, Any], ...]) -> Network:
    weights = {name: tuple(shape) for name, shape in shapes}
    network = _infer(op, options, weights)
    expected = network.shapes()
    for name, shape in expected.items():
        if name not in weights:
            raise ValueError(
                f"{op}: weight {name!r}, of shape {shape}, is missing. {_listing(weights)}"
            )
        if weights[name] != shape:
            raise ValueError(f"{op}: {name} has shape {weights[name]}, but must be {shape}.")
    for name, weight in weights.items():
        if name not in expected:
            raise ValueError(
                f"{op}: weight {name!r}, of shape {weight}, has no place in this "
                f"{options.mode}, which takes {expected}. Check its name, and the options."
            )
    if min(network.inputs, network.hidden) < 1:
        raise ValueError(f"{op}: the input and hidden sizes must be above 0. {_listing(weights)}")
    if options.reverse and network.directions == 2:
        raise ValueError(f"{op}: reverse=True is for one direction, but there are two. Drop it.")
    if not network.projection and (options.proj_clip or options.proj_activation != "identity"):
        raise ValueError(f"{op}: proj_clip and proj_activation need a projection, weight_hr_l0.")
    return network


def _infer(op: str, options: Options, weights: Mapping[str, tuple[int, ...]]) -> Network:
    def size(role: str, axis: int) -> int:
        """A size in the first layer, or 0 if the weight is missing or has too few axes."""
        weight = weights.get(f"{role}_l0")
        return weight[axis] if weight is not None and len(weight) > axis else 0

    gates = options.cell.gates
    projection = size("weight_hr", 0) if options.cell.has_cell_state else 0
    # The weights vote, so that the error names the one that is wrong, not those that are right.
    votes = [size(role, 0) // gates for role in ("weight_ih", "bias_ih", "bias_hh", "weight_hh")]
    votes = [vote for vote in [size("weight_hr" if projection else "weight_hh", 1), *votes] if vote]
    if not votes:
        raise ValueError(
            f"{op}: weight 'weight_hh_l0', of shape ({gates} * hidden, hidden), is missing or "
            f"empty. Names are those of torch's state_dict, with no prefix. {_listing(weights)}"
        )
    support = [votes.count(vote) for vote in votes]
    hidden = votes[support.index(max(support))]
    layers = 1
    while f"weight_hh_l{layers}" in weights or f"weight_ih_l{layers}" in weights:
        layers += 1
    directions = 2 if "weight_hh_l0_reverse" in weights or "weight_ih_l0_reverse" in weights else 1
    inputs = directions * gates * hidden if options.preprojected else size("weight_ih", 1)
    if not options.preprojected and "weight_ih_l0" not in weights:
        raise ValueError(
            f"{op}: weight 'weight_ih_l0', of shape ({gates * hidden}, inputs), is missing. "
            f"If x is already multiplied by it, pass preprojected=True. {_listing(weights)}"
        )
    bias = "bias_ih_l0" in weights or "bias_hh_l0" in weights
    return Network(options, layers, directions, inputs, hidden, projection, bias)


def _listing(weights: Mapping[str, tuple[int, ...]]) -> str:
    given = ", ".join(f"{name} {weight}" for name, weight in weights.items())
    return f"The weights given are: {given or 'none'}."


def split_state(op: str, mode: str, state: Any) -> tuple[Any, Any]:
    """Return `h` and `c`, each of which may be None."""
    if state is None:
        return None, None
    if mode != "lstm":
        if isinstance(state, tuple):
            raise TypeError(f"{op}: the state of a {mode} is one array, h, not a tuple.")
        return state, None
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise TypeError(f"{op}: the state of an lstm is a pair (h, c), not {type(state).__name__}.")
    return state[0], state[1]


def state_shapes(network: Network, sequences: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `h` and `c`. Only an LSTM's `c` has any width."""
    count = network.layers * network.directions
    cell = network.hidden if network.options.cell.has_cell_state else 0
    return (count, sequences, network.outputs), (count, sequences, cell)
