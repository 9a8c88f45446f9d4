import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nopad.decoding import Word

EXAMPLE = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "examples/transcribe.py"))
)


def test_subtitles_break_at_pauses_and_escape_their_text():
    spans = [("A", 1, 5), ("<unk>", 9, 20), ("LATER", 183_000, 183_051)]
    assert EXAMPLE.to_subrip([Word(*span, 1.0) for span in spans], 0.02) == (
        "1\n00:00:00,020 --> 00:00:00,400\nA &lt;unk&gt;\n\n"
        "2\n01:01:00,000 --> 01:01:01,020\nLATER\n\n"
    )


@pytest.mark.parametrize(
    ("text", "frames", "sizes"), [("X" * 13, 9, [3, 2]), ("X", 140, [2, 2, 1])]
)
def test_a_cue_is_short(text, frames, sizes):
    words = [Word(text, at * frames, (at + 1) * frames, 1.0) for at in range(5)]
    assert [*map(len, EXAMPLE.cut_into_cues(words, 0.02))] == sizes


@pytest.mark.parametrize("samples", [0, 3, 10, 4001, 4005, 4009, 9999])
def test_chunks_join_with_no_frame_lost_or_repeated(samples):
    """The stand-in model has a hop of 4 and a window of 5, and returns each window's start."""
    recogniser = object.__new__(EXAMPLE.Recogniser)
    recogniser.labels, recogniser.hop, recogniser.rate = [""], 4, 1
    recogniser.features = lambda audio, **_: {"x": torch.tensor(audio)}
    recogniser.model = lambda x: SimpleNamespace(logits=x.unfold(0, 5, 4)[None, :, :1])
    frames = recogniser.logits(np.arange(samples))[:, 0].tolist()
    whole = [*range(0, samples - 4, 4)]
    assert frames in (whole, whole[:-1])


@pytest.mark.parametrize("name", ["talk.wav", "absent/talk.srt"])
def test_subtitles_need_a_new_file(name, tmp_path, monkeypatch, capsys):
    (audio := tmp_path / "talk.wav").write_text("kept")
    monkeypatch.setattr("sys.argv", ["", str(audio), "--subtitles", str(tmp_path / name)])
    with pytest.raises(SystemExit):
        EXAMPLE.main()
    assert "must name a new file" in capsys.readouterr().err
    assert audio.read_text() == "kept"
