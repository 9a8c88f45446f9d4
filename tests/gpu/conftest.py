import pytest
import torch

from tests.gpu import launches
from tests.gpu.interpreter import faster_interpreter  # noqa: F401


@pytest.fixture(autouse=True)
def _record_launches(faster_interpreter):  # noqa: F811
    with launches.recording():
        yield


@pytest.fixture
def device(gpu):
    """Like `gpu`, but host tensors stay apart from it, and take the CPU path, on any machine."""
    if torch.cuda.is_available():
        yield torch.device(gpu.type, torch.cuda.current_device())
    else:
        from tests.gpu.pretend import pretend_device

        with pretend_device() as pretend:
            yield pretend


@pytest.fixture(params=["paired", "float64"])
def either_wide_kind(request, monkeypatch):
    """The recursions of float32 scores, as on a consumer card and as on a data-centre one."""
    monkeypatch.setattr("nopad.gpu.wide.has_fast_float64", lambda _: request.param == "float64")
