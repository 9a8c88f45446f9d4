import itertools
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

from nopad import Ragged
from nopad.models import Recognizer
from nopad.models.speech import audio
from tests.models.speech.saved import HOP, REACH, noise


def test_a_short_recording_gets_the_decoders_text_with_times_in_seconds(speech, tmp_path):
    (waveform,) = noise(9000)
    soundfile.write(path := tmp_path / "a.wav", waveform, speech.rate, "FLOAT")
    ((best,),) = speech.decoder(speech(Ragged.from_list([waveform])))
    heard, read = speech.transcribe([waveform, path])
    assert heard == read
    assert best.words
    assert (heard.text, heard.problem) == (best.text, None)
    assert heard.words == [(text, a / 50, b / 50, sure) for text, a, b, sure in best.words]


def test_hotwords_and_a_language_model_steer_the_text(speech, saved, tmp_path):
    waveforms = noise(600, 600)
    assert all("DECADE" not in it.text for it in speech.transcribe(waveforms))
    assert all("DECADE" in it.text for it in speech.transcribe(waveforms, hotwords={"DECADE": 40}))
    entries = "-99\t<s>\n-1\t</s>\n-90\t<unk>\n-0.1\tBAD\n-0.1\tCAB\n"
    (lm := tmp_path / "lm.arpa").write_text(
        f"\\data\\\nngram 1=5\n\n\\1-grams:\n{entries}\n\\end\\\n"
    )
    found = Recognizer.load(saved, lm=lm).transcribe(waveforms)
    assert {word.text for it in found for word in it.words} in ({"BAD"}, {"CAB"}, {"BAD", "CAB"})


@pytest.mark.parametrize("samples", [0, 4, 5, 79, 80, 81, 85, 136, 137, 999])
def test_windows_join_with_no_frame_lost_or_doubled(samples):
    """Here a frame is made of 5 samples, and is the number of the first."""
    found = list(audio.windows(np.array_split(np.arange(samples, dtype="f4"), 7), 4, 20, 2, 2))
    heard = [it for it in found if len(it.samples) >= 5]
    frames = []
    for window in heard:
        kept = sliding_window_view(window.samples, 5)[::4, 0][window.kept].tolist()
        assert frames[-2:] in ([], kept[:2])
        frames[-2:] = kept
    assert frames == [*range(0, samples - 4, 4)]
    assert sum(it.news for it in found) == samples


def test_a_long_file_keeps_its_words_and_times_in_flat_memory(saved, tmp_path):
    class Spelling:
        """A network that reads each frame's class from its first sample."""

        def __call__(self, waveforms):
            classes = sliding_window_view(waveforms[0], REACH)[::HOP, 0] * 16
            return 20 * np.eye(10, dtype=np.float32)[classes.round().astype(int)]

    model, spelling, peaks = Recognizer.load(saved), Spelling(), []
    spelling.extractor, model._network = model._network.extractor, spelling
    said = np.repeat([5, 6, 0, 6, 4, 0], [2 * HOP, HOP, HOP, HOP, HOP, 343 * HOP]) / 16
    for count in 1, 12, 120:
        soundfile.write(path := tmp_path / "long.flac", np.tile(said, count), model.rate)
        seconds = []
        tracemalloc.start()
        (found,) = model.transcribe([path], progress=seconds.append)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert found.text == " ".join(["ABB"] * count)
        times = np.arange(count)[:, None] * 6.98 + [0, 0.1]
        np.testing.assert_allclose([it[1:3] for it in found.words], times)
        assert sum(seconds) == pytest.approx(6.98 * count)
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("lags", [(1, -1), (-1, 1)])
def test_a_letter_that_two_windows_put_in_different_frames_is_heard_once(lags, saved):
    class Lagging:
        def __call__(self, waveforms):
            classes = sliding_window_view(waveforms[0], REACH)[::HOP, 0] * 16
            return 20 * np.eye(10, dtype=np.float32)[np.roll(classes.astype(int), next(turns))]

    model, lagging, turns = Recognizer.load(saved), Lagging(), itertools.cycle(lags)
    lagging.extractor, model._network = model._network.extractor, lagging
    for frame in 1349, 1350, 1399, 1400, 1401, 1449, 1450:  # the windows share 1300 to 1500
        waveform = np.zeros(2000 * HOP, np.float32)
        waveform[frame * HOP] = 5 / 16
        assert model.transcribe([waveform])[0].text == "A", frame


