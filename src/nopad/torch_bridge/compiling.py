"""Imported by the first trace of `torch.compile`, which runs an import instead of tracing it."""

from nopad.torch_bridge import BEFORE_COMPILING, patches

BEFORE_COMPILING.serve(lambda prepare: prepare())
patches.install_in_compiler()
