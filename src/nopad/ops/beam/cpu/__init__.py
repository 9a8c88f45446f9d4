"""The search's kernels. They take and return contiguous NumPy arrays."""
