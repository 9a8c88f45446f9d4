import pytest

from nopad.ops.ctc.cpu import loss, viterbi


@pytest.fixture
def treat_as_long(monkeypatch, use_threads, polls):
    """A function after which short sequences get checkpoints, and share threads. All are polled."""

    def switch():
        use_threads(3)
        monkeypatch.setattr(loss, "_WORKSPACE_BYTES", 1)
        monkeypatch.setattr(viterbi, "_SHORTEST_SEGMENT", 1)

    return switch
