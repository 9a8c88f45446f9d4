"""Pretrained models, read from their publishers' own files and run with no torch and no padding."""

from nopad.models.encoder import Encoder
from nopad.models.spans import Span
from nopad.models.speech.recognizer import Recognizer, TimedWord, Transcription

__all__ = ["Encoder", "Recognizer", "Span", "TimedWord", "Transcription"]
