"""`unpad`: a model packs its batch on the way in, and pads its results on the way out."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from nopad.compat.transformers.families import (
    FAMILIES,
    Family,
    default_positions,
    first_column,
    follows_padding,
    places_read,
)
from nopad.compat.transformers.packing import IMPLEMENTATION, Packing, keeps_distances
from nopad.torch_bridge.forms import uncompiled

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Arguments = dict[str, Any]

_BY_TOKEN = "input_ids", "inputs_embeds", "token_type_ids", "position_ids"
_REFUSED = {
    "cache": "a cache",
    "past_key_values": "a cache",
    "use_cache": "a cache",
    "encoder_hidden_states": "cross-attention",
    "output_attentions": "attention weights",
}
_WAY_OUT = 'For such calls, undo it with model.set_attn_implementation("sdpa").'

# A user's subclass of a head need not pass a keyword of ours on.
_head_call: ContextVar[tuple[str, _Arguments] | None] = ContextVar("the head's call", default=None)


def unpad(model: _Model) -> _Model:
    """Have the layers of `model` skip the padding, in place, and return `model`.

    Padded batches still go in and come out, with zeros for the states that nothing reads.

    Args:
        model: A model of a family in docs/transformers.md, with or without a head, or any module
            that holds such models.

    Raises:
        ValueError: If it holds a model of another family, or none. Nothing has changed then.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"unpad: model must be a torch.nn.Module, not {type(model).__name__}.")
    models = _models_in(model)
    if not models:
        raise ValueError(f"unpad: {type(model).__name__} holds no model of transformers.")
    for each in models:
        _check_model(each)
    for each in models:
        if not hasattr(each, "_padded_class"):
            each.__class__ = _unpadded(each.__class__)
        if type(each).__name__ in FAMILIES:
            each.set_attn_implementation(IMPLEMENTATION)
    return model


def empty_model(kind: type) -> object:
    """What a pickle of an unpadded model of that class calls."""
    return object.__new__(_unpadded(kind))


empty_model.__module__ = "nopad.compat.transformers"  # this path never moves


def _models_in(module: torch.nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, PreTrainedModel)]


def _check_model(model: Any) -> None:
    kind, inner = type(model), _models_in(model)[1:]
    is_theirs = kind.__module__.startswith("transformers.models.")
    if inner:  # a head. One of theirs that joins several models calls them in its own way.
        is_known = not is_theirs or model.config.model_type == inner[0].config.model_type
    else:
        is_known = is_theirs and kind.__name__ in FAMILIES
    if not is_known:
        raise ValueError(
            f"unpad: {kind.__name__} is not supported, since it may mix rows outside attention. "
            f"Leave it padded. These are, with their heads: {', '.join(FAMILIES)}."
        )
    if "forward" in vars(model):
        raise ValueError(
            f"unpad: the forward of {kind.__name__} has been replaced, as accelerate does for "
            "mixed precision or a device map. Call unpad before that."
        )


@functools.cache
def _unpadded(kind: Any) -> type:
    """A subclass under the same name, which transformers saves and looks things up by.

    Hooks would not do, since PEFT calls `forward` itself.
    """
    names = list(inspect.signature(kind.forward).parameters)[1:]
    theirs = next(it for it in kind.__mro__ if it.__module__.startswith("transformers."))
    family = FAMILIES.get(kind.__name__)

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if family is None:
            return _as_head(theirs.__name__, arguments, lambda: kind.forward(self, *args, **kwargs))
        if (packing := _packing(self, family, arguments)) is None:
            return kind.forward(self, *args, **kwargs)
        return _run_packed(self, kind.forward, family, packing, arguments)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return empty_model, (kind,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_padded_class": kind}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def _as_head(name: str, arguments: _Arguments, call: Callable[[], Any]) -> Any:
    token = _head_call.set((name, arguments))
    try:
        return call()
    finally:
        _head_call.reset(token)


@uncompiled
def _packing(model: Any, family: Family, arguments: _Arguments) -> Packing | None:
    """None for a batch that is to run as it is."""
    if model.config._attn_implementation != IMPLEMENTATION:
        return None
    _check_call(model, arguments)
    if (mask := arguments.get("attention_mask")) is None or mask.all() or not mask.any():
        return None
    kept = mask = mask != 0
    if getattr(model, "pooler", None) is not None:
        kept = kept | first_column(mask)
    if head := _head_call.get():
        read = places_read(*head, family, model.config, mask)
        kept = kept if read is None else kept | read
    is_causal = family.is_causal or getattr(model.config, "is_decoder", False)
    minds_distances = family.has_window or (is_causal and not torch.equal(kept, mask))
    if kept.all() or (minds_distances and not keeps_distances(mask, kept)):
        return None
    return None if follows_padding(family, model.config, arguments, kept) else Packing(mask, kept)


def _check_call(model: Any, arguments: _Arguments) -> None:
    subject = f"unpad: an unpadded {type(model).__name__}"
    for name, what in _REFUSED.items():
        if (given := arguments.get(name)) is not None and given is not False:
            raise ValueError(f"{subject} cannot run with {what}, but got {name}. {_WAY_OUT}")
    mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
    if tokens is None and (embedded := arguments.get("inputs_embeds")) is not None:
        tokens = embedded[..., 0]
    if mask is None or tokens is None:
        return
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape != tokens.shape:
        found = f"is a {type(mask).__name__}"
        if isinstance(mask, Tensor):
            found = f"is {mask.ndim}-D, of shape {tuple(mask.shape)}"
        raise ValueError(
            f"{subject} takes a (batch, length) attention_mask, but it {found}, beside tokens of "
            f"shape {tuple(tokens.shape)}. {_WAY_OUT}"
        )


def _run_packed(
    model: Any, forward: Callable[..., Any], family: Family, packing: Packing, arguments: _Arguments
) -> Any:
    mask, returns_dict = arguments["attention_mask"], arguments.get("return_dict")
    if arguments.get("position_ids") is None:
        ids = arguments.get("input_ids")
        arguments["position_ids"] = default_positions(family, model.config, ids, mask)
    embed = model.get_input_embeddings()
    # Trainer's NEFTune scales its noise by the padded length.
    if hasattr(embed, "neftune_noise_alpha") and arguments.get("input_ids") is not None:
        arguments["inputs_embeds"] = embed(arguments.pop("input_ids"))
    for name in _BY_TOKEN:
        if arguments.get(name) is not None:
            arguments[name] = packing.pack(arguments[name])
    # A 4-D mask is passed on as it is, and none of rows by rows is built. Being empty, it would
    # fail in any attention but ours.
    arguments["attention_mask"] = mask.new_zeros((1, 1, 0, 0), dtype=torch.bool)
    arguments |= {"nopad_packing": packing, "use_cache": False, "return_dict": True}
    result = forward(model, **arguments)
    last = result.last_hidden_state
    result.last_hidden_state = padded = packing.pad(last)
    if states := result.get("hidden_states"):
        result.hidden_states = tuple(
            padded if it is last else it if it is None else packing.pad(it) for it in states
        )
    if result.get("pooler_output") is not None:
        result.pooler_output = model.pooler(padded)
    if returns_dict is None:
        returns_dict = model.config.return_dict
    return result if returns_dict else result.to_tuple()
