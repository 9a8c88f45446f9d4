"""The operator types that run, and the call that runs each."""

from typing import Any

import numpy as np

from nopad.compat.paddle import regrouping, sequence, units
from nopad.compat.paddle.activations import ACTIVATIONS
from nopad.compat.paddle.inference import arithmetic, layout, recurrence, sequences
from nopad.compat.paddle.inference.rules import Rule, plain

_BINARY: dict[str, Any] = {
    "elementwise_add": np.add,
    "elementwise_sub": np.subtract,
    "elementwise_mul": np.multiply,
    "elementwise_div": arithmetic.divide,
    "elementwise_floordiv": arithmetic.truncating_divide,
    "elementwise_mod": arithmetic.remainder,
    "elementwise_max": np.maximum,
    "elementwise_min": np.minimum,
    "elementwise_pow": np.power,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "greater_than": np.greater,
    "greater_equal": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
}
_CHUNK_SCORES = "Precision Recall F1-Score NumInferChunks NumLabelChunks NumCorrectChunks"

RULES: dict[str, Rule] = {
    **{name: Rule(function) for name, function in ACTIVATIONS.items()},
    **{name: Rule(arithmetic.elementwise(function), "X Y") for name, function in _BINARY.items()},
    **{
        f"reduce_{name}": Rule(arithmetic.reduction(getattr(np, name)), levels="own")
        for name in ("sum", "max", "min", "prod", "all", "any")
    },
    "reduce_mean": Rule(arithmetic.reduction(arithmetic.average), levels="own"),
    "round": Rule(lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x)))),  # halves go outward
    "logical_not": Rule(lambda x: np.logical_not(x)),
    "assign": Rule(lambda x: x),
    "sum": Rule(arithmetic.add_all, "X*"),
    "scale": Rule(arithmetic.scale),
    "dropout": Rule(arithmetic.dropout),
    "pow": Rule(arithmetic.power),
    "clip": Rule(arithmetic.clip),
    "cast": Rule(arithmetic.cast),
    "prelu": Rule(arithmetic.prelu, "X Alpha"),
    "mul": Rule(arithmetic.mul, "X Y"),
    "fc": Rule(arithmetic.fc, "Input W Bias?"),
    "matmul": Rule(arithmetic.matmul, "X Y"),
    "matmul_v2": Rule(arithmetic.matmul_v2, "X Y"),
    "cos_sim": Rule(arithmetic.cos_sim, "X Y"),
    "norm": Rule(arithmetic.norm, levels="none"),
    "layer_norm": Rule(arithmetic.layer_norm, "X Scale? Bias?", "Y"),
    "batch_norm": Rule(arithmetic.batch_norm, "X Scale Bias Mean Variance", "Y"),
    "mean": Rule(arithmetic.mean, levels="none"),
    "arg_max": Rule(arithmetic.arg_extreme(np.argmax), levels="none"),
    "arg_min": Rule(arithmetic.arg_extreme(np.argmin), levels="none"),
    "top_k": Rule(arithmetic.top_k, "X", "Out Indices"),
    # Shapes
    "fill_constant": Rule(layout.fill_constant, "ShapeTensor? ShapeTensorList*?", levels="none"),
    "fill_constant_batch_size_like": Rule(layout.fill_like_batch, "Input", levels="own"),
    "fill_zeros_like": Rule(lambda x: np.zeros_like(x)),
    "fill_any_like": Rule(layout.fill_like),
    "assign_value": Rule(layout.assign_value, ""),
    "shape": Rule(layout.shape_of, "Input", levels="none"),
    **dict.fromkeys(
        ["reshape", "reshape2"], Rule(layout.reshape, "X Shape? ShapeTensor*?", levels="own")
    ),
    **dict.fromkeys(["flatten", "flatten2"], Rule(layout.flatten)),
    **dict.fromkeys(["squeeze", "squeeze2"], Rule(layout.squeeze)),
    **dict.fromkeys(["unsqueeze", "unsqueeze2"], Rule(layout.unsqueeze)),
    **dict.fromkeys(["transpose", "transpose2"], Rule(layout.transpose, levels="none")),
    "expand": Rule(layout.expand),
    "stack": Rule(layout.stack, "X*", "Y"),
    "concat": Rule(layout.concat, "X*", levels="own"),
    "split": Rule(layout.split, "X", "Out*", "own"),
    "slice": Rule(layout.slice_axes, "Input", levels="own"),
    "gather": Rule(layout.gather, "X Index", levels="none"),
    "one_hot": Rule(layout.one_hot),
    "one_hot_v2": Rule(layout.one_hot_v2),
    # Sequences
    "lookup_table": Rule(sequences.lookup_table, "Ids W"),
    "lookup_table_v2": Rule(sequences.lookup_table_v2, "Ids W"),
    "fused_embedding_seq_pool": Rule(sequences.embedding_pool, "Ids W", levels="own"),
    "sequence_pool": Rule(sequences.sequence_pool, levels="own"),
    "sequence_softmax": Rule(sequence.sequence_softmax, levels="own"),
    "sequence_reverse": Rule(sequence.sequence_reverse, "X", "Y", "own"),
    "sequence_concat": Rule(sequences.sequence_concat, "X*", levels="own"),
    "sequence_conv": Rule(sequences.sequence_conv, "X Filter", levels="own"),
    "row_conv": Rule(sequences.row_conv, "X Filter", levels="own"),
    "sequence_enumerate": Rule(sequences.sequence_enumerate, levels="own"),
    "sequence_erase": Rule(sequences.sequence_erase, levels="own"),
    "sequence_reshape": Rule(sequences.sequence_reshape, levels="own"),
    "sequence_slice": Rule(
        lambda x, offset, length: regrouping.sequence_slice(x, plain(offset), plain(length)),
        "X Offset Length",
        levels="own",
    ),
    "sequence_expand": Rule(sequences.sequence_expand, "X Y", levels="own"),
    "sequence_expand_as": Rule(sequences.sequence_expand_as, "X Y", levels="own"),
    "sequence_pad": Rule(sequences.sequence_pad, "X PadValue", "Out Length", "own"),
    "sequence_unpad": Rule(sequence.sequence_unpad, "X Length", levels="none"),
    "sequence_mask": Rule(sequences.sequence_mask, "X MaxLenTensor?", "Y", "none"),
    "lod_reset": Rule(sequences.lod_reset, "X Y?", levels="own"),
    "crf_decoding": Rule(
        sequences.crf_decoding, "Emission Transition Label? Length?", "ViterbiPath", "own"
    ),
    "ctc_align": Rule(sequences.ctc_align, "Input InputLength?", "Output OutputLength", "own"),
    "edit_distance": Rule(
        sequences.edit_distance, "Hyps Refs HypsLength? RefsLength?", "Out SequenceNum", "own"
    ),
    "chunk_eval": Rule(sequences.chunk_eval, "Inference Label SeqLength?", _CHUNK_SCORES, "own"),
    "gru_unit": Rule(
        sequences.gru_unit, "Input HiddenPrev Weight Bias?", "Hidden ResetHiddenPrev Gate", "none"
    ),
    "lstm_unit": Rule(units.lstm_cell, "X C_prev", "H C", "none"),
    "gru": Rule(recurrence.gru, "Input Weight Bias? H0?", "Hidden"),
    "lstm": Rule(recurrence.lstm, "Input Weight Bias H0? C0?", "Hidden Cell"),
    "lstmp": Rule(recurrence.lstm, "Input Weight ProjWeight Bias H0? C0?", "Projection Cell"),
}
# Paddle 2 rounds these down, where Paddle 1 rounds toward zero.
ONLY_IN_PADDLE_1 = ("elementwise_mod", "elementwise_floordiv")
del RULES["identity"]  # the name of an activation, but of no operator
