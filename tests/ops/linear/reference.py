"""A linear layer in float64."""

import numpy as np
from scipy import special

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
    "sigmoid": special.expit,
}


def linear(x, weight, bias=0, activation=None):
    return ACTIVATIONS[activation](np.float64(x) @ np.float64(weight).T + bias)
