"""The CPU kernels of the CTC family. They take and return contiguous NumPy arrays."""
