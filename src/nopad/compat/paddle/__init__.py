"""The LoD operators of `paddle.fluid.layers`, as in Paddle 1.8. A LoD tensor is a `Ragged`.

Fluid's layers created their own weights. Here `param_attr` and `bias_attr` are the weights
themselves, in fluid's layout. `name`, `dtype`, `is_test`, `is_distributed` and
`use_cudnn` have no effect.
"""

from nopad.compat.paddle.chunks import chunk_eval
from nopad.compat.paddle.inference.model import InferenceModel, load_inference_model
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
from nopad.compat.paddle.lookup import embedding, fluid_embedding
from nopad.compat.paddle.regrouping import (
    sequence_erase,
    sequence_expand_as,
    sequence_reshape,
    sequence_slice,
)
from nopad.compat.paddle.rnn import dynamic_gru, dynamic_lstm, dynamic_lstmp
from nopad.compat.paddle.sequence import (
    broadcast_tensors,
    sequence_concat,
    sequence_expand,
    sequence_first_step,
    sequence_last_step,
    sequence_mask,
    sequence_pad,
    sequence_pool,
    sequence_reverse,
    sequence_softmax,
    sequence_unpad,
)
from nopad.compat.paddle.units import gru_unit, lstm_unit
from nopad.compat.paddle.windows import row_conv, sequence_conv, sequence_enumerate

__all__ = [
    "InferenceModel",
    "array_to_lod_tensor",
    "broadcast_tensors",
    "chunk_eval",
    "crf_decoding",
    "ctc_align",
    "ctc_greedy_decoder",
    "dynamic_gru",
    "dynamic_lstm",
    "dynamic_lstmp",
    "edit_distance",
    "embedding",
    "fluid_embedding",
    "gru_unit",
    "linear_chain_crf",
    "load_inference_model",
    "lod_append",
    "lod_rank_table",
    "lod_reset",
    "lod_tensor_to_array",
    "lstm_unit",
    "merge_lod_tensor",
    "reorder_lod_tensor_by_rank",
    "row_conv",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_erase",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_slice",
    "sequence_softmax",
    "sequence_unpad",
    "shrink_memory",
    "split_lod_tensor",
    "warpctc",
]
