import pytest

from nopad.ops.ctc.cpu import beam, loss, stages, viterbi


@pytest.fixture
def treat_as_long(monkeypatch, use_threads):
    """A function after which short sequences get checkpoints, and go a stage per call."""

    def switch():
        use_threads(3)
        monkeypatch.setattr(loss, "_WORKSPACE_BYTES", 1)
        monkeypatch.setattr(viterbi, "_SHORTEST_SEGMENT", 1)
        monkeypatch.setattr(stages, "STAGE_NANOSECONDS", 500)
        monkeypatch.setattr(beam, "STAGE_NANOSECONDS", 5000)

    return switch
