"""`EmbeddingBag`: torch's module, on `embedding_bag`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nopad.nn.embedding import with_max_norm
from nopad.nn.layer import Layer
from nopad.ops.bag.api import pool_bags
from nopad.tensors.checks import as_array, as_integers, check_shape
from nopad.tensors.ragged import Ragged

_OP = "EmbeddingBag"


# DistributedDataParallel expects sparse gradients only from instances of torch's class.
class EmbeddingBag(Layer, torch.nn.EmbeddingBag):
    """Pools rows of a table, with the constructor, calls and `state_dict` of torch's module.

    It also takes a `Ragged` of ids, whose innermost sequences are the bags. With `sparse=True` the
    gradient is coalesced, and no row per id is made on the way.

    Example:
        >>> import torch
        >>> from nopad import Ragged
        >>> EmbeddingBag(5, 8)(Ragged.from_lengths(torch.tensor([4, 0, 4]), [2, 1])).shape
        torch.Size([2, 8])
    """

    __module__ = "nopad.nn"  # pickles name the public path, which never moves

    def forward(
        self,
        input: Tensor | Ragged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | Ragged | None = None,
    ) -> Tensor | Any:
        """`(bags, embedding_dim)`: a tensor, or for ids in several levels a `Ragged`."""
        weights = per_sample_weights
        if isinstance(input, torch.fx.Proxy):  # this is the root of the trace
            return super().forward(input, offsets, weights)  # type: ignore[arg-type]
        if (weights is not None or self.include_last_offset) and self._is_under_opacus():
            raise RuntimeError(
                f"{_OP}: Opacus miscounts the bags with per_sample_weights or include_last_offset."
            )
        if not isinstance(input, Ragged):
            input, weights = self._as_ragged(input, offsets, weights)
        elif offsets is not None:
            raise ValueError(
                f"{_OP}: a Ragged has its own offsets. Pass weights as per_sample_weights=."
            )
        if self.scale_grad_by_freq and self.mode == "max":
            raise ValueError(f"{_OP}: scale_grad_by_freq needs mode='sum' or 'mean', not 'max'.")
        table = self.weight
        if self.max_norm is not None:
            table = with_max_norm(table, input, self.max_norm, self.norm_type, "embedding_bag")
        options = self.padding_idx, self.sparse, self.scale_grad_by_freq
        return pool_bags(table, input, self.mode, weights, *options)

    if TYPE_CHECKING:
        __call__ = forward

    def _meet_opacus(self) -> None:
        from opacus.grad_sample import register_grad_sampler

        register_grad_sampler(type(self))(_gradient_per_bag)

    def _as_ragged(self, input: Any, offsets: Any, weights: Any) -> tuple[Ragged, Any]:
        """Torch's three forms of input: a nested tensor, a bag per row, or ids and offsets."""
        is_nested = isinstance(input, Tensor) and input.is_nested
        ids = input if is_nested else torch.as_tensor(as_integers(_OP, "input", input))
        if ids.ndim not in (1, 2) or (offsets is None) != (ids.ndim == 2):
            raise ValueError(
                f"{_OP}: input must be a Ragged, a matrix, or a vector with offsets, but has "
                f"{ids.ndim} axes, and offsets {'is None' if offsets is None else 'is given'}."
            )
        if is_nested:
            return Ragged.from_nested(ids), None if weights is None else Ragged.from_nested(weights)
        if weights is not None:
            weights = as_array(_OP, "per_sample_weights", weights)
            check_shape(_OP, "per_sample_weights", weights, *ids.shape)
            weights = weights.reshape(-1)
        if offsets is None:
            bounds = torch.arange(ids.shape[0] + 1, device="cpu") * ids.shape[1]
            return Ragged(ids.reshape(-1), bounds), weights
        bounds = torch.as_tensor(as_integers(_OP, "offsets", offsets))
        check_shape(_OP, "offsets", bounds, "bags")
        if not self.include_last_offset:
            bounds = torch.cat([bounds, bounds.new_full((1,), ids.shape[0])])
        return Ragged(ids, bounds), weights


def _gradient_per_bag(layer: Any, args: list[Tensor], upstream: Tensor) -> dict[Tensor, Tensor]:
    table = layer.weight
    found = table.new_empty(len(upstream), *table.shape)
    with torch.enable_grad():
        bags = layer.forward(*args).unbind()
    for bag, slope, own in zip(bags, upstream, found, strict=True):
        own.copy_(torch.autograd.grad(bag, table, slope, retain_graph=True)[0].to_dense())
    return {table: found}
