"""The LoD operators of `paddle.fluid.layers`, as in Paddle 1.8. A LoD tensor is a `Ragged`.

Fluid's layers created their own weights. Here `param_attr` and `bias_attr` are the weights
themselves, in fluid's layout. `name`, `dtype`, `is_test` and `use_cudnn` have no effect.
"""

from nopad.compat.paddle.labelling import (
    crf_decoding,
    ctc_align,
    ctc_greedy_decoder,
    edit_distance,
    linear_chain_crf,
    warpctc,
)
from nopad.compat.paddle.lod import (
    array_to_lod_tensor,
    lod_append,
    lod_rank_table,
    lod_reset,
    lod_tensor_to_array,
    merge_lod_tensor,
    reorder_lod_tensor_by_rank,
    shrink_memory,
    split_lod_tensor,
)
from nopad.compat.paddle.rnn import dynamic_gru, dynamic_lstm, dynamic_lstmp
from nopad.compat.paddle.sequence import (
    broadcast_tensors,
    sequence_concat,
    sequence_expand,
    sequence_pad,
    sequence_pool,
    sequence_reverse,
    sequence_softmax,
    sequence_unpad,
)

__all__ = [
    "array_to_lod_tensor",
    "broadcast_tensors",
    "crf_decoding",
    "ctc_align",
    "ctc_greedy_decoder",
    "dynamic_gru",
    "dynamic_lstm",
    "dynamic_lstmp",
    "edit_distance",
    "linear_chain_crf",
    "lod_append",
    "lod_rank_table",
    "lod_reset",
    "lod_tensor_to_array",
    "merge_lod_tensor",
    "reorder_lod_tensor_by_rank",
    "sequence_concat",
    "sequence_expand",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_unpad",
    "shrink_memory",
    "split_lod_tensor",
    "warpctc",
]
