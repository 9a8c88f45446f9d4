"""Recordings of any length, as blocks of samples, and as windows that overlap."""

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.text import FilePath

_BLOCK_SAMPLES = 1 << 16
_TAG_BYTES = 4096  # so many may follow the audio
_GUESS_ERROR = 2e-4  # in the length of an MP3 of constant bit rate that does not state it


class UnreadableError(Exception):
    """One recording's fault, which must not stop the others."""


class Window(NamedTuple):
    samples: HostArray
    kept: slice  # of its frames. The others are context.
    news: int  # how many of its samples no earlier window had
    is_last: bool


def read_blocks(path: FilePath, rate: int) -> Iterator[HostArray]:
    """The mean of a file's channels, at `rate` samples a second."""
    import soundfile
    import soxr

    class Forwards(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or it seeks after each block, which garbles MP3

    def opened(raw: BinaryIO) -> Forwards:
        try:  # by descriptor, any name opens, and we can see where the reading stopped
            return Forwards(os.dup(raw.fileno()))
        except soundfile.LibsndfileError:
            if not (raw.seekable() and os.fspath(path).lower().endswith(".mp3")):
                raise
            raw.seek(0, os.SEEK_END)
            return Forwards(os.fsencode(path))  # only its name tells one that starts within a frame

    if not os.path.exists(path) or os.path.isdir(path):
        raise UnreadableError("there is no such file.")
    try:
        with open(path, "rb", buffering=0) as raw, opened(raw) as file:
            resampler, is_empty = soxr.ResampleStream(file.samplerate, rate, 1), True
            size = min(file.samplerate, _BLOCK_SAMPLES)  # so that a low rate makes no vast block
            while len(block := file.read(size, "float32", always_2d=True)):
                is_empty = False
                yield resampler.resample_chunk(finite(block).mean(axis=1))
            # The others may end in chunks of any size that are no audio.
            if raw.seekable() and (is_empty or file.format in ("MP3", "OGG", "FLAC")):
                _check_read_whole(raw)
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    except OSError as error:
        raise UnreadableError(f"it cannot be read ({error.strerror}).") from None
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise UnreadableError(
            f"it cannot be read as audio ({cause}). Save it as WAV, FLAC, Ogg or MP3."
        ) from None


def _check_read_whole(raw: BinaryIO) -> None:
    """libsndfile stops without a word at the length that a header gives, or that it guessed."""
    read, size = raw.tell(), os.fstat(raw.fileno()).st_size
    if size - read <= _TAG_BYTES + size * _GUESS_ERROR or raw.read(8) == b"APETAGEX":
        return
    if any(part.strip(b"\0") for part in iter(lambda: raw.read(_TAG_BYTES), b"")):
        raise UnreadableError(
            f"only {read / size:.0%} of it can be read, as when files were joined end to end, or "
            "a header lacks the true length. Convert it again, as with ffmpeg."
        )


def blocks_of(waveform: HostArray) -> Iterator[HostArray]:
    for first in range(0, len(waveform), _BLOCK_SAMPLES):
        yield finite(waveform[first : first + _BLOCK_SAMPLES])


def finite(samples: HostArray) -> HostArray:
    if not np.isfinite(samples).all():
        raise UnreadableError("it has a sample that is NaN or infinite.")
    return samples


def seconds_in(path: FilePath) -> float:
    """What the header says, or 0. A pipe can be read only once, so it is left alone."""
    import soundfile

    try:
        return soundfile.info(os.fspath(path)).duration if os.path.isfile(path) else 0.0
    except (soundfile.LibsndfileError, TypeError, ValueError):
        return 0.0


def windows(
    blocks: Iterable[HostArray], hop: int, frames: int, context: int, shared: int
) -> Iterator[Window]:
    """Windows of `frames` hops at most. The last `shared` frames that one keeps begin the next's.

    Each kept frame has `context` hops on both sides, which must cover a frame's own samples.
    """
    held, size, overlap = np.empty(0, np.float32), frames * hop, (2 * context + shared) * hop
    skipped = known = 0
    for block in blocks:
        held = np.concatenate([held, block], dtype=np.float32)
        while len(held) > size:
            yield Window(held[:size], slice(skipped, frames - context), size - known, is_last=False)
            held, skipped, known = held[size - overlap :], context, overlap
    yield Window(held, slice(skipped, None), len(held) - known, is_last=True)


def joined(earlier: HostArray, later: HostArray) -> HostArray:
    """One window's last scores give way to the next's, which begin with the same frames.

    Two windows may put a letter in different frames, and a seam between those would lose or double
    it. So the seam is in the middle of the longest run in which they have the same best classes.
    """
    differ = np.flatnonzero(earlier.argmax(1) != later[: len(earlier)].argmax(1))
    bounds = np.concatenate([[-1], differ, [len(earlier)]])
    longest = np.diff(bounds).argmax()
    seam = (bounds[longest] + bounds[longest + 1] + 1) // 2
    return np.concatenate([earlier[:seam], later[seam:]])
