import dataclasses

import pytest
import torch

from tests.gpu import launches


def pytest_collection_modifyitems(items):
    """Compile last, so that the launches of every other test are compiled too."""
    items.sort(key=lambda item: item.path.name == "test_compiles.py")


@pytest.fixture(autouse=True)
def _record_launches():
    with launches.recording():
        yield


@pytest.fixture(autouse=True)
def _faster_interpreter(monkeypatch):
    """Skip the interpreter's idle work.

    It sets itself up again at each call of a `jit` function, though once a launch is enough, and it
    prepares overflow checks that only its debug mode makes.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    run, call, ready = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run_afresh(kernel, *args, **kwargs):
        ready.clear()
        return run(kernel, *args, **kwargs)

    def call_directly(function, *args, **kwargs):
        if function.fn.__module__ in ready:
            return function.rewrite()(*args, **kwargs)
        ready.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", run_afresh)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_directly)
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


@pytest.fixture
def device(gpu):
    """Like `gpu`, but host tensors stay apart from it, and take the CPU path, on any machine."""
    if torch.cuda.is_available():
        yield torch.device(gpu.type, torch.cuda.current_device())
    else:
        from tests.gpu.pretend import pretend_device

        with pretend_device() as pretend:
            yield pretend
