"""The models that mix rows only through `AttentionInterface`, and what their heads read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_NO_LABEL = -100


class Family(NamedTuple):
    counts_tokens: bool = False  # positions skip the padding id, and start after it
    is_causal: bool = False
    has_window: bool = False


FAMILIES = {
    "BertModel": Family(),
    "CamembertModel": Family(counts_tokens=True),
    "DistilBertModel": Family(),
    "ElectraModel": Family(),
    "GPT2Model": Family(is_causal=True),
    "LlamaModel": Family(is_causal=True),
    "MistralModel": Family(is_causal=True, has_window=True),
    "ModernBertModel": Family(has_window=True),
    "Qwen2Model": Family(is_causal=True, has_window=True),
    "Qwen3Model": Family(is_causal=True, has_window=True),
    "RobertaModel": Family(counts_tokens=True),
    "XLMRobertaModel": Family(counts_tokens=True),
}


def default_positions(family: Family, config: Any, ids: Tensor | None, mask: Tensor) -> Tensor:
    """The positions that the model gives a padded batch."""
    columns = torch.arange(mask.shape[1], device=mask.device)
    if not family.counts_tokens:
        return columns
    if ids is None:
        return columns + config.pad_token_id + 1
    is_token = ids != config.pad_token_id
    return is_token.cumsum(1) * is_token + config.pad_token_id


def follows_padding(family: Family, config: Any, arguments: dict[str, Any], kept: Tensor) -> bool:
    """Whether an option makes the tokens' states depend on the padded layout."""
    if getattr(config, "chunk_size_feed_forward", 0):  # it must divide the length
        return True
    # These rotations stretch with the highest position, even if only padding has it.
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        positions = arguments.get("position_ids")
        positions = (
            default_positions(family, config, None, kept) if positions is None else positions
        )
        if positions.max() != (positions.to(kept.device) * kept).max():
            return True
    # Turned round, attention follows a mask that differs from what its layer passes on.
    asked = arguments.get("is_causal")
    asked = getattr(config, "is_causal", None) if asked is None else asked
    is_turned = asked is not None and asked != family.is_causal
    return is_turned and (asked or getattr(config, "sliding_window", None) is not None)


def places_read(
    head: str, arguments: dict[str, Any], family: Family, config: Any, mask: Tensor
) -> Tensor | None:
    """Where a head of that class needs the last layer's rows, even if they are padding."""
    if head.endswith("QuestionAnswering"):  # its softmax is over all places
        return torch.ones_like(mask)
    is_summary = head in ("ElectraForMultipleChoice", "GPT2DoubleHeadsModel")
    if is_summary and (family.is_causal or config.summary_type != "first"):  # it ignores the mask
        return torch.ones_like(mask)
    if head.endswith(("SequenceClassification", "MultipleChoice")):
        return _last_token(config, arguments, mask) if family.is_causal else first_column(mask)
    if head == "ElectraForPreTraining":  # its loss follows the mask
        return None
    if (shifted := arguments.get("shift_labels")) is not None:
        return shifted.reshape(mask.shape).to(mask.device) != _NO_LABEL
    if not isinstance(labels := arguments.get("labels"), Tensor) or labels.numel() != mask.numel():
        return None
    is_labelled = labels.reshape(mask.shape).to(mask.device) != _NO_LABEL
    is_shifted = head.endswith(("CausalLM", "LMHeadModel"))
    return pad(is_labelled[:, 1:], (0, 1)) if is_shifted else is_labelled


def first_column(mask: Tensor) -> Tensor:
    return (torch.arange(mask.shape[1], device=mask.device) == 0).expand_as(mask)


def _last_token(config: Any, arguments: dict[str, Any], mask: Tensor) -> Tensor:
    """A causal classifier finds it by the padding id, not by the mask, or takes the last place."""
    ids, columns = arguments.get("input_ids"), torch.arange(mask.shape[1], device=mask.device)
    if ids is None or config.pad_token_id is None:
        return first_column(mask).flip(1)
    return columns == (columns * (ids.to(mask.device) != config.pad_token_id)).amax(1, keepdim=True)
