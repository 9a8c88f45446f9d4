"""Prepared calls: the way from a public function to the CPU back end, settled once per kind."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from nopad import torch_bridge as bridge
from nopad.gpu import routing
from nopad.ops.operator import Operator
from nopad.tensors.arrays import dtype_name
from nopad.tensors.checks import in_dtype_of
from nopad.tensors.ragged import Ragged, shape_of

_PLAIN_OPTIONS = frozenset([type(None), bool, int, float, str])
_MOST_KINDS = 256  # of one prepared call; an option that changes with every call would fill memory


class _Way(NamedTuple):
    """From the parts of a call, followed by `constants`, to the arguments of its operator."""

    arguments: Callable[[list[Any]], Sequence[Any]]
    constants: list[Any]


class Prepared:
    """Call it with the arguments of `check`. It returns the operator's first result.

    `check` runs for each new kind of arguments. If it hands the arrays on as they are, under the
    schema's names, later calls of that kind skip it, and their memory goes to the CPU back end.

    A kind is the options, the arrays' types, dtypes and shapes, and whether a gradient is wanted.
    Of what changes from batch to batch, which is rows, innermost sequences and the sizes of an
    array of integers, it tells only which are equal. So `check` may ask no more than that, and
    reads no contents.
    """

    def __init__(self, operator: Operator, check: Callable[..., Sequence[Any]]) -> None:
        self._operator, self._check = operator, check
        self._names = list(inspect.signature(check).parameters)
        self._ways: dict[tuple[Any, ...], _Way | None] = {}

    def __call__(self, *given: Any) -> Any:
        eager = None if sys.modules.get("torch") is None else bridge.eager
        if (eager is not None and eager.is_watched()) or routing.interpreted:
            return self._call_checked(given, self._check(*given))
        # Each argument, and after them each `Shape`. In `on_host`, an array stands for a tensor.
        on_host, tensors = list(given), {}
        kind: list[Any] = []
        sizes: list[int] = []
        for at, part in enumerate(given):
            form, shape = type(part), None
            if form in _PLAIN_OPTIONS:
                kind += form, part
                continue
            if form is Ragged:
                ragged, shape, part = part, part._shape, part._values
                if shape is None or ragged._lod or shape.tensor is not None:
                    shape = shape_of(self._operator.name, f"{self._names[at]}.offsets", ragged)
                on_host.append(shape)
                form = type(part)
            if eager is not None and form in eager.PLAIN_TYPES:
                tensors[at], part = part, eager.borrow(part)
            elif form is tuple and _PLAIN_OPTIONS.issuperset(map(type, part)):
                kind += tuple(map(type, part)), part
                continue
            elif form is not np.ndarray or not (part.flags.c_contiguous and part.flags.aligned):
                part = None
            if part is None or not (size := part.shape) or (shape and size[0] != shape.rows):
                return self._call_checked(given, self._check(*given))
            on_host[at] = part
            if shape is not None:
                kind += form, (part.dtype, size[1:])
                sizes += size[0], shape.sequences
            else:
                kind += form, (part.dtype, len(size) if part.dtype.kind == "i" else size, None)
                sizes += size
        trains = eager is not None and eager.needs_gradient(tensors.values())
        key = (*kind, *map(sizes.index, sizes), trains)
        if (way := self._ways.get(key)) is None:
            args = self._check(*given)
            if key not in self._ways:
                if len(self._ways) >= _MOST_KINDS:
                    self._ways.clear()
                self._ways[key] = self._find_way(given, args)
            return self._call_checked(given, args)
        on_host += way.constants
        operator, args = self._operator, way.arguments(on_host)
        if eager is not None and trains and operator.gradient is not None:
            for at, tensor in tensors.items():
                on_host[at] = tensor
            borrowed, args = operator.arrays_in(args), way.arguments(on_host)
            result = eager.recorder(operator)(args, borrowed, *operator.arrays_in(args))
            return result[0] if type(result) is tuple else result
        result = operator.cpu(*args)
        result = result[0] if type(result) is tuple else result
        return eager.from_numpy(result) if eager is not None and tensors else result

    def _call_checked(self, given: Sequence[Any], args: Sequence[Any]) -> Any:
        """Where `check` has widened half precision, the result is rounded back."""
        operator = self._operator
        result = operator(*args)
        result = result[0] if isinstance(result, tuple) else result
        lead = given[self._names.index(operator.names[operator.places[operator.lead]])]
        lead = lead.values if isinstance(lead, Ragged) else lead
        is_widened = hasattr(lead, "dtype") and dtype_name(result) == "float32"
        return in_dtype_of(result, lead) if is_widened else result

    def _find_way(self, given: Sequence[Any], args: Sequence[Any]) -> _Way | None:
        """None if `check` has converted an array or made one, as it must then do each time."""
        operator, raggeds = (
            self._operator,
            [at for at, it in enumerate(given) if type(it) is Ragged],
        )
        cut = {at: cuts.rows for at, _, cuts in operator.cuts}
        places: list[int] = []
        constants: list[Any] = []
        for at, (name, arg) in enumerate(zip(operator.names, args, strict=False)):
            name = cut.get(at, name)
            source = self._names.index(name) if name in self._names else None
            part: Any = None if source is None else given[source]
            if source is not None and at in cut and arg is part:
                places.append(len(given) + raggeds.index(source))
            elif source is not None and arg is (part.values if source in raggeds else part):
                places.append(source)
            elif at in cut or (at in operator.places and arg is not None):
                return None
            else:
                places.append(len(given) + len(raggeds) + len(constants))
                constants.append(arg)
        arrays = [array for array in operator.arrays_in(args) if array is not None]
        if len({type(array) is np.ndarray for array in arrays}) > 1:
            return None
        return _Way(itemgetter(*places), constants)


def prepared(operator: Operator) -> Callable[[Callable[..., Sequence[Any]]], Prepared]:
    """Decorate a function that checks what users pass, and returns the operator's arguments."""
    return functools.partial(Prepared, operator)
