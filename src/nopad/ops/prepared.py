"""Prepared calls: the way from a public function to the CPU back end, settled once per kind."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nopad import torch_bridge as bridge
from nopad.gpu import routing
from nopad.ops.lending import lender
from nopad.ops.operator import Operator
from nopad.tensors.arrays import HostArray, dtype_name
from nopad.tensors.checks import in_dtype_of
from nopad.tensors.ragged import Ragged

_T = TypeVar("_T")
_MOST_KINDS = 256  # of one prepared call; an option that changes with every call would fill memory


class _Way(NamedTuple):
    """From the parts of a call, followed by `constants`, to the arguments of its operator."""

    arguments: Callable[[list[Any]], Sequence[Any]]
    constants: list[Any]
    finish: Callable[[HostArray], Any]  # gives a result the kind of the arrays


class Prepared:
    """`call` takes the arguments of `check`, and returns the operator's first result.

    `check` runs for each new kind of arguments. If it hands the arrays on as they are, under the
    schema's names, later calls of that kind skip it, and their memory goes to the CPU back end.
    So `check` may ask no more than `lending` puts in a kind, and reads no contents.
    """

    def __init__(self, operator: Operator, check: Callable[..., Sequence[Any]]) -> None:
        self._operator, self._check = operator, check
        self._names = list(inspect.signature(check).parameters)
        self._ways: dict[tuple[Any, ...], _Way | None] = {}

    def call(self, *given: Any) -> Any:
        parts = _parts_and_kind(given)
        if (kind := parts.pop()) is None or (way := self._ways.get(kind)) is None:
            args = self._check(*given)
            if kind is not None and kind not in self._ways:
                _keep(self._ways, kind, self._find_way(given, args))
            return self._call_checked(given, args)
        arguments, constants, finish = way
        operator = self._operator
        result = operator.cpu(*arguments(parts := parts + constants))
        if not kind[-1] or operator.gradient is None:
            return finish(result[0] if type(result) is tuple else result)
        parts[: len(given)] = _values_of(given)
        call = (args := arguments(parts)), bridge.eager.to_tensors(result)
        result = bridge.eager.recorder(operator)(call, *operator.arrays_in(args))
        return result[0] if type(result) is tuple else result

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
        if len(on_host := {type(array) is np.ndarray for array in arrays}) > 1:
            return None
        finish = np.asarray if True in on_host else bridge.eager.from_numpy
        return _Way(itemgetter(*places), constants, finish)


def prepared(operator: Operator) -> Callable[[Callable[..., Sequence[Any]]], Callable[..., Any]]:
    """Decorate a function that checks what users pass, and returns the operator's arguments."""
    return lambda check: Prepared(operator, check).call  # a method is called sooner than an object


def once_per_kind(
    check: Callable[..., tuple[_T, list[Any]]],
) -> Callable[..., tuple[_T, list[Any]]]:
    """The same for the checks of a call that runs several operators.

    `check(settings, x, *arrays)` returns what it has found, and the arrays as the operators take
    them, followed by the `Ragged` x. A later call that wants no gradient, and `may_lend`, gets
    their memory instead, followed by the `Shape`.
    """
    findings: dict[Any, _T] = {}

    def call(settings: Hashable, *given: Any, may_lend: bool) -> tuple[_T, list[Any]]:
        parts = _parts_and_kind(given)
        if (kind := parts.pop()) is None:
            return check(settings, *given)
        if (found := findings.get((settings, kind))) is not None:
            return found, parts if may_lend and not kind[-1] else [*_values_of(given), given[0]]
        found, arrays = check(settings, *given)
        if all(map(is_, arrays, _values_of(given))):
            _keep(findings, (settings, kind), found)
        return found, arrays

    return call


def _parts_and_kind(given: Sequence[Any]) -> list[Any]:
    """A call that a tool must see has no kind."""
    if bridge.modules.get("torch") is None:
        return lender(False)(given)
    return [None] if bridge.eager.is_watched() or routing.interpreted else lender(True)(given)


def _values_of(given: Sequence[Any]) -> list[Any]:
    return [it._values if type(it) is Ragged else it for it in given]


def _keep(known: dict[Any, _T], kind: Hashable, value: _T) -> None:
    if len(known) >= _MOST_KINDS:
        known.clear()
    known[kind] = value
