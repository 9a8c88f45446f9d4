import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """On models this small, a second thread only spins."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)
