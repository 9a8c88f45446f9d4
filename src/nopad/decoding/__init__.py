"""From CTC scores to text, with a language model. It needs no torch."""

from nopad.decoding.decoder import CTCDecoder, DecoderStream
from nopad.decoding.error_rates import ErrorRate, error_rate
from nopad.decoding.results import AlignedText, Transcript, Word
from nopad.ngram.model import NgramModel

__all__ = [
    "AlignedText",
    "CTCDecoder",
    "DecoderStream",
    "ErrorRate",
    "NgramModel",
    "Transcript",
    "Word",
    "error_rate",
]
