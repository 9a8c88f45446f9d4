import json
import subprocess
import sys

import pytest
import soundfile

from nopad.cli import main
from nopad.cli.subtitles import cut_into_cues, to_subrip
from nopad.models import TimedWord
from tests.models.speech.saved import noise


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "a.wav", tmp_path / "b.flac"]
    for path, waveform in zip(paths, noise(4000, 9000), strict=True):
        soundfile.write(path, waveform, 2000)
    return paths


def transcribe(*args):
    return main(["transcribe", *map(str, args)])


def test_a_bad_file_fails_the_run_and_the_others_are_kept(saved, speech, files, tmp_path, capsys):
    absent, (a, b) = tmp_path / "new\nline.wav", speech.transcribe(files)
    assert transcribe(saved, files[0], absent, files[1], "--subtitles", tmp_path) == 1
    out, err = capsys.readouterr()
    assert out == f"{files[0]}: {a.text}\n{files[1]}: {b.text}\n"
    assert "new\\nline.wav: there is no such file." in err
    assert len(err.splitlines()) < 7
    written = {path.name: path.read_text() for path in tmp_path.glob("*.srt")}
    assert written == {"a.srt": to_subrip(a.words), "b.srt": to_subrip(b.words)}


def test_json_has_word_times_and_hotwords_count(saved, speech, files, tmp_path, capsys):
    (hotwords := tmp_path / "names.txt").write_text("DECADE\t40\n")
    assert transcribe(saved, *files, "--json", "--hotwords", hotwords) == 0
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    expected = speech.transcribe(files, hotwords={"DECADE": 40})
    assert [it["file"] for it in lines] == [*map(str, files)]
    assert [[TimedWord(**word) for word in it["words"]] for it in lines] == [
        it.words for it in expected
    ]


def test_subtitles_never_replace_a_file(files, tmp_path, capsys):
    (kept := tmp_path / "b.srt").write_text("kept")
    for given, folder, cause in [
        (files, tmp_path, "b.srt exists"),
        ([files[0], "other/a.mp3"], tmp_path, "would both be written"),
        (files, tmp_path / "talk.srt", "takes a folder"),
    ]:
        assert transcribe("not loaded", *given, "--subtitles", folder) == 1
        assert cause in capsys.readouterr().err
    assert [*tmp_path.glob("*.srt")] == [kept]
    assert kept.read_text() == "kept"


def test_it_needs_no_torch(saved, speech, files):
    code = "import sys, nopad.cli; nopad.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "transcribe", saved, files[0]]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert out == speech.transcribe(files[:1])[0].text + "\n"


def test_subtitles_break_at_pauses_and_their_text_is_no_markup():
    spans = [("{\\an8}", 0.02, 0.1), ("<unk>", 0.18, 0.4), ("LATER", 3660, 3661.02)]
    assert to_subrip([TimedWord(*span, 1.0) for span in spans]) == (
        "1\n00:00:00,020 --> 00:00:00,400\n&#123;\\an8} &lt;unk&gt;\n\n"
        "2\n01:01:00,000 --> 01:01:01,020\nLATER\n\n"
    )


@pytest.mark.parametrize(
    ("text", "seconds", "sizes"), [("X" * 13, 0.2, [3, 2]), ("X", 2.8, [2, 2, 1])]
)
def test_a_cue_is_short(text, seconds, sizes):
    words = [TimedWord(text, at * seconds, (at + 1) * seconds, 1.0) for at in range(5)]
    assert [*map(len, cut_into_cues(words))] == sizes
