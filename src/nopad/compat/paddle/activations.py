"""Fluid's activations, for NumPy and torch. Options have the names of its operators' attributes."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import scipy  # which loads `special` on first use

from nopad.tensors.arrays import is_torch, namespace
from nopad.tensors.checks import check_choice

Floats: TypeAlias = Any  # an array or a tensor, whose arithmetic `Array` does not describe


def sigmoid(x: Floats) -> Floats:
    return x.sigmoid() if is_torch(x) else scipy.special.expit(x)


def relu(x: Floats) -> Floats:
    return x.relu() if is_torch(x) else np.maximum(x, 0)


def softmax(x: Floats, *, axis: int = -1) -> Floats:
    return _along("softmax", x, axis)


def log_softmax(x: Floats, *, axis: int = -1) -> Floats:
    return _along("log_softmax", x, axis)


def erf(x: Floats) -> Floats:
    return x.erf() if is_torch(x) else scipy.special.erf(x)


def softplus(x: Floats) -> Floats:
    return namespace(x).logaddexp(x, namespace(x).zeros_like(x))


def gelu(x: Floats, *, approximate: bool = False) -> Floats:
    if approximate:
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * (namespace(x).special if is_torch(x) else scipy.special).ndtr(x)


def elu(x: Floats, *, alpha: float = 1.0) -> Floats:
    return namespace(x).where(x > 0, x, alpha * namespace(x).expm1(x.clip(None, 0)))


def selu(
    x: Floats, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Floats:
    return scale * elu(x, alpha=alpha)


def leaky_relu(x: Floats, *, alpha: float = 0.02) -> Floats:
    return namespace(x).where(x > 0, x, alpha * x)


def relu6(x: Floats, *, threshold: float = 6.0) -> Floats:
    return x.clip(0, threshold)


def brelu(x: Floats, *, t_min: float = 0.0, t_max: float = 24.0) -> Floats:
    return x.clip(t_min, t_max)


def soft_relu(x: Floats, *, threshold: float = 40.0) -> Floats:
    return softplus(x.clip(-threshold, threshold))


def thresholded_relu(x: Floats, *, threshold: float = 1.0) -> Floats:
    return namespace(x).where(x <= threshold, 0, x)


def hard_shrink(x: Floats, *, threshold: float = 0.5) -> Floats:
    return namespace(x).where(abs(x) <= threshold, 0, x)


def softshrink(x: Floats, *, lambda_: float = 0.5) -> Floats:
    return x - x.clip(-lambda_, lambda_)


def hard_sigmoid(x: Floats, *, slope: float = 0.2, offset: float = 0.5) -> Floats:
    return (slope * x + offset).clip(0, 1)


def hard_swish(
    x: Floats, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Floats:
    return x * (x + offset).clip(0, threshold) / scale


def swish(x: Floats, *, beta: float = 1.0) -> Floats:
    return x * sigmoid(beta * x)


def stanh(x: Floats, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Floats:
    return scale_b * namespace(x).tanh(scale_a * x)


def _along(name: str, x: Floats, axis: int) -> Floats:
    if is_torch(x):
        return getattr(x, name)(axis)
    # SciPy refuses an empty axis, which a padded batch of empty sequences has.
    return getattr(scipy.special, name)(x, axis) if x.size else x


def _by_name(name: str) -> Callable[[Floats], Floats]:
    return lambda x: getattr(namespace(x), name)(x)


ACTIVATIONS: dict[str, Callable[..., Floats]] = {
    "identity": lambda x: x,
    "logsigmoid": lambda x: -softplus(-x),
    "rsqrt": lambda x: x**-0.5,
    "softsign": lambda x: x / (1 + abs(x)),
    "tanh_shrink": lambda x: x - namespace(x).tanh(x),
    **{name: _by_name(name) for name in ("abs", "ceil", "floor", "sign", "reciprocal", "square")},
    **{name: _by_name(name) for name in ("exp", "log", "log1p", "sqrt", "tanh")},
    **{name: _by_name(name) for name in ("sin", "cos", "asin", "acos", "atan")},
    **{
        function.__name__: function
        for function in (
            *(sigmoid, hard_sigmoid, softmax, log_softmax, softplus, stanh, swish, hard_swish),
            *(relu, relu6, brelu, leaky_relu, soft_relu, thresholded_relu, elu, selu, gelu),
            *(hard_shrink, softshrink, erf),
        )
    },
}


def activation_named(op: str, argument: str, name: str | None) -> Callable[[Floats], Floats]:
    """None is the identity."""
    name = "identity" if name is None else name
    check_choice(op, argument, name, ACTIVATIONS)
    return ACTIVATIONS[name]
