"""`Operator`: one record of an operator's parts, and the one place that picks among them."""

import pkgutil
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nopad import torch_bridge as bridge
from nopad.cpu.compiler.target import VECTOR_BITS
from nopad.gpu import routing
from nopad.gpu.support import runs_triton
from nopad.ops.lending import lender
from nopad.tensors.arrays import check_room, dtype_name, namespace, to_host, to_torch
from nopad.tensors.ragged import Ragged, shape_of
from nopad.tensors.shape import Shape

_FEW_ELEMENTS = 4096
_recent: deque[Shape] = deque(maxlen=2)  # a batch's inputs and its labels


class Gradient(NamedTuple):
    """To be traceable, `backward` calls other operators rather than kernels."""

    save: Callable[..., Sequence[Any]]  # (inputs, output) -> what backward needs, of any types
    backward: Callable[..., Sequence[Any]]  # (saved, needs, *upstream) -> the first inputs' own
    results: int = 1  # later ones have no gradient. Of several, an unused one's is None
    # (inputs) -> whether the call is linear in the first, its only float, which need not be kept
    is_linear: Callable[[Sequence[Any]], bool] | None = None
    is_sparse: Callable[[Sequence[Any]], bool] | None = None  # (inputs) -> whether one will be


class Cuts(NamedTuple):
    """Marks offsets in a schema. Callers pass a `Ragged` there, and back ends get its `Shape`."""

    rows: str  # the argument whose rows they cut, or that counts those rows
    op: str  # with `name`, for errors
    name: str


class Record(NamedTuple):
    """A last argument that is a record, which a schema spells as its last `size` arguments."""

    size: int
    to_plain: Callable[[Any], Sequence[Any]]
    from_plain: Callable[..., Any]


class _Deferred:
    """Stands for a module or a function in it, and imports it at the first call."""

    def __init__(self, path: str) -> None:
        self._path, self._function = path, None

    def __getattr__(self, name: str) -> "_Deferred":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Deferred(f"{self._path}.{name}")

    def __call__(self, *args: Any) -> Any:
        self._function = function = self._function or pkgutil.resolve_name(self._path)
        return function(*args)


def back_ends(family: str) -> tuple[_Deferred, ...]:
    """A family's `gpu.operators`, `onnx` and `portable`, which need torch or Triton to import."""
    return tuple(_Deferred(f"{family}.{name}") for name in ("gpu.operators", "onnx", "portable"))


