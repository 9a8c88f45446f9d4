"""Connectionist temporal classification: loss, greedy decoding and alignment."""
