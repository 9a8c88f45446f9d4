"""Pretrained models, read from their publishers' own files and run with no torch and no padding."""

from nopad.models.encoder import Encoder
from nopad.models.spans import Span

__all__ = ["Encoder", "Span"]
