"""The compile policy: lazy, cached on disk, without the GIL, allocation or fast-math.

Kernel code is ordinary Numba, marked by one of:

- `@serial`: called from Python, on the calling thread. `launch.kernel` is its threaded twin.
- `@inline` and `@subroutine`: called from other kernel code, with positional arguments.

Only an entry point is optimised and turned into machine code, once, together with all it calls.
Left to itself, Numba does both again at every level of the call tree.
"""

import contextlib
import functools
import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import llvmlite.binding as llvm
from numba import typeof, types
from numba._dispatcher import compute_fingerprint
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin

from nopad.cpu import cache, target

Function = TypeVar("Function", bound=Callable[..., Any])
_log = logging.getLogger("nopad")


class _Fragment(codegen.JITCodeLibrary):
    """The code of a helper, kept as plain IR until an entry point links it in."""

    inlining: str

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and not function.linkage:
                function.attributes.add(self.inlining)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Program(codegen.JITCodeLibrary):
    """The code of an entry point."""

    def _optimize_final_module(self) -> None:
        # Private helpers lose their unused arguments, and cannot clash with another cached file's.
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        # Numba would first run a lighter pipeline, for reference counts, of which we have none.
        passes, pass_builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, pass_builder)


def _compile(function: Callable[..., Any], signature: tuple[Any, ...], inlining: str = "") -> Any:
    """Compile an entry point or, given an LLVM inlining attribute, a helper."""
    flags = compiler.Flags()
    flags.nrt = False  # no reference counts, and allocation is a compile error
    flags.error_model = "numpy"
    flags.boundscheck = target.CHECK_BOUNDS
    flags.release_gil = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.no_compile = flags.no_cpython_wrapper = bool(inlining)
    context = cpu_target.target_context
    library = (_Fragment if inlining else _Program)(context.codegen(), function.__qualname__)
    library.inlining = inlining
    library.enable_object_caching()
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, signature, None, flags, {}, library
    )


def expose(
    function: Callable[..., Any],
    result_type: Callable[[tuple[Any, ...]], Any],
    emit: Callable[..., Any],
    patterns: tuple[tuple[Any, ...], ...] = ((types.VarArg(types.Any),),),
) -> None:
    """Let kernel code call `function`: `result_type` types a call, and `emit` writes its IR."""

    def generic(_: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if keywords:
            raise TypeError(f"{function.__name__} takes positional arguments in kernel code.")
        args = tuple(map(types.unliteral, args))
        result = result_type(args)
        return None if result is None else result(*args)

    members = {"key": staticmethod(function), "generic": generic}
    template = type(function.__name__, (templates.AbstractTemplate,), members)
    templates.infer_global(function, types.Function(template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(emit)


def _helper(function: Function, inlining: str) -> Function:
    versions: dict[tuple[Any, ...], Any] = {}

    def result_type(args: tuple[Any, ...]) -> Any:
        if args not in versions:
            versions[args] = _compile(function, args, inlining)
        return versions[args].signature.return_type

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = versions[signature.args]
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, compiled.signature, values)

    expose(function, result_type, emit)
    return function


def inline(function: Function) -> Function:
    """Mark a small helper, to be merged into each caller."""
    return _helper(function, "alwaysinline")


def subroutine(function: Function) -> Function:
    """Mark a large helper, of which an entry point gets one copy however often it calls it."""
    return _helper(function, "noinline")


class EntryPoint:
    """A function compiled on first use, once per combination of dtypes and ranks.

    Arguments are C-contiguous arrays, numbers, None, and tuples or named tuples of those.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = f"{function.__module__}.{function.__qualname__}"
        # Hashed on import: an upgrade may replace the files while this process runs the old code.
        self._sources = cache.source_digest(function.__module__)
        self.versions: dict[tuple[Any, ...], Any] = {}
        self._entries: dict[bytes, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        return (self._entries.get(compute_fingerprint(args)) or self.resolve(args))(*args)

    def resolve(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        """The compiled function itself. It checks little: call it with these very types only."""
        fingerprint = compute_fingerprint(args)
        entry = self._entries.get(fingerprint)
        if entry is None:
            signature = tuple(_canonical(typeof(arg)) for arg in args)
            entry = self._entries[fingerprint] = self.version(signature).entry_point
        return entry

    def version(self, signature: tuple[Any, ...]) -> Any:
        """The code for these argument types: from memory, from the disk, or newly compiled."""
        with global_compiler_lock, _deferring_ctrl_c():
            if signature not in self.versions:
                paths = cache.paths_for(self.name, self._sources, signature)
                compiled = next(filter(None, map(cache.load, paths)), None)
                if compiled is None:
                    _announce_cold_start()
                    _log.debug("compiling %s", self.name)
                    with _pausing_garbage_collection():
                        compiled = _compile(self.function, signature)
                    cache.save(paths[0], compiled)
                self.versions[signature] = compiled
            return self.versions[signature]


class Pinned:
    """An entry point whose argument types never change, so that only its first call reads them."""

    def __init__(self, entry_point: EntryPoint) -> None:
        self.call: Callable[..., Any] = functools.partial(self._pin, entry_point)

    def _pin(self, entry_point: EntryPoint, *args: Any) -> Any:
        self.call = entry_point.resolve(args)
        return self.call(*args)


def serial(function: Callable[..., Any]) -> EntryPoint:
    """Mark a function that Python calls directly. It may return numbers, but no array."""
    return EntryPoint(function)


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


def _canonical(kind: Any) -> Any:
    """Drop the read-only flag, which would otherwise multiply the versions to compile."""
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"Kernels take C-contiguous arrays, not {kind}. Use to_host.")
        return kind.copy(readonly=False)
    if isinstance(kind, types.BaseTuple):
        members = [_canonical(member) for member in kind]
        return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind


if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation on another thread, or the child could never take the lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
