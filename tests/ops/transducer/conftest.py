import pytest

from tests.ops.transducer.outcomes import JOINED, ON_LOGITS


@pytest.fixture(params=[ON_LOGITS, JOINED], ids=["rnnt_loss", "transducer_loss"])
def loss(request):
    return request.param
