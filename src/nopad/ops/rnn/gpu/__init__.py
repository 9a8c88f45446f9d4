"""The recurrent engine for the GPU: cuDNN where it can, and else a Triton kernel per step.

Both take the batch step by step, longest sequence first, as `plan` lays it out. Only `steps` and
the kernels that it starts need Triton.
"""
