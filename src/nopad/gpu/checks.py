"""The checks of scores that the losses make on the device, so that no host waits."""

import math

from torch import Tensor

from nopad.tensors.checks import SWALLOWS
from nopad.torch_bridge.internals import assert_in_graph

_FEWEST_JUDGED = 8  # fewer logits might sum to 1 by chance


def refuse_probabilities(op: str, logits: Tensor) -> None:
    """It judges by up to 64 rows of the batch."""
    some = logits[:: 1 + len(logits) // 64]
    if some.numel() >= _FEWEST_JUDGED and some.shape[1] > 1:
        assert_in_graph(
            (some.amin() < 0) | ~((some.sum(1) - 1).abs().amax() <= 0.01),
            f"{op}: logits holds probabilities. Pass their logarithm, or the raw scores.",
        )


def refuse_finite_masks(op: str, losses: Tensor) -> None:
    """`losses` has minus the log of each sequence's sum over its paths."""
    assert_in_graph(
        ~((losses > SWALLOWS) & (losses < math.inf)).any(),
        f"{op}: every path of a sequence meets a huge finite mask, in whose rounding all other "
        "scores are lost. Mask with -inf.",
    )
