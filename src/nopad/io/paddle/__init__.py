"""Paddle's tensors, pickles and programs."""
