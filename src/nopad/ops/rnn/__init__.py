"""The recurrent operator: LSTM, GRU and plain RNN over ragged batches."""

from nopad.ops.rnn.frozen import FrozenRNN

__all__ = ["FrozenRNN"]
