"""Prefix beam search of CTC scores, for a batch or a stream."""
