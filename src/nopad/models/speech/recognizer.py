"""`Recognizer`: a pretrained speech model, from audio to text."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.formats import FORMATS
from nopad.cpu.runtime.threads import get_num_threads
from nopad.decoding.decoder import CTCDecoder, DecoderStream
from nopad.decoding.hotwords import Phrases
from nopad.decoding.results import Word
from nopad.extras import require
from nopad.models.files import Files
from nopad.models.speech import audio
from nopad.models.speech.checkpoint import Checkpoint
from nopad.models.speech.network import Network
from nopad.moved import public
from nopad.ngram.model import NgramModel
from nopad.tensors.arrays import Array, ArrayT, HostArray, dtype_name, is_torch, like, to_host
from nopad.tensors.checks import as_floats, check_choice, check_pickle_version
from nopad.tensors.ragged import Ragged, check_ragged, shape_of
from nopad.tensors.text import FilePath
from nopad.torch_bridge.forms import uncompiled

_TRANSCRIBE = "Recognizer.transcribe"
_PICKLE_VERSION = 1
_FRAMES_PER_THREAD = 768  # in a batch
# Attention's work grows with the square of the length, and these models never heard more.
_WINDOW_SECONDS, _CONTEXT_SECONDS = 30, 1


@public("nopad.models")
class TimedWord(NamedTuple):
    """A word, and when it was said.

    Attributes:
        start: In seconds from the start of the recording, as is `end`.
        confidence: The mean probability of its labels, over their frames.
    """

    text: str
    start: float
    end: float
    confidence: float


@public("nopad.models")
class Transcription(NamedTuple):
    """What was said in one recording.

    Attributes:
        problem: Why it could not be read, or None. With a problem there is no text.
    """

    text: str
    words: list[TimedWord]
    problem: str | None


class Recognizer:
    """wav2vec 2.0 or HuBERT with a CTC head, for inference on a CPU.

    Get one from `load`. A waveform's scores have the same bits in any batch. Threads may share a
    model, and its pickle needs none of the files that it came from.

    Attributes:
        rate: The samples per second of the waveforms that it takes.
        frame_seconds: The time from one row of scores to the next.
        labels: What each class spells.
        blank: The class of CTC's blank.
        decoder: What `transcribe` searches with. Assign another to change its settings.
    """

    __module__ = "nopad.models"  # pickles name the public path, which never moves

    rate: int
    labels: tuple[str, ...]
    blank: int
    decoder: CTCDecoder
    _name: str
    _network: Network

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Recognizer: call Recognizer.load(name_or_folder) to get one.")

    @classmethod
    def load(
        cls,
        name_or_folder: FilePath,
        *,
        precision: str = "full",
        lm: NgramModel | FilePath | None = None,
    ) -> "Recognizer":
        """Read a model that transformers saved. No code of it is run.

        Args:
            name_or_folder: A folder, or else a name on the Hugging Face Hub.
            precision: Of the operands of the large products: "full", "bfloat16" or "int8".
            lm: A language model for `transcribe`, or the path of its ARPA or KenLM file.

        Raises:
            nopad.io.FormatError: If the model has anything that would be misread.
        """
        require("huggingface_hub", "ml_dtypes", "safetensors", extra="speech", purpose="Recognizer")
        check_choice("Recognizer.load", "precision", precision, FORMATS)
        self, files = cls.__new__(cls), Files(name_or_folder)
        checkpoint = Checkpoint(files)
        self._name, self.rate = files.name, checkpoint.rate
        self.labels, self.blank = checkpoint.labels, checkpoint.blank
        model = NgramModel.load(lm) if isinstance(lm, str | os.PathLike) else lm
        self.decoder = CTCDecoder(self.labels, blank=self.blank, lm=model)
        self._network = checkpoint.network(precision)
        return self

    @property
    def frame_seconds(self) -> float:
        return self._network.extractor.hop / self.rate

    @uncompiled
    def __call__(self, waveforms: Ragged[ArrayT]) -> Ragged[ArrayT]:
        """`(frames, classes)` logits in float32, for the innermost sequences, each heard whole.

        Args:
            waveforms: Floats from -1 to 1, at `rate`. One that is too short has no frames.
        """
        op = "Recognizer"
        check_ragged(op, "waveforms", waveforms)
        samples = self._as_samples(op, "waveforms.values", waveforms.values)
        shape = shape_of(op, "waveforms.offsets", waveforms)
        frames = self._network.extractor.count_frames(shape.lengths)
        offsets = np.concatenate([[0], frames.cumsum()])
        logits = np.empty((offsets[-1], len(self.labels)), np.float32)
        # In parts, so that only the result grows with the number of waveforms.
        heard, batch = np.flatnonzero(frames), _FRAMES_PER_THREAD * get_num_threads()
        cuts = np.flatnonzero(np.diff(offsets[heard] // batch)) + 1
        for part in filter(len, np.split(heard, cuts)):
            own = [samples[shape.offsets[at] : shape.offsets[at + 1]] for at in part]
            logits[offsets[part[0]] : offsets[part[-1] + 1]] = self._network(own)
        return Ragged(like(logits, waveforms.values), *waveforms.lod[:-1], offsets)

    @uncompiled
    def transcribe(
        self,
        paths_or_waveforms: Iterable[FilePath | Array],
        *,
        hotwords: Phrases = (),
        progress: Callable[[float], object] | None = None,
    ) -> list[Transcription]:
        """The text of each recording, with the times of its words.

        One of over 30 seconds is heard in windows that overlap, and is never held whole. One that
        cannot be read has the cause in its `problem`, and does not stop the others.

        Args:
            paths_or_waveforms: Files may have any rate and any channels. A waveform is one
                channel of floats from -1 to 1, at `rate`.
            hotwords: Words and phrases to favour, as for `CTCDecoder`.
            progress: Called after each window, with the seconds of audio that it added.
        """
        return list(self.transcribe_each(paths_or_waveforms, hotwords=hotwords, progress=progress))

    @uncompiled
    def transcribe_each(
        self,
        paths_or_waveforms: Iterable[FilePath | Array],
        *,
        hotwords: Phrases = (),
        progress: Callable[[float], object] | None = None,
    ) -> Iterator[Transcription]:
        """As `transcribe`, but each recording is heard when its result is asked for."""
        given = paths_or_waveforms
        # The rows of a stereo waveform would pass for very short recordings.
        is_array = is_torch(given) or (isinstance(given, np.ndarray) and given.dtype.kind in "fiu")
        if is_array or isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise TypeError(
                f"{_TRANSCRIBE}: it takes a list of paths or of waveforms, not one "
                f"{type(given).__name__}. Put it in a list."
            )
        stream = self.decoder.stream(hotwords=hotwords)
        return (self._transcribe(*each, stream, progress) for each in enumerate(given))

    @uncompiled
    def _transcribe(
        self,
        number: int,
        source: FilePath | Array,
        stream: DecoderStream,
        progress: Callable[[float], object] | None,
    ) -> Transcription:
        if isinstance(source, str | os.PathLike):
            require("soundfile", "soxr", extra="speech", purpose="Reading audio")
            name, blocks = os.fspath(source), audio.read_blocks(source, self.rate)
        else:
            name = f"input {number}"
            blocks = audio.blocks_of(self._as_samples(_TRANSCRIBE, name, source))
        try:
            return self._listen(blocks, stream, progress)
        except audio.UnreadableError as error:
            return Transcription("", [], f"{name}: {error}")

    def _listen(
        self,
        blocks: Iterable[HostArray],
        stream: DecoderStream,
        progress: Callable[[float], object] | None,
    ) -> Transcription:
        hop, reach = self._network.extractor.hop, self._network.extractor.reach
        context = max(_CONTEXT_SECONDS * self.rate, reach + hop) // hop
        frames, shared = max(_WINDOW_SECONDS * self.rate // hop, 6 * context), 2 * context
        held = np.empty((0, len(self.labels)), np.float32)
        pieces: list[tuple[str, list[Word]]] = []
        stream.reset()
        for window in audio.windows(blocks, hop, frames, context, shared):
            if len(window.samples) >= reach:
                logits = self._network([window.samples])[window.kept]
                if not np.isfinite(logits).all():
                    raise audio.UnreadableError("the model's scores for it are not finite.")
                logits = audio.joined(held, logits)
                ready, held = np.split(logits, [len(logits) if window.is_last else -shared])
                stream.feed(ready)
            pieces.append(stream.hypotheses()[0][:2] if window.is_last else stream.take_settled())
            if progress:
                progress(window.news / self.rate)
        timed = [
            TimedWord(it.text, it.start * hop / self.rate, it.end * hop / self.rate, it.confidence)
            for _, words in pieces
            for it in words
        ]
        return Transcription("".join(text for text, _ in pieces), timed, None)

    def _as_samples(self, op: str, name: str, given: Any) -> HostArray:
        values = given.detach() if is_torch(given) else np.asarray(given)
        if values.ndim != 1:
            raise ValueError(
                f"{op}: {name} has shape {tuple(values.shape)}, but a waveform is one channel of "
                f"samples at {self.rate} Hz. Take the mean of several channels."
            )
        if len(values) and "float" not in dtype_name(values):
            raise TypeError(
                f"{op}: {name} holds {dtype_name(values)}, but samples are floats from -1 to 1. "
                "Divide 16-bit integers by 32768."
            )
        return to_host(as_floats(op, samples=values)[0]).astype(np.float32, copy=False)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "name": self._name,
            "rate": self.rate,
            "labels": self.labels,
            "blank": self.blank,
            "decoder": self.decoder,
            "network": self._network.stored(),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_pickle_version("Recognizer", stored["version"], _PICKLE_VERSION)
        self._name, self.rate, self.decoder = stored["name"], stored["rate"], stored["decoder"]
        self.labels, self.blank = stored["labels"], stored["blank"]
        self._network = Network.of_stored(stored["network"])

    def __repr__(self) -> str:
        stack = self._network.stack
        sizes = f"layers={stack.count}, width={stack.width}"
        return f"Recognizer({self._name!r}, {sizes}, precision={stack.precision!r})"
