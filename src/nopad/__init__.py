"""Deep-learning operators for ragged and sparse data, in NumPy and PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import nopad.array.protocols  # gives `Ragged` its behaviour as an array
import nopad.moved  # noqa: F401
from nopad.cpu.runtime.threads import get_num_threads, set_num_threads
from nopad.tensors.ragged import Ragged

if TYPE_CHECKING:
    from nopad.ops.attention.api import attention as attention
    from nopad.ops.bag.api import embedding_bag as embedding_bag
    from nopad.ops.beam.api import (
        CTCStream as CTCStream,
        Hypothesis as Hypothesis,
        ctc_beam_search as ctc_beam_search,
    )
    from nopad.ops.conv.api import sequence_conv as sequence_conv
    from nopad.ops.crf.api import (
        ScoredPath as ScoredPath,
        crf_constraints as crf_constraints,
        crf_decode as crf_decode,
        crf_loss as crf_loss,
        crf_marginals as crf_marginals,
        crf_nbest as crf_nbest,
    )
    from nopad.ops.crf.constraints import Constraints as Constraints
    from nopad.ops.ctc.alignment import Alignment as Alignment
    from nopad.ops.ctc.api import (
        ctc_align as ctc_align,
        ctc_greedy_decode as ctc_greedy_decode,
        ctc_loss as ctc_loss,
    )
    from nopad.ops.dot.api import dot as dot, to_format as to_format
    from nopad.ops.edit.api import edit_distance as edit_distance
    from nopad.ops.linear.frozen import FrozenLinear as FrozenLinear
    from nopad.ops.rnn.frozen import FrozenRNN as FrozenRNN
    from nopad.ops.sequence.api import (
        broadcast_tensors as broadcast_tensors,
        from_steps as from_steps,
        rank_table as rank_table,
        sequence_concat as sequence_concat,
        sequence_expand as sequence_expand,
        sequence_merge as sequence_merge,
        sequence_pool as sequence_pool,
        sequence_reverse as sequence_reverse,
        sequence_softmax as sequence_softmax,
        sequence_split as sequence_split,
        to_steps as to_steps,
    )
    from nopad.ops.sequence.steps import RankTable as RankTable
    from nopad.ops.take.api import take as take
    from nopad.ops.transducer.api import rnnt_loss as rnnt_loss, transducer_loss as transducer_loss
    from nopad.tensors.sparse.row_sparse import RowSparse as RowSparse

__version__ = "0.1.0"

# Operators load on first use, which keeps Numba, SciPy and torch out of `import nopad`.
_LAZY_NAMES = {
    "nopad.ops.attention.api": ["attention"],
    "nopad.ops.bag.api": ["embedding_bag"],
    "nopad.ops.conv.api": ["sequence_conv"],
    "nopad.ops.crf.api": [
        "ScoredPath",
        "crf_constraints",
        "crf_decode",
        "crf_loss",
        "crf_marginals",
        "crf_nbest",
    ],
    "nopad.ops.crf.constraints": ["Constraints"],
    "nopad.ops.ctc.alignment": ["Alignment"],
    "nopad.ops.ctc.api": ["ctc_align", "ctc_greedy_decode", "ctc_loss"],
    "nopad.ops.edit.api": ["edit_distance"],
    "nopad.ops.dot.api": ["dot", "to_format"],
    "nopad.ops.linear.frozen": ["FrozenLinear"],
    "nopad.ops.beam.api": ["CTCStream", "Hypothesis", "ctc_beam_search"],
    "nopad.ops.rnn.frozen": ["FrozenRNN"],
    "nopad.ops.sequence.api": [
        "broadcast_tensors",
        "from_steps",
        "rank_table",
        "sequence_concat",
        "sequence_expand",
        "sequence_merge",
        "sequence_pool",
        "sequence_reverse",
        "sequence_softmax",
        "sequence_split",
        "to_steps",
    ],
    "nopad.ops.sequence.steps": ["RankTable"],
    "nopad.ops.take.api": ["take"],
    "nopad.ops.transducer.api": ["rnnt_loss", "transducer_loss"],
    "nopad.tensors.sparse.row_sparse": ["RowSparse"],
}
_SUBPACKAGES = ["compat", "data", "decoding", "io", "models", "nn"]
_MODULE_OF = {name: module for module, names in _LAZY_NAMES.items() for name in names}

__all__ = ["Ragged", "get_num_threads", "set_num_threads"]
__all__ += list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"nopad.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'nopad' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULE_OF[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
