import pytest
import torch


@pytest.fixture(params=[False, True], ids=["tracing", "dynamo"])
def dynamo(request):
    torch.manual_seed(0)
    return request.param
