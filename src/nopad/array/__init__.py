"""`Ragged` as an array. Axes count as in its `shape`: the batch, each level, then the features.

It is built on the operators, yet loads none before it calls one: they would load Numba.
"""
