"""A fixture that skips the idle work of Triton's interpreter, and changes no result."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(scope="module")
def faster_interpreter():
    """Triton patches its language for each launch and each call, though once is enough.

    It also prepares overflow checks that only its debug mode makes, and a table for each dtype.
    """
    if torch.cuda.is_available():
        yield
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch_language, builder, scopes = interpreter._patch_lang, interpreter.interpreter_builder, {}
    lasting = SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return lasting

    find_dtype, dtypes = interpreter._get_np_dtype, {}

    def find_dtype_once(kind):
        if (name := kind.scalar.name) not in dtypes:
            dtypes[name] = find_dtype(kind)
        return dtypes[name]

    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(interpreter, "_get_np_dtype", find_dtype_once)
        patch.setattr(builder, "options", options)
        yield
    for scope in reversed(scopes.values()):
        scope.restore()
