"""Lets the NumPy side's tests run where torch is not installed.

A test file's `import torch` gives it a stand-in, and a test is skipped when it first calls into
that. The stand-in never enters `sys.modules`, so nopad itself sees no torch.
"""

import builtins
import sys

import pytest

_real_import = builtins.__import__


def _skip(*_, **__):
    pytest.skip("needs torch", allow_module_level=True)


class _StandIn:
    __call__ = __mro_entries__ = _skip

    class Tensor:
        """Nothing is one."""

    def is_tensor(self, _):
        return False

    def __getattr__(self, name):
        if name.startswith(("__", "_pytest", "pytest")):  # pytest looks for its marks on everything
            raise AttributeError(name)
        return self


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    try:
        return _real_import(name, globals, locals, fromlist, level)
    except ModuleNotFoundError as error:
        is_in_test = (globals or {}).get("__name__", "").startswith("tests.")
        if not is_in_test or error.name.partition(".")[0] not in ("torch", "transformers"):
            raise
    if name == "nopad":  # from nopad import nn
        _skip()
    return sys.modules["nopad"] if name.startswith("nopad.") and not fromlist else _StandIn()


builtins.__import__ = _import


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skip also a test that asks nopad for tensors, unless it was chosen for needing none."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name != "torch" or item.config.getoption("answers"):
            raise
    return _skip()
