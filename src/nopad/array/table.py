"""What a `Ragged` allows, by NumPy's or torch's name for it."""

from collections.abc import Sequence
from typing import Any

from nopad.array import axes, indexing, layers, moves, refusals, rules
from nopad.array.axes import along, axis_at
from nopad.array.rules import Function
from nopad.tensors.ragged import Ragged

# Every ufunc with no core axes is elementwise too.
_ALLOWED: list[tuple[Function, str]] = [
    (
        rules.elementwise,
        """add sub mul div pow round clip clamp clamp_min clamp_max eq ne lt le gt ge logical_and
        logical_or masked_fill maximum minimum nan_to_num lerp radd rsub subtract multiply rmul
        divide true_divide truediv rtruediv rdiv floor_divide floordiv rfloordiv remainder fmod mod
        rmod rpow atan2 logit around hypot xlogy logaddexp addcmul addcdiv isclose greater
        greater_equal less less_equal not_equal logical_xor and or xor rand ror rxor lshift rshift
        rlshift rrshift bitwise_and bitwise_or bitwise_xor full_like expand_as""",
    ),
    (rules.where, "where"),
    (
        rules.rowwise,
        """abs neg sqrt rsqrt square reciprocal exp expm1 log log1p log2 log10 sin cos tanh sigmoid
        relu erf sign floor ceil isnan isinf isfinite logical_not negative positive absolute exp2
        tan sinh cosh asin acos atan asinh acosh atanh erfc erfinv expit lgamma digamma trunc frac
        bitwise_not astype float double half bfloat16 long int bool cpu cuda detach clone copy
        contiguous requires_grad_ zeros_like ones_like empty_like rand_like randn_like embedding
        one_hot dropout alpha_dropout relu6 leaky_relu rrelu elu selu celu gelu silu mish softplus
        softsign logsigmoid log_sigmoid hardtanh hardsigmoid hardswish hardshrink softshrink
        tanhshrink threshold _threshold bernoulli""",
    ),
    (rules.linear, "linear"),
    (rules.matmul, "matmul"),
    (rules.layer_norm, "layer_norm rms_norm"),
    (rules.reshape, "reshape view"),
    (rules.type_as, "type_as to"),
    (
        rules.about_values,
        """numel size element_size is_floating_point new_zeros new_ones new_full new_empty
        new_tensor""",
    ),
    (rules.class_loss, "cross_entropy nll_loss"),
    (
        rules.loss,
        """mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss
        binary_cross_entropy binary_cross_entropy_with_logits""",
    ),
    (rules.checkpoint, "tag_activation_checkpoint"),
    (
        axes.reduction,
        "sum mean max min amax amin argmax argmin any all prod std var logsumexp count_nonzero",
    ),
    (axis_at(1), "softmax log_softmax softmin cumsum cumprod unflatten gather unbind"),
    (axis_at(1, -1), "argsort sort glu"),
    (axis_at(1, 0, adds=1), "unsqueeze expand_dims"),
    (axis_at(2), "split chunk norm normalize vector_norm linalg_vector_norm"),
    (axis_at(2), "repeat_interleave take_along_axis take_along_dim cosine_similarity"),
    (axis_at(2, -1), "topk"),
    (along((1, ["start_dim"], 0), (2, ["end_dim"], -1)), "flatten"),
    (along((1, ["dim0", "axis0"], None), (2, ["dim1", "axis1"], None)), "transpose swapaxes"),
    (axes.squeeze, "squeeze"),
    (axes.join, "cat concat concatenate stack"),
    (axes.flip, "flip"),
    (axes.roll, "roll"),
    (moves.pad, "pad"),
    (indexing.look_up, "getitem setitem"),
    (layers.batch_norm, "batch_norm"),
    (layers.group_norm, "group_norm"),
    (layers.prelu, "prelu"),
    (layers.max_pool, "max_pool1d max_pool1d_with_indices"),
    (layers.avg_pool, "avg_pool1d"),
]
_FIRST_ARGUMENTS = "input", "tensors", "arrays", "array", "arr", "a", "m", "x"

RULES = {name: rule for rule, names in _ALLOWED for name in names.split()}
NUMPY_RULES = RULES | {"pad": moves.numpy_pad}


def apply(
    rule: Function | None, op: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call `function` by its rule, if it has one."""
    if rule is None:
        raise refusals.undefined(op, _first_ragged([*args, *kwargs.values()]))
    if not kwargs:
        return rule(op, function, *args)
    if kwargs.get("out") is not None:
        raise TypeError(f"{op}: out= is not supported with a Ragged. Use the result.")
    if not args:
        args = [kwargs[key] for key in _FIRST_ARGUMENTS if key in kwargs]
        kwargs = {key: value for key, value in kwargs.items() if key not in _FIRST_ARGUMENTS}
    return rule(op, function, *args, **kwargs)


def _first_ragged(operands: Sequence[Any]) -> Any:
    for it in operands:
        found = _first_ragged(it) if isinstance(it, (list, tuple)) else it
        if isinstance(found, Ragged):
            return found
    return None
