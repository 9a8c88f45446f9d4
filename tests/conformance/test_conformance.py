"""Every case recorded from MXNet and Paddle gives the same numbers here."""

import pytest

from tests.conformance import replay
from tests.conformance.recording import CASES, Recording


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['family']}/{case['case']}")
def test_case(case):
    for kind in ("numpy", "torch"):
        recording = Recording(case, use_torch=kind == "torch")
        getattr(replay, case["attrs"]["op"].replace(".", "_"))(recording)
        recording.check_gradients()
        assert not recording.unused, f"on {kind}, these arrays were neither fed in nor compared"
