import re
import tarfile
import wave

import pytest


@pytest.fixture
def recordings(tmp_path, rng):
    with tarfile.open(tmp_path / "recordings.tar.gz", "w:gz") as archive:
        for name in (f"{digit}_noise_{take}.wav" for digit in range(4) for take in (0, 5)):
            with wave.open(str(tmp_path / name), "wb") as sound:
                sound.setparams((1, 2, 8000, 0, "NONE", ""))
                sound.writeframes(rng.bytes(4000))
            archive.add(tmp_path / name, name)
    return tmp_path / "recordings.tar.gz"


def test_spoken_digits(recordings, run_python):
    output = run_python("examples/spoken_digits.py", recordings, "--epochs", 1)
    assert "errors in 4 digits" in output
    assert "confidence" in output


def test_spoken_digits_with_a_transducer(recordings, run_python):
    output = run_python("examples/spoken_digits.py", recordings, "--epochs", 1, "--transducer")
    assert re.search(r"streaming: \d+ errors in 4 digits", output)


def test_long_alignment(run_python):
    assert "planted path recovered" in run_python("benchmarks/long_alignment.py", "--hours", 0.02)