@pytest.mark.parametrize("kind", ["mp3", "ogg", "flac", "wav", "headless.mp3"])
def test_a_file_is_never_read_in_part(kind, tmp_path):
    loud_then_quiet = np.concatenate([*noise(48_000), np.zeros(96_000)])
    soundfile.write(path := tmp_path / f"a.{kind}", loud_then_quiet, 16_000)
    whole = path.read_bytes()
    for tail in b"TAG" + b"x" * 125, bytes(9000), b"APETAGEX" + b"x" * 9000:
        if kind in ("mp3", "wav"):
            path.write_bytes(whole + tail)
        assert sum(map(len, audio.read_blocks(path, 16_000))) == len(loud_then_quiet)
    if kind == "wav":  # a recorder that stopped before it wrote the length
        path.write_bytes(whole[:4] + bytes([36, 0, 0, 0]) + whole[8:40] + bytes(4) + whole[44:])
    elif kind == "headless.mp3":  # its length is guessed from its first bit rate
        path.write_bytes(whole[whole.index(whole[:2], 100) :])
    else:
        path.write_bytes(whole + whole)
    with pytest.raises(audio.UnreadableError, match=r"only \d+% of it can be read"):
        list(audio.read_blocks(path, 16_000))


def test_an_mp3_may_start_with_other_bytes(tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", *noise(48_000), 16_000)
    path.write_bytes(bytes(100) + path.read_bytes())
    assert sum(map(len, audio.read_blocks(path, 16_000))) == 48_000


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names are always Unicode")
def test_a_name_need_not_be_unicode(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(99), 8000)
    path = (tmp_path / "a.wav").rename(tmp_path / "caf\udce9.wav")
    assert sum(map(len, audio.read_blocks(path, 8000))) == 99


@pytest.mark.parametrize(
    ("name", "rate", "channels", "error"),
    [
        ("a.wav", 8000, 1, 1e-3),
        ("a.flac", 44_100, 6, 1e-3),
        ("a.mp3", 48_000, 2, 0.02),
        ("a.ogg", 22_050, 2, 0.03),
    ],
)
def test_any_rate_and_channels_give_the_same_samples(name, rate, channels, error, tmp_path):
    def tone(rate):
        return 0.3 * np.sin(2777 * np.arange(3 * rate) / rate)

    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate)
    found = np.concatenate([*audio.read_blocks(tmp_path / name, 16_000)])
    np.testing.assert_allclose(found[800:-800], tone(16_000)[800:-800], atol=error)


def test_a_bad_recording_names_its_cause_and_spoils_no_other(speech, tmp_path):
    (good,) = noise(20_000)
    for name, samples in {"empty.wav": good[:0], "short.wav": good[:9], "cut.flac": good}.items():
        soundfile.write(tmp_path / name, samples, speech.rate)
    (cut := tmp_path / "cut.flac").write_bytes(cut.read_bytes()[:15_000])
    for name, content in {"text.wav": b"no audio", "none.wav": b"", "a.raw": b"12"}.items():
        (tmp_path / name).write_bytes(content)
    causes = dict.fromkeys(["cut.flac", "text.wav", "none.wav", "a.raw"], "it cannot be read as")
    causes |= {"absent.wav": "there is no such", "": "there is no such"}
    paths = [tmp_path / name for name in ["empty.wav", "short.wav", *causes]]
    empty, short, *bad, nan, last = speech.transcribe([*paths, good * np.nan, good])
    assert empty == short == ("", [], None)
    for found, (name, cause) in zip(bad, causes.items(), strict=True):
        assert found.problem.startswith(f"{tmp_path / name}: {cause}")
    assert nan == ("", [], "input 8: it has a sample that is NaN or infinite.")
    assert last.text
    assert [last] == speech.transcribe([good])


@pytest.mark.parametrize("given", ["talk.wav", np.zeros(99), np.zeros((99, 2)), None])
def test_one_recording_must_be_in_a_list(given, speech):
    with pytest.raises(TypeError, match="Put it in a list"):
        speech.transcribe(given)
