"""The CPU kernels of the transducer. They take and return contiguous NumPy arrays."""
