"""Torch modules. They replace their namesakes by a change of import, and also take `Ragged`."""

from nopad.extras import require

require("torch", extra="torch", purpose="nopad.nn")

# A saved trace or export can be loaded once its operators are defined.
import nopad.ops.sequence.definitions
import nopad.torch_bridge.registry  # noqa: F401
from nopad.nn.attention import MultiheadAttention
from nopad.nn.cells import GRUCell, LSTMCell
from nopad.nn.conv import Conv1d
from nopad.nn.crf import CRF
from nopad.nn.ctc import CTCLoss
from nopad.nn.embedding import Embedding
from nopad.nn.embedding_bag import EmbeddingBag
from nopad.nn.rnn import GRU, LSTM, RNN
from nopad.nn.transducer import RNNTLoss
from nopad.nn.twins import convert, to_torch

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "CTCLoss",
    "Conv1d",
    "Embedding",
    "EmbeddingBag",
    "GRUCell",
    "LSTMCell",
    "MultiheadAttention",
    "RNNTLoss",
    "convert",
    "to_torch",
]
