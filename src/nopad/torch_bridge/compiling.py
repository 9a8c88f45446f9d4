"""Imported by the first trace of `torch.compile`, which runs an import instead of tracing it."""

from nopad import torch_bridge as bridge
from nopad.torch_bridge import internals, patches

bridge.modules = internals.modules_of_compiler()
bridge.BEFORE_COMPILING.serve(lambda prepare: prepare())
patches.install_in_compiler()
