"""Every case recorded from MXNet and Paddle gives the same numbers here."""

import pytest
import torch

from tests.conformance import replay
from tests.conformance.recording import CASES, Recording

DEVICES = [None, "cpu"] + ["cuda"] * torch.cuda.is_available()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['family']}/{case['case']}")
def test_case(case):
    for device in DEVICES:
        recording = Recording(case, device)
        getattr(replay, case["attrs"]["op"].replace(".", "_"))(recording)
        recording.check_gradients()
        assert not recording.unused, f"neither fed in nor compared, on {device or 'NumPy'}"
