"""MXNet's and Paddle's operators, and pyctcdecode's decoder, under their original names."""

from importlib import import_module
from types import ModuleType

from nopad.compat import mxnet, paddle, pyctcdecode

__all__ = ["mxnet", "paddle", "pyctcdecode"]


def __getattr__(name: str) -> ModuleType:
    if name != "transformers":  # it loads torch, so it waits until it is named
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
