"""Torch types a module's call as anything, unless the class says otherwise."""

import inspect
from typing import Any

import pytest

from nopad import nn

LAYERS = [name for name in nn.__all__ if inspect.isclass(getattr(nn, name))]


@pytest.mark.parametrize("name", LAYERS)
def test_a_type_checker_sees_forward_in_a_call(name):
    owner = next(kind for kind in getattr(nn, name).__mro__ if "forward" in vars(kind))
    assert inspect.signature(owner.forward).return_annotation is not Any
    module = inspect.getsource(inspect.getmodule(owner.forward))
    body = module.partition(f"class {owner.__name__}(")[2].partition("\n\n\n")[0]
    assert "if TYPE_CHECKING:\n        __call__ = forward" in body
