"""A reader of pickles that hold only NumPy arrays and plain containers.

A restricted `pickle.Unpickler` runs no foreign code, but it still allocates whatever size or memo
index a file claims, recurses without limit to hash a nested key, and gives NumPy's `__setstate__`
unchecked input. So this interprets the few opcodes needed, and imports and calls nothing by name.
"""

import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nopad.io.source import Source, from_bfloat16, view
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

_CONSTANTS = {
    pickle.NONE: None,
    pickle.NEWTRUE: True,
    pickle.NEWFALSE: False,
    pickle.EMPTY_TUPLE: (),
}
# These map an opcode to the `struct` code of the number that follows it.
_NUMBERS = {pickle.BININT1: "B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}
_TEXTS = {pickle.SHORT_BINUNICODE: "B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}
_PYTHON2_TEXTS = {pickle.SHORT_BINSTRING: "B", pickle.BINSTRING: "<i"}
_BYTES = {
    pickle.SHORT_BINBYTES: "B",
    pickle.BINBYTES: "<I",
    pickle.BINBYTES8: "<Q",
    pickle.BYTEARRAY8: "<Q",
}
_PUTS = {pickle.BINPUT: "B", pickle.LONG_BINPUT: "<I"}
_GETS = {pickle.BINGET: "B", pickle.LONG_BINGET: "<I"}
_TUPLE_SIZES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}

# Each global stands for its last name, which `_Machine._call` gives a meaning.
_GLOBALS = {
    "numpy.ndarray",
    "numpy.dtype",
    *(
        f"numpy.{core}.{name}"
        for core in ("core", "_core")
        for name in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
    ),
    "collections.OrderedDict",
    "builtins.tuple",  # Paddle pickles a tensor as a call of tuple, on its name and array
    "__builtin__.tuple",
    "_codecs.encode",  # these two are how protocol 2 spells bytes
    "__builtin__.bytes",
}
_NUMERIC_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_LONGEST_GLOBAL = 256


@dataclass(repr=False, eq=False)
class PickledArray:
    """An array's place in the result. Pickles create an array first, and fill it later."""

    array: HostArray | None = None


@dataclass
class _Global:
    name: str


def unpickle(source: Source) -> Any:
    """Return dicts, lists, tuples, strings, numbers and None, with `PickledArray` for arrays."""
    machine = _Machine(source)
    try:
        while (opcode := bytes(source.read(1, "the pickle"))) != pickle.STOP:
            machine.step(opcode)
        result = machine.stack.pop()
    except (IndexError, KeyError, UnicodeError):
        raise FormatError(f"the pickle is damaged before byte {source.position}.") from None
    if machine.stack or machine.outer_stacks:
        raise FormatError(f"the pickle stops unfinished at byte {source.position}.")
    source.expect_end()
    return result


class _Machine:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []  # one for each open MARK
        self.memo: dict[int, Any] = {}
        self.encoded: dict[str, bytearray] = {}  # so that reusing a text cannot multiply memory
        self.widened: dict[int, tuple[bytearray, HostArray]] = {}  # likewise, by the data's id

    def step(self, opcode: bytes) -> None:
        push: Callable[[Any], None] = self.stack.append
        if opcode in _CONSTANTS:
            push(_CONSTANTS[opcode])
        elif opcode in _NUMBERS:
            push(self._number(_NUMBERS[opcode]))
        elif opcode == pickle.LONG1:
            push(int.from_bytes(self._sized("B"), "little", signed=True))
        elif opcode in _TEXTS:
            push(self._sized(_TEXTS[opcode]).decode())
        elif opcode in _PYTHON2_TEXTS:
            push(self._sized(_PYTHON2_TEXTS[opcode]).decode("latin1"))
        elif opcode in _BYTES:
            push(self._sized(_BYTES[opcode]))
        elif opcode in _GETS:
            push(self.memo[self._number(_GETS[opcode])])
        elif opcode in _PUTS:
            self.memo[self._number(_PUTS[opcode])] = self.stack[-1]
        elif opcode in _TUPLE_SIZES:
            push(tuple(self._pop(_TUPLE_SIZES[opcode])))
        else:
            self._step_structure(opcode)

    def _step_structure(self, opcode: bytes) -> None:
        match opcode:
            case pickle.PROTO:
                self._number("B")
            case pickle.FRAME:
                self.source.require(self._number("<Q"), "a frame of the pickle")
            case pickle.MEMOIZE:
                self.memo[len(self.memo)] = self.stack[-1]
            case pickle.MARK:
                self.outer_stacks.append(self.stack)
                self.stack = []
            case pickle.EMPTY_DICT:
                self.stack.append({})
            case pickle.EMPTY_LIST:
                self.stack.append([])
            case pickle.TUPLE:
                items = self._pop_to_mark()
                self.stack.append(tuple(items))
            case pickle.APPEND | pickle.APPENDS:
                items = self._pop(1) if opcode == pickle.APPEND else self._pop_to_mark()
                self._top(list).extend(items)
            case pickle.SETITEM | pickle.SETITEMS:
                self._set_items(self._pop(2) if opcode == pickle.SETITEM else self._pop_to_mark())
            case pickle.GLOBAL:
                self.stack.append(_admit(self._line(), self._line()))
            case pickle.STACK_GLOBAL:
                self.stack.append(_admit(*self._pop(2)))
            case pickle.REDUCE:
                self.stack.append(self._call(*self._pop(2)))
            case pickle.BUILD:
                state = self.stack.pop()
                self._set_state(self.stack[-1], state)
            case _:
                names = {known.code.encode("latin1"): known.name for known in pickletools.opcodes}
                raise FormatError(
                    f"the pickle has opcode {names.get(opcode, opcode.hex())} before byte "
                    f"{self.source.position}, but only arrays and plain containers are admitted."
                )

    def _call(self, function: Any, arguments: Any) -> Any:
        match function, arguments:
            case _Global("_reconstruct"), (_Global("ndarray"), (0,), _):
                return PickledArray()
            case _Global("dtype"), (str(code), _, _):
                if not _NUMERIC_DTYPE.fullmatch(code):
                    raise FormatError(
                        f"it pickles an array of dtype {code[:20]!r}, not of numbers."
                    )
                return np.dtype(f"<{code}")
            case _Global("scalar"), (dtype, data):
                return PickledArray(self._array(data, dtype, (), fortran=False))
            case _Global("_frombuffer"), (data, dtype, shape, "C" | "F" as order):
                return PickledArray(self._array(data, dtype, shape, fortran=order == "F"))
            case _Global("OrderedDict"), ():
                return {}
            case _Global("tuple"), (tuple(items),):
                return items
            case _Global("encode"), (str(text), "latin1"):
                return self._encode(text)
            case _Global("bytes"), ():
                return bytearray()
        raise self._unexpected("a call")

    def _set_state(self, target: Any, state: Any) -> None:
        match target, state:
            case np.dtype(), (3, "<" | "|", None, None, None, -1, -1, 0):
                pass
            case np.dtype(), (3, ">", *_):
                raise FormatError("it pickles a big-endian array, which Paddle never writes.")
            case PickledArray(None), (1, shape, dtype, int(fortran), data):
                target.array = self._array(data, dtype, shape, fortran=bool(fortran))
            case _:
                raise self._unexpected("an object's state")

    def _array(self, data: Any, dtype: Any, shape: Any, *, fortran: bool) -> HostArray:
        if isinstance(data, str):  # Python 2 did not tell bytes from text
            data = self._encode(data)
        sound = isinstance(data, bytearray) and isinstance(dtype, np.dtype)
        if not (sound and isinstance(shape, tuple) and all(type(size) is int for size in shape)):
            raise self._unexpected("an array")
        if len(data) <= 1:  # Python interns these, so unrelated arrays would share them
            data = data.copy()
        array = view(data, dtype, shape[::-1] if fortran else shape, "a pickled array")
        if dtype == np.uint16:  # Paddle has no such type, and both saves and loads it as bfloat16
            if id(data) not in self.widened:
                self.widened[id(data)] = data, from_bfloat16(array)
            array = self.widened[id(data)][1].reshape(array.shape)
        return array.T if fortran else array

    def _set_items(self, items: list[Any]) -> None:
        target, keys = self._top(dict), items[::2]
        if len(items) % 2 or not all(isinstance(key, str | int) for key in keys):
            raise self._unexpected("a dict")
        for key, value in zip(keys, items[1::2], strict=True):
            if str(key) in target:
                raise FormatError(f"two entries are named {key!r}, so one would hide the other.")
            target[str(key)] = value

    def _encode(self, text: str) -> bytearray:
        if text not in self.encoded:
            self.encoded[text] = bytearray(text, "latin1")
        return self.encoded[text]

    def _number(self, code: str) -> Any:
        return self.source.number(code, "a pickled number")

    def _sized(self, code: str) -> bytearray:
        return self.source.read(self._number(code), "a pickled value")

    def _line(self) -> str:
        line = bytearray()
        while (byte := self.source.read(1, "a pickled name")) != b"\n":
            line += byte
            if len(line) > _LONGEST_GLOBAL:
                raise self._unexpected("a name")
        return line.decode()

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def _top(self, kind: type) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise self._unexpected(f"a {kind.__name__}")
        return self.stack[-1]

    def _unexpected(self, what: str) -> FormatError:
        return FormatError(
            f"the pickle has {what} of an unknown form before byte {self.source.position}."
        )


def _admit(module: Any, name: Any) -> _Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise FormatError("the pickle names a global with something other than text.")
    if (path := f"{module}.{name}") not in _GLOBALS:
        raise FormatError(
            f"it pickles {path[:_LONGEST_GLOBAL]!r}, but only NumPy arrays and plain containers "
            "are admitted. Nothing in it was run."
        )
    return _Global(name)
