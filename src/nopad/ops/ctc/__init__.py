"""Connectionist temporal classification: loss, decoding, alignment and edit distance."""

from nopad.ops.ctc.api import ctc_greedy_decode, ctc_loss, edit_distance

__all__ = ["ctc_greedy_decode", "ctc_loss", "edit_distance"]
