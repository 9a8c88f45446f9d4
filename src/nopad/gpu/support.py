"""What a card, and the machine that it is in, can run."""

import functools
import logging
from importlib.util import find_spec
from typing import Any

from nopad.gpu import routing
from nopad.torch_bridge.forms import constant_in_graphs

_HAS_TRITON = find_spec("triton") is not None
_OLDEST = (8, 0)  # that Triton supports
_FAST_FLOAT64 = (8, 0), (9, 0), (10, 0)  # other cards run it at 1/32 or 1/64 of float32's rate


def runs_triton(tensor: Any) -> bool:
    """For a tensor on the GPU path."""
    return _HAS_TRITON and (routing.interpreted is not None or _starts(tensor.device.index))


def has_fast_float64(tensor: Any) -> bool:
    return tensor.is_cuda and _capability(tensor.device.index) in _FAST_FLOAT64


@constant_in_graphs
def _starts(card: int) -> bool:
    return _try_to_start(card)


@functools.cache
def _try_to_start(card: int) -> bool:
    try:
        if _capability(card) < _OLDEST:
            raise RuntimeError(f"its compute capability is {_capability(card)}, below {_OLDEST}")
        import triton

        triton.runtime.driver.active.get_current_target()  # this builds its C module
    except Exception as error:  # a missing compiler, header or driver each has its own kind
        logging.getLogger("nopad").warning(
            "Triton cannot run on cuda:%s, so nopad takes its slower, portable forms: %s",
            card,
            error,
        )
        return False
    return True


@functools.cache
def _capability(card: int) -> tuple[int, int]:
    import torch

    return torch.cuda.get_device_capability(card)
