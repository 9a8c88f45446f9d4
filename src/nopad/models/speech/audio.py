"""Recordings of any length, as blocks of samples, and as windows that overlap."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.text import FilePath

_BLOCK_SAMPLES = 1 << 16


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

    if not os.path.exists(path) or os.path.isdir(path):
        raise UnreadableError("there is no such file.")
    try:
        with Forwards(os.fspath(path)) as file:
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            size = min(file.samplerate, _BLOCK_SAMPLES)  # so that a low rate makes no vast block
            while len(block := file.read(size, "float32", always_2d=True)):
                yield resampler.resample_chunk(finite(block).mean(axis=1))
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    except (soundfile.LibsndfileError, TypeError, ValueError) as error:  # .raw is a TypeError
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        if not os.access(path, os.R_OK):
            raise UnreadableError("there is no permission to read it.") from None
        raise UnreadableError(
            f"it cannot be read as audio ({cause}). Save it as WAV, FLAC, Ogg or MP3."
        ) from None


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


def windows(blocks: Iterable[HostArray], hop: int, frames: int, context: int) -> Iterator[Window]:
    """Windows of `frames` hops at most. What is kept of them joins with no frame lost or doubled.

    Each kept frame has `context` hops on both sides, which must cover a frame's own samples.
    """
    held, size, skipped = np.empty(0, np.float32), frames * hop, 0
    for block in blocks:
        held = np.concatenate([held, block], dtype=np.float32)
        while len(held) > size:
            kept = slice(skipped, frames - context)
            yield Window(held[:size], kept, size - 2 * skipped * hop, is_last=False)
            held, skipped = held[size - 2 * context * hop :], context
    yield Window(held, slice(skipped, None), len(held) - 2 * skipped * hop, is_last=True)
