"""Errors of array calls. Each remedy works as printed, and keeps the sequences apart."""

from nopad.tensors.arrays import Array
from nopad.tensors.ragged import Ragged, count_levels, count_sequences

_INSTEAD = {
    "nopad.attention": "scaled_dot_product_attention",
    "nopad.nn.MultiheadAttention": "multi_head_attention_forward",
    "nopad.sequence_conv, or nopad.nn.Conv1d": "conv1d",
    "nopad.nn.LSTM, GRU or RNN": "lstm gru rnn_tanh rnn_relu",
    "nopad.nn.EmbeddingBag": "embedding_bag",
    "nopad.ctc_loss": "ctc_loss",
    "nopad.take(table, r) to look rows up, or r[indices] to pick items": "take index_select",
    "r.mean(-2)": "adaptive_avg_pool1d",
    "r.amax(-2)": "adaptive_max_pool1d",
    "torch.nn.GroupNorm(channels, channels)": "instance_norm",
    "r[:, a:b]": "narrow",
}
_REMEDIES = {op: f"Use {use}." for use, ops in _INSTEAD.items() for op in ops.split()}


def undefined(op: str, x: Ragged) -> TypeError:
    if op.endswith("_") or op == "copyto":
        return TypeError(f"{op}: nothing is written in place with a Ragged. Assign the result.")
    return TypeError(f"{op}: it is not defined on a Ragged. {_REMEDIES.get(op) or _one_by_one(x)}")


def refusal(op: str, x: Ragged, reason: str) -> ValueError:
    return ValueError(f"{op}: {reason}. {_one_by_one(x)}")


def only_first(op: str) -> TypeError:
    return TypeError(f"{op}: only the first argument may be a Ragged.")


def other_rank(op: str, lead: Ragged, other: Ragged) -> ValueError:
    missing = abs(lead.ndim - other.ndim)
    remedy = f"Give the shorter the axes that it lacks: r[...{', None' * missing}]."
    if count_levels(lead) != count_levels(other):
        remedy = "A reduction keeps its axis with keepdim=True."
    return ValueError(
        f"{op}: the operands have shapes {lead.shape} and {other.shape}, whose ragged axes do not "
        f"line up. {remedy}"
    )


def dense_misfit(op: str, x: Ragged, array: Array, *, broadcasts: bool = True) -> ValueError:
    """For an array that is no row of `x`. Only the readings that its shape allows are offered."""
    rank, sizes = x.values.ndim, tuple(array.shape)
    # To broadcast, an item needs as many axes as a row has.
    missing = rank - array.ndim if broadcasts else 0
    items = f"array[...{', None' * missing}]" if missing > 0 else "array"
    ways = {}
    if sizes[:1] == (x.values.shape[0],) and array.ndim <= rank:
        ways["an item per row"] = items
    if sizes[:1] == (count_sequences(x),):
        if array.ndim <= rank:
            ways["an item per sequence"] = f"nopad.sequence_expand({items}, r)"
        elif sizes[1] == 1:
            ways["an item per sequence"] = "nopad.sequence_expand(array[:, 0], r)"
        if array.ndim >= max(rank + broadcasts, 2) and sizes[1] != 1:
            ways["padding"] = "Ragged.from_padded(array, r.lengths).values"
    remedies = [f" If it has {what}, pass r.with_values({way})." for what, way in ways.items()]
    return ValueError(
        f"{op}: an array of shape {sizes} does not line up with a Ragged of shape {x.shape}."
        + "".join(remedies)
    )


def _one_by_one(x: Ragged) -> str:
    sequences = "r" if count_levels(x) == 1 else "r.with_lod(r.offsets)"
    return f"For each sequence alone, as a batch of one, write [f(s[None]) for s in {sequences}]."
