"""The kernels of edit distance."""