class Operator:
    """Call it with arguments whose shapes and dtypes are checked; back ends check contents.

    Args:
        schema: Its name in `torch.ops.nopad` and its signature, in torch's notation.
        cpu: The back end for C-contiguous NumPy arrays. It returns new ones, and keeps none.
        gpu: The same for contiguous tensors. Without one, a GPU takes the portable form.
        portable: The same in plain, differentiable torch operations on any device. It returns only
            the results that have a gradient, and ordinary calls never take it.
        fake: The shape rule, which returns empty tensors. It sees offsets as a tensor.
        onnx: It adds its nodes to the `Graph` given first.
        lead: The argument whose kind and device decide the path; by default the first array.
            Beside a tensor there, the other arrays must be tensors too.
        copies: Whether it only copies from `lead`, which may then have any strides and dtype.
    """

    vector_bits = VECTOR_BITS  # shape rules depend on it

    def __init__(
        self,
        schema: str,
        *,
        cpu: Callable[..., Any],
        gpu: Callable[..., Any] | None = None,
        portable: Callable[..., Any] | None = None,
        fake: Callable[..., Any],
        gradient: Gradient | None = None,
        offsets: Mapping[str, Cuts] | None = None,
        record: Record | None = None,
        lead: str | None = None,
        copies: bool = False,
        onnx: Callable[..., Any] | None = None,
    ) -> None:
        self.schema, self.cpu, self.gpu, self.fake = schema, cpu, gpu, fake
        self.portable, self.gradient, self.record, self.copies = portable, gradient, record, copies
        self.name, _, signature = schema.partition(") ->")[0].partition("(")
        kinds = {name: kind for kind, name in map(str.split, signature.split(","))}
        self.onnx, self.names, self.kinds = onnx, list(kinds), list(kinds.values())
        names, cuts = self.names, offsets or {}
        arrays = [name for name in names if kinds[name] in ("Tensor", "Tensor?")]
        arrays = [name for name in arrays if name not in cuts]
        self.cuts = tuple((names.index(n), names.index(c.rows), c) for n, c in cuts.items())
        self.places = tuple(map(names.index, arrays))
        self._list_place = next((names.index(n) for n in names if kinds[n] == "Tensor[]"), None)
        self.lead = arrays.index(lead) if lead else 0
        bridge.OPERATORS.put(self)

    def __call__(self, *args: Any) -> Any:
        arrays = self.arrays_in(args)
        if isinstance((arrays or args)[self.lead], np.ndarray):
            for at in range(self.copies, len(arrays)):
                if arrays[at] is not None:
                    arrays[at] = to_host(arrays[at])
            return self.cpu(*self.with_arrays(self.with_shapes(args), arrays))
        if (borrowed := self.borrow(arrays)) is None or not self.has_back_end(arrays):
            return bridge.registry.dispatch(self, args)
        output = self.run(shaped := self.with_shapes(args), arrays, borrowed)
        if self.gradient is not None and bridge.eager.needs_gradient(arrays):
            return bridge.eager.recorder(self)((shaped, output), *arrays)
        return output

    @staticmethod
    def borrow(tensors: Sequence[Any]) -> list[Any] | None:
        """Each one's memory or None, for `run`. None if the call needs the dispatcher."""
        if bridge.eager.is_watched():
            return None
        arrays = lender(True)(tensors)
        if arrays.pop() is None:
            for tensor, array in zip(tensors, arrays, strict=True):
                if array is None and tensor is not None and not bridge.internals.is_plain(tensor):
                    return None
        return arrays

    def run(self, args: Sequence[Any], tensors: Sequence[Any], borrowed: Any = None) -> Any:
        """Compute on `tensors`, the arrays in `args`, below autograd and the dispatcher.

        `borrowed` has, for each, its memory or None.
        """
        arrays = borrowed or [None] * len(tensors)
        if tensors and (arrays[self.lead] is None or routing.interpreted):
            lead = tensors[self.lead]
            # NumPy lacks these, and converting a whole table would cost far more than a look-up.
            if self.copies and dtype_name(lead).startswith(("bfloat16", "complex32", "float8")):
                bits = lead.detach().view(getattr(namespace(lead), f"int{8 * lead.itemsize}"))
                return self.run(args, [bits, *tensors[1:]]).view(lead.dtype).detach()
            if self.gpu is not None and routing.on_gpu(lead):
                return self.gpu(*self.with_arrays(args, self._dense(tensors)))
        for at, tensor in enumerate(tensors):
            if arrays[at] is None and tensor is not None:
                arrays[at] = _on_host(tensor, keeps_strides=at < self.copies)
        return bridge.eager.to_tensors(self.cpu(*self.with_arrays(args, arrays)))

    def _dense(self, tensors: Sequence[Any]) -> list[Any]:
        dense = [None if it is None else it.detach().contiguous() for it in tensors[self.copies :]]
        return [it.detach() for it in tensors[: self.copies]] + dense

    def has_back_end(self, tensors: Sequence[Any]) -> bool:
        if not tensors or ((lead := tensors[self.lead]).is_cpu and not routing.interpreted):
            return True
        if routing.on_gpu(lead):
            return (self.gpu is not None or self.portable is None) and runs_triton(lead)
        return lead.is_cpu or lead.is_meta

    def arrays_in(self, args: Sequence[Any]) -> list[Any]:
        """The array arguments but for offsets, followed by the items of a list of arrays."""
        arrays = [args[at] for at in self.places]
        return arrays if self._list_place is None else [*arrays, *args[self._list_place]]

    def with_arrays(self, args: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """Undo `arrays_in`."""
        args = list(args)
        for at, array in zip(self.places, arrays):  # noqa: B905  (a keyword doubles its cost)
            args[at] = array
        if self._list_place is not None:
            args[self._list_place] = list(arrays[len(self.places) :])
        return args

    def with_shapes(self, args: Sequence[Any]) -> list[Any]:
        """Put a `Shape` that fits its rows for each `Ragged`, `Shape` or vector of offsets."""
        args = list(args)
        for at, rows_at, (_, op, name) in self.cuts:
            given, rows = args[at], args[rows_at]
            rows = rows if type(rows) is int else rows.shape[0]
            if isinstance(given, Ragged):
                given = shape_of(op, name, given)
            if type(given) is not Shape:
                given = recognised(op, name, given, rows)
            args[at] = given if given.rows == rows else Shape(op, name, given.offsets, rows)
        return args

    def to_plain(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as the schema spells them."""
        plain = list(args)
        for at, _, _ in self.cuts:
            if isinstance(plain[at], (Ragged, Shape)):
                plain[at] = to_torch(plain[at].offsets)
        return plain if self.record is None else [*plain[:-1], *self.record.to_plain(plain[-1])]

    def from_plain(self, args: Sequence[Any]) -> Sequence[Any]:
        """Put the record together again, and drop the name of the build."""
        args = args[: len(self.kinds)]
        if (record := self.record) is None:
            return args
        return *args[: -record.size], record.from_plain(*args[-record.size :])


def _on_host(tensor: Any, *, keeps_strides: bool) -> Any:
    array = bridge.internals.view(tensor)
    if keeps_strides or array.flags.carray:
        return array
    if array.size < _FEW_ELEMENTS:
        return array.copy()
    check_room(array.shape, array)
    # Torch makes a large copy: it is threaded, and fills a broadcast gradient faster.
    return to_host(bridge.internals.view(tensor.contiguous()))


def recognised(op: str, name: str, offsets: Any, rows: int) -> Shape:
    """A graph holds only the offsets, yet its operators should share plans and device copies."""
    host = to_host(offsets)
    for shape in tuple(_recent):
        if shape.rows == rows and shape.offsets.shape == host.shape and shape.has_offsets(host):
            return shape
    _recent.append(shape := Shape(op, name, host.copy(), rows))
    return shape
