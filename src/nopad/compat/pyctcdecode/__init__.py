"""pyctcdecode 0.5's names, arguments, results and saved folders, on nopad's search."""

from nopad.compat.pyctcdecode.alphabet import Alphabet
from nopad.compat.pyctcdecode.decoder import BeamSearchDecoderCTC, build_ctcdecoder
from nopad.compat.pyctcdecode.language_model import LanguageModel, State

__all__ = ["Alphabet", "BeamSearchDecoderCTC", "LanguageModel", "State", "build_ctcdecoder"]
