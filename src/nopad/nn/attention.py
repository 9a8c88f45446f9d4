"""`MultiheadAttention`: torch's module, which also attends within the sequences of a `Ragged`."""

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

from nopad.nn.layer import Batch, Layer
from nopad.ops.attention.api import attention
from nopad.tensors.arrays import to_torch
from nopad.tensors.checks import check_shape
from nopad.tensors.ragged import Ragged, check_ragged

_OP = "MultiheadAttention"


class MultiheadAttention(Layer, torch.nn.MultiheadAttention):
    """The constructor and call of `torch.nn.MultiheadAttention`, to which it leaves dense tensors.

    Given three `Ragged` of `(rows, features)`, it returns a `Ragged` and None: the weights are
    never held, whatever `need_weights` says. They take no mask, and `is_causal` works without one.
    Beside it, `align` says where unequal lengths line up, as in `nopad.attention`.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> x = Ragged.from_lengths(torch.ones(3, 8), [2, 1])
        >>> MultiheadAttention(8, 2)(x, x, x, is_causal=True)
        (Ragged(float32[3, 8], torch, cpu, lengths=[2, 1]), None)
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def forward(
        self,
        query: Batch,
        key: Batch,
        value: Batch,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        align: Literal["start", "end"] | None = None,
    ) -> tuple[Batch, Tensor | None]:
        if not (isinstance(query, Ragged) or isinstance(key, Ragged) or isinstance(value, Ragged)):
            _check_dense(query, key, value, align)
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *options)
        # As in torch, `is_causal` promises that a mask beside it is the causal one.
        if key_padding_mask is not None or (attn_mask is not None and not is_causal):
            raise ValueError(
                f"{_OP}: a Ragged takes no key_padding_mask or attn_mask. Leave those rows out of "
                "it, pass is_causal=True, or call nopad.attention with a window."
            )
        if self.bias_k is not None or self.add_zero_attn:
            raise ValueError(
                f"{_OP}: add_bias_kv and add_zero_attn work only on dense tensors. "
                "Add such a row to each sequence with nopad.sequence_concat."
            )
        weights: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        if self.in_proj_weight is not None:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        q = self._to_heads("query", query, weights[0], biases[0])
        k = self._to_heads("key", key, weights[1], biases[1])
        v = self._to_heads("value", value, weights[2], biases[2])
        dropout = self.dropout if self.training else 0.0
        mixed = attention(
            q, k, v, causal=bool(is_causal), align=align, dropout=dropout
        ).values.flatten(1)
        return q.with_values(linear(mixed, self.out_proj.weight, self.out_proj.bias)), None

    if TYPE_CHECKING:
        __call__ = forward

    def _to_heads(self, name: str, x: Ragged, weight: Tensor, bias: Tensor | None) -> Ragged:
        check_ragged(_OP, name, x)
        check_shape(_OP, f"{name}.values", x.values, "rows", weight.shape[1])
        projected = linear(to_torch(x.values), weight, bias)
        return x.with_values(projected.unflatten(1, (self.num_heads, self.head_dim)))


def _check_dense(query: Any, key: Any, value: Any, align: str | None) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        # `torch.fx` passes stand-ins. Torch itself serves some calls in the older, strided layout.
        if isinstance(x, Tensor) and x.layout == torch.jagged:
            raise TypeError(
                f"{_OP}: {name} is a jagged nested tensor. Pass Ragged.from_nested({name}), which "
                "copies nothing, and call to_nested() on the result."
            )
    if align is not None:
        raise ValueError(f"{_OP}: align works only on a Ragged. Give dense tensors an attn_mask.")
