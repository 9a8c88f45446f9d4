"""Numba as the front end for kernel code. No other module uses its private names.

Numba reads a function's bytecode, infers its types and writes LLVM IR. Its stock target knows all
of NumPy, strings and lists, and loading and searching that takes longer than a kernel's own code.
The target here knows numbers, tuples, ranges and `math`, and whatever `expose` adds.

Every function has one convention: it takes a pointer for its result and then its arguments, and
returns a status, which is 0 unless the whole call is to stop.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba._dispatcher import compute_fingerprint
from numba.core import (
    base,
    bytecode,
    callconv,
    cgutils,
    codegen,
    compiler,
    datamodel,
    funcdesc,
    interpreter,
    lowering,
    targetconfig,
    typed_passes,
    typing,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates

Kind: TypeAlias = Any
"""A Numba type."""

Emitter: TypeAlias = Callable[[ir.IRBuilder, Sequence[ir.Value]], ir.Value]
Resolver: TypeAlias = Callable[[tuple[Kind, ...]], tuple[Kind, Emitter] | None]
"""From the types of a call's arguments: its result's type, and what writes its IR."""

STATUS = ir.IntType(32)
OUT_OF_BOUNDS, PYTHON_ERROR = 1, 2

compiler_lock = global_compiler_lock
fingerprint = compute_fingerprint
host_features = codegen.get_host_cpu_features
chosen_processor = config.CPU_NAME, config.CPU_FEATURES
alloca = cgutils.alloca_once
declare = cgutils.get_or_insert_function
for_range = cgutils.for_range

_resolvers: dict[Any, list[Resolver]] = defaultdict(list)
_attributes: dict[tuple[type, str], Resolver] = {}
_emitters: dict[tuple[Any, tuple[Kind, ...]], Emitter] = {}


def expose(function: Callable[..., Any], resolver: Resolver) -> None:
    """Let kernel code call `function`. A resolver that gives None leaves the call to Numba."""
    _resolvers[function].append(resolver)


def expose_attribute(owner: type, name: str, resolver: Resolver) -> None:
    _attributes[owner, name] = resolver


def kind_of_function(function: Callable[..., Any]) -> Kind:
    return _target().typing_context.resolve_value_type(function)


def ir_type(kind: Kind) -> ir.Type:
    return datamodel.default_manager[kind].get_value_type()


def function_type(result: Kind, args: Sequence[Kind]) -> ir.FunctionType:
    return ir.FunctionType(STATUS, [ir_type(result).as_pointer(), *map(ir_type, args)])


def translate(
    function: Callable[..., Any], args: tuple[Kind, ...], symbol: str, result: Kind = None
) -> tuple[ir.Module, Kind]:
    """Return a module that defines `function` as `symbol`, and the type of its result."""
    context, flags = _target(), compiler.Flags()
    identity = bytecode.FunctionIdentity.from_function(function)
    code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    module = ir.Module(symbol)
    library = SimpleNamespace(create_ir_module=lambda _: module)
    with targetconfig.ConfigStack().enter(flags):
        variables, result, calls, _ = typed_passes.type_inference_stage(
            context.typing_context, context, code, args, result
        )
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, variables, result, calls, lambda *_, **__: symbol, False, False, ()
        )
        lowering.Lower(context, library, description, code).lower_normal_function(description)
    return module, result


class _Exposed(templates.AbstractTemplate):
    def generic(self, given: tuple[Kind, ...], keywords: dict[str, Kind]) -> Any:
        if keywords:
            raise TypeError(f"{self.key} takes positional arguments in kernel code.")
        for resolver in _resolvers[self.key]:
            # Only the index of a tuple matters as a literal. Others would multiply the versions.
            is_index = given and isinstance(given[0], types.BaseTuple) and _is_getitem(self.key)
            args = tuple(given) if is_index else tuple(map(_unliteral, given))
            if resolved := resolver(args):
                result, _emitters[self.key, args] = resolved
                return result(*args)
        return None


def _is_getitem(function: Any) -> bool:
    return getattr(function, "__name__", "") == "getitem"


def _unliteral(kind: Kind) -> Kind:
    if not isinstance(kind, types.BaseTuple):
        return types.unliteral(kind)
    members = [_unliteral(member) for member in kind]
    return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))


class _Typing(typing.BaseContext):
    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Any, Any] = {}
        self._callables: dict[Any, Kind] = {}

    def refresh(self) -> None:
        from numba.core.typing import builtins, collections, mathdecl

        # The registry is shared with whatever else the process imports from Numba.
        wanted = {module.__name__ for module in (builtins, collections, mathdecl)}

        def is_wanted(template: type) -> bool:
            return any(ancestor.__module__ in wanted for ancestor in template.__mro__)

        for registry in (templates.builtin_registry, mathdecl.registry):
            own = templates.Registry()
            own.functions = list(filter(is_wanted, registry.functions))
            own.attributes = list(filter(is_wanted, registry.attributes))
            for value, kind in registry.globals:
                if all(map(is_wanted, getattr(kind, "templates", ()))):
                    own.globals.append((value, kind))
            self.install_registry(own)

    def resolve_value_type(self, value: Any) -> Kind:
        if not callable(value) or value not in _resolvers:
            return super().resolve_value_type(value)
        if value not in self._callables:
            members = {"key": staticmethod(value), "prefer_literal": True}
            stock = getattr(self._lookup_global(value), "templates", ())
            self._callables[value] = types.Function([type("_", (_Exposed,), members), *stock])
        return self._callables[value]

    def resolve_function_type(self, function: Kind, args: Any, keywords: Any) -> Any:
        # Inference asks again on each of its rounds.
        key = function, tuple(args), tuple(dict(keywords).items())
        if key not in self._calls:
            kind = self.resolve_value_type(function) if function in _resolvers else function
            self._calls[key] = super().resolve_function_type(kind, args, keywords)
        return self._calls[key]

    def resolve_getattr(self, owner: Kind, name: str) -> Kind:
        resolver = _attributes.get((type(owner), name))
        resolved = resolver and resolver((owner,))
        return resolved[0] if resolved else super().resolve_getattr(owner, name)


class _Convention(callconv.MinimalCallConv):
    """Tuples cross as they are. Numba would take each apart, and put it together again."""

    def get_function_type(self, result: Kind, args: Sequence[Kind]) -> ir.FunctionType:
        return function_type(result, args)

    def decorate_function(self, *_: Any, **__: Any) -> None:
        pass

    def decode_arguments(self, _builder: Any, _kinds: Any, function: ir.Function) -> Any:
        return function.args[1:]

    def return_user_exc(self, builder: ir.IRBuilder, *_: Any, **__: Any) -> None:
        builder.ret(STATUS(OUT_OF_BOUNDS))  # a tuple's index, or a range's step of 0


class _Target(base.BaseContext):
    enable_nrt = False

    def init(self) -> None:
        from numba.cpython import iterators, mathimpl, numbers, rangeobj, slicing, tupleobj  # noqa

        self.call_conv = _Convention(self)
        self.error_model = callconv.create_error_model("numpy", self)
        self.install_registry(base.builtin_registry)
        self.install_registry(mathimpl.registry)

    call_conv: Any = None

    def refresh(self) -> None:
        pass

    def subtarget(self, **_: Any) -> "_Target":
        return self

    def add_linking_libs(self, _: Any) -> None:
        pass

    def get_abi_sizeof(self, _: ir.Type) -> int:
        return 0  # only debug information asks

    def get_return_value(self, _builder: Any, _kind: Kind, value: ir.Value) -> ir.Value:
        return value

    def get_function(self, function: Any, signature: Any, _firstcall: bool = False) -> Any:
        emit = _emitters.get((getattr(function, "typing_key", None), signature.args))
        if emit is None:
            return super().get_function(function, signature, False)
        return lambda builder, args, _place=None: emit(builder, args)

    def get_getattr(self, owner: Kind, name: str) -> Any:
        resolver = _attributes.get((type(owner), name))
        if resolved := resolver and resolver((owner,)):
            return lambda _context, builder, _kind, value, _name: resolved[1](builder, [value])
        return super().get_getattr(owner, name)


@functools.cache
def _target() -> _Target:
    typing_context = _Typing()
    context = _Target(typing_context, "cpu")
    typing_context.refresh()
    return context
