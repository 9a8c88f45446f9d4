"""From LLVM IR to machine code, and from there into this process."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from nopad.cpu.compiler import target


def parse(module: ir.Module) -> llvm.ModuleRef:
    module.triple, module.data_layout = target.TRIPLE, str(_machine().target_data)
    return llvm.parse_assembly(str(module))


def needed_by(module: llvm.ModuleRef) -> Iterator[str]:
    return (function.name for function in module.functions if function.is_declaration)


def complete(module: llvm.ModuleRef, symbol: str, helpers: Mapping[str, llvm.ModuleRef]) -> None:
    """Add the helpers that the module calls, and optimise it. Only `symbol` stays visible."""
    while missing := [name for name in needed_by(module) if name in helpers]:
        for name in missing:
            module.link_in(helpers[name], preserve=True)
    for function in module.functions:
        if not function.is_declaration and function.name != symbol:
            function.linkage = "internal"
    module.verify()
    # Kernels are vectorised and unrolled by hand.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)


def machine_code(module: llvm.ModuleRef) -> bytes:
    return _machine().emit_object(module)


def assembly(module: llvm.ModuleRef) -> str:
    return _machine().emit_assembly(module)


def load(code: bytes, symbol: str) -> int:
    """Return the address of `symbol`. All that the code calls must have been loaded."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _engine().get_function_address(symbol)


@functools.cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU_NAME,
        target.CPU_FEATURES,
        reloc="static" if target.IS_X86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(parse(ir.Module()), _machine())
