"""The compile policy: lazy, cached on disk, without the GIL or fast-math."""

import contextlib
import functools
import gc
import hashlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from nopad.cpu.compiler import boundary, cache, linker, numba_internals, syntax, target
from nopad.cpu.compiler.digest import digest
from nopad.cpu.compiler.numba_internals import (
    Kind,
    compiler_lock,
    fingerprint,
    function_type,
    translate,
)
from nopad.cpu.compiler.tracing import (
    Value,
    builder,
    is_tracing,
    stop_if,
    unwrap,
    wrap,
    writing,
)

Signature = tuple[Kind, ...]

units: dict[str, "Unit"] = {}
"""By name, all that can become a file in the cache."""

_log = logging.getLogger("nopad")
_helpers: dict[str, Any] = {}  # LLVM modules, by symbol
_routines: dict[str, tuple["Unit", Signature]] = {}
_addresses: dict[str, int] = {}


class _Callee:
    """A function that kernel code may call. Outside kernel code, it is plain Python."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function, self.name = function, f"{function.__module__}.{function.__qualname__}"
        self.declare = functools.cache(self._declare)
        numba_internals.expose(self, self._resolve)

    def _declare(self, kinds: Signature) -> tuple[str, Kind]:
        """The symbol for these argument types, and the type of the result."""
        raise NotImplementedError

    def _resolve(self, kinds: Signature) -> tuple[Kind, numba_internals.Emitter]:
        symbol, result = self.declare(kinds)

        def emit(into: Any, codes: Sequence[Any]) -> Any:
            callee = numba_internals.declare(into.module, function_type(result, kinds), symbol)
            with writing(into):
                return emit_call(callee, codes)

        return result, emit

    def __call__(self, *args: Any) -> Any:
        if not is_tracing():
            return self.function(*args)
        values = [unwrap(arg) for arg in args]
        result, emit = self._resolve(tuple(value.kind for value in values))
        return wrap(result, emit(builder(), [value.code for value in values]))


def emit_call(callee: Any, codes: Sequence[Any]) -> Any:
    returned = numba_internals.alloca(builder(), callee.type.pointee.args[0].pointee)
    status = Value(types.int32, builder().call(callee, [returned, *codes]))
    stop_if(status != 0, status)
    return builder().load(returned)


class Inline(_Callee):
    attribute = "alwaysinline"

    def _declare(self, kinds: Signature) -> tuple[str, Kind]:
        _helpers[symbol := f"{self.name}.{len(_helpers)}"] = None
        module, result = translate(self.function, kinds, symbol)
        module.get_global(symbol).attributes.add(self.attribute)
        _helpers[symbol] = linker.parse(module)
        return symbol, result


class Subroutine(Inline):
    attribute = "noinline"


class Unit:
    """What is compiled, cached and loaded by itself, once per combination of dtypes and ranks."""

    function: Callable[..., Any]
    name: str

    def __init__(self) -> None:
        self.versions: dict[Signature, int] = {}
        units[self.name] = self

    def _write(self, signature: Signature, symbol: str) -> ir.Module:
        raise NotImplementedError

    @functools.cached_property
    def _digest(self) -> str:
        return _compiler_digest() + digest(self, package=self.name.partition(".")[0])

    def symbol(self, signature: Signature) -> str:
        key = f"{self._digest} {[_describe(kind) for kind in signature]}"
        return f"{self.name}.{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def build(self, signature: Signature) -> Any:
        """The optimised LLVM module."""
        with compiler_lock, _pausing_garbage_collection():
            symbol = self.symbol(signature)
            module = linker.parse(self._write(signature, symbol))
            linker.complete(module, symbol, _helpers)
            return module

    def version(self, signature: Signature) -> int:
        """The address of the code, for Python. What that calls may differ between processors."""
        self.versions[signature] = self._address(signature)
        return self.versions[signature]

    def _address(self, signature: Signature) -> int:
        """From memory, from the disk, or newly compiled."""
        with compiler_lock, _deferring_ctrl_c():
            symbol = self.symbol(signature)
            if not _load(symbol):
                _announce_cold_start()
                _log.debug("compiling %s", self.name)
                target.answers.clear()
                module, assumes = self.build(signature), sorted(target.answers)
                needs = [name for name in linker.needed_by(module) if name in _routines]
                for routine, kinds in map(_routines.__getitem__, needs):
                    routine._address(kinds)
                compiled = cache.Compiled(needs, assumes, linker.machine_code(module))
                cache.save(cache.paths_for(symbol)[0], compiled)
                _addresses[symbol] = linker.load(compiled.code, symbol)
            return _addresses[symbol]


def _load(symbol: str) -> bool:
    if symbol not in _addresses:
        compiled = next(filter(None, map(cache.load, cache.paths_for(symbol))), None)
        if compiled is None or not all(map(_load, compiled.needs)):
            return False
        _addresses[symbol] = linker.load(compiled.code, symbol)
    return True


def count_loaded() -> int:
    return len(_addresses)


def _describe(kind: Kind) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return str(kind)
    return getattr(kind, "fields", ()), [_describe(member) for member in kind]


@functools.cache
def _compiler_digest() -> str:
    return digest(
        Inline, Subroutine, Routine, Serial, Method, Unit, syntax.define_all, package="nopad"
    )


class Routine(_Callee, Unit):
    """It returns None or, if so annotated, an int."""

    def __init__(self, function: Callable[..., Any]) -> None:
        _Callee.__init__(self, function)
        Unit.__init__(self)
        self._result = types.int64 if function.__annotations__.get("return") is int else types.none

    def _declare(self, kinds: Signature) -> tuple[str, Kind]:
        _routines[symbol := self.symbol(kinds)] = self, kinds
        return symbol, self._result

    def _write(self, signature: Signature, symbol: str) -> ir.Module:
        return translate(self.function, signature, symbol, self._result)[0]

    def address(self, *examples: Any) -> int:
        """For `call_routine`, whose arguments must have the very types of the examples."""
        return self.version(tuple(map(boundary.kind_of, examples)))


class Serial(Unit):
    """It takes C-contiguous arrays, numbers, None and tuples of those, and may return numbers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = self._body = Inline(function)
        self.name, self.__module__ = self._body.name, function.__module__
        super().__init__()
        self._callables: dict[bytes, Callable[[tuple[Any, ...]], Any]] = {}

    def _write(self, signature: Signature, symbol: str) -> ir.Module:
        return boundary.write_entry(symbol, *self._body.declare(signature), signature)

    def __call__(self, *args: Any) -> Any:
        return self.resolve(args)(args)

    def resolve(self, args: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], Any]:
        """The code itself. It checks nothing: call it with a tuple of these very types only."""
        key = fingerprint(args)
        if key not in self._callables:
            address = self.version(tuple(map(boundary.kind_of, args)))
            self._callables[key] = boundary.as_builtin(address)
        return self._callables[key]


class Method(Serial):
    """It holds the GIL, and works on Python's `objects`: it takes one, and returns a new one."""

    def _write(self, signature: Signature, symbol: str) -> ir.Module:
        return boundary.write_method(symbol, *self._body.declare(signature), signature)

    def bound_to(self, first: Any) -> Callable[[Any], Any]:
        """With its first argument, which is as for a `Serial`."""
        return boundary.as_builtin(self.version((boundary.kind_of(first), types.int64)), first)


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """LLVM calls back into Python, where a KeyboardInterrupt is lost and leaves code half made."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    presses = []
    signal.signal(signal.SIGINT, lambda *press: presses.append(press))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(*presses[0])


@contextlib.contextmanager
def _pausing_garbage_collection() -> Iterator[None]:
    """Beside torch's many objects, collections would take a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _announce_cold_start() -> None:
    # A warning, since Python shows nothing less by default, and the pause looks like a hang.
    if cache.is_writable():
        outlook = "Later runs will load them from %s."
    else:
        outlook = "So will every run, since %s cannot be written: set NOPAD_CACHE_DIR."
    _log.warning(f"Cold start: compiling nopad's kernels as needed. {outlook}", cache.directory())


if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation on another thread, or the child could never take the lock.
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )
