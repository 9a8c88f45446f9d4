"""Torch modules. They replace their namesakes by a change of import, and also take `Ragged`."""

from nopad.extras import require

require("torch", extra="torch", purpose="nopad.nn")

_MODULE_OF = {
    "CRF": "crf",
    "CTCLoss": "ctc",
    "Embedding": "embedding",
    "GRU": "rnn",
    "LSTM": "rnn",
    "RNN": "rnn",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _MODULE_OF:
        raise AttributeError(name)
    return getattr(import_module(f"nopad.nn.{_MODULE_OF[name]}"), name)
