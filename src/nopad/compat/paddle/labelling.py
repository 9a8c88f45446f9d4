"""Fluid's CRF, CTC and edit distance. Labels and results are columns, `(rows, 1)`.

Each also takes padded arrays in place of `Ragged`, together with their lengths. For CTC and
edit distance, as in fluid, a sequence is an entry of the outermost level.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.compat.arguments import unpadded, without_column
from nopad.compat.paddle.parameters import as_parameter
from nopad.ops.crf import api as crf
from nopad.ops.ctc import api as ctc
from nopad.ops.edit import api as edit
from nopad.tensors import offsets
from nopad.tensors.arrays import Array, HostArray, astype, dtype_name, like, to_host
from nopad.tensors.checks import as_array, as_int, as_integers, check_shape
from nopad.tensors.ragged import Ragged, check_ragged, trusted
from nopad.torch_bridge.forms import may_train


def linear_chain_crf(
    input: Array | Ragged,
    label: Array | Ragged,
    param_attr: Array | None = None,
    length: Any = None,
) -> Array:
    """The `(N, 1)` negative log-likelihoods, which fluid calls `LogLikelihood`.

    `param_attr` is `(K + 2, K)`: start scores, end scores, and then the moves from each tag.
    """
    op = "linear_chain_crf"
    emissions = _scores(op, input, "length", length)
    tags = as_tokens(op, "label", label, "length", length)
    return crf.crf_loss(emissions, tags, *_transitions(op, param_attr, emissions))[:, None]


def crf_decoding(
    input: Any, param_attr: Array, label: Any = None, length: Any = None
) -> Array | Ragged:
    """The best tags or, given `label`, 1 where they equal it and 0 elsewhere."""
    op = "crf_decoding"
    emissions = _scores(op, input, "length", length)
    path = crf.crf_decode(emissions, *_transitions(op, param_attr, emissions))
    if label is not None:
        tags = as_tokens(op, "label", label, "length", length)
        if not np.array_equal(to_host(tags.offsets), to_host(path.offsets)):
            raise ValueError(f"{op}: label is {tags}, but needs the lengths of input, {emissions}.")
        path = path.with_values(astype(path.values == like(tags.values, path.values), "int64"))
    return _column(path) if length is None else path.to_padded(length=np.shape(input)[1])


def warpctc(
    input: Array | Ragged,
    label: Array | Ragged,
    blank: int = 0,
    norm_by_times: bool = False,
    input_length: Any = None,
    label_length: Any = None,
) -> Array:
    """The `(N, 1)` CTC losses of logits; inf where a label cannot fit. Padded, `input` is TNC.

    As in fluid, `norm_by_times` divides each gradient by the number of frames, but not the loss.
    """
    op = "warpctc"
    if input_length is not None:
        input = as_array(op, "input", input)
        check_shape(op, "input", input, "steps", "batch", "classes")
        input = input.swapaxes(0, 1)
    logits = _outermost(_scores(op, input, "input_length", input_length))
    labels = _outermost(as_tokens(op, "label", label, "label_length", label_length))
    losses = ctc.ctc_loss(logits, labels, blank=blank)
    if norm_by_times and may_train(losses):
        from nopad.compat.autograd import ScaleGradient

        losses = ScaleGradient.apply(losses, (1 / logits.lengths.clamp(min=1).double()).to(losses))
    return losses[:, None]


def ctc_greedy_decoder(
    input: Array | Ragged,
    blank: int,
    input_length: Any = None,
    padding_value: int = 0,
    name: str | None = None,
) -> Ragged | tuple[Array, Array]:
    """The best class of each frame, with runs merged and blanks dropped.

    Padded `(N, T, C)` input gives `(N, T)` labels and their `(N, 1)` lengths.
    """
    logits = _outermost(_scores("ctc_greedy_decoder", input, "input_length", input_length))
    return _in_form_of(input, ctc.ctc_greedy_decode(logits, blank=blank), padding_value)


def ctc_align(
    input: Array | Ragged,
    blank: int = 0,
    merge_repeated: bool = True,
    input_length: Any = None,
    padding_value: int = 0,
) -> Ragged | tuple[Array, Array]:
    """Merge runs of a token, then drop blanks. Unlike `nopad.ctc_align`, it aligns nothing."""
    op = "ctc_align"
    tokens = _outermost(as_tokens(op, "input", input, "input_length", input_length))
    values = to_host(tokens.values)
    keep = values != as_int(op, "blank", blank)
    if merge_repeated:
        steps = offsets.positions(to_host(tokens.offsets))
        keep &= (steps == 0) | (values != np.roll(values, 1))
    kept = kept_tokens(tokens, keep)
    given = input.values if isinstance(input, Ragged) else as_array(op, "input", input)
    if dtype_name(given) == "int32":  # fluid's other token type, which it keeps
        kept = kept.with_values(astype(kept.values, "int32"))
    return _in_form_of(input, kept, padding_value)


def edit_distance(
    input: Array | Ragged,
    label: Array | Ragged,
    normalized: bool = True,
    ignored_tokens: Sequence[int] | None = None,
    input_length: Any = None,
    label_length: Any = None,
) -> tuple[Array, Array]:
    """Return the `(N, 1)` float32 distances, and `[N]`.

    `normalized` divides by the length of the label, or by 1 if it is empty.
    """
    op = "edit_distance"
    pair = [
        _outermost(as_tokens(op, "input", input, "input_length", input_length)),
        _outermost(as_tokens(op, "label", label, "label_length", label_length)),
    ]
    if ignored_tokens is not None:
        ignored = to_host(as_integers(op, "ignored_tokens", ignored_tokens))
        pair = [kept_tokens(x, ~np.isin(to_host(x.values), ignored)) for x in pair]
    edits = edit.edit_distance(*pair)
    distances = to_host(edits) / (to_host(pair[1].lengths).clip(1, None) if normalized else 1)
    return like(distances.astype(np.float32)[:, None], edits), like(np.array([len(edits)]), edits)


def _sequences(op: str, name: str, value: Any, lengths_name: str, lengths: Any) -> Ragged:
    if lengths is None:
        check_ragged(op, f"without {lengths_name}, {name}", value)
        return value
    padded = as_array(op, f"with {lengths_name}, {name}", value)
    check_shape(op, name, padded, "batch", "steps", *padded.shape[2:])
    return unpadded(op, lengths_name, padded, lengths)


def _outermost(x: Ragged) -> Ragged:
    """One level, whose sequences are all the rows under each outermost entry."""
    if len(x.lod) == 1:
        return x
    cuts = x.lod[0]
    for level in x.lod[1:]:
        cuts = level[cuts]
    return x.with_lod(cuts)


def _scores(op: str, input: Any, lengths_name: str, lengths: Any) -> Ragged:
    scores = _sequences(op, "input", input, lengths_name, lengths)
    check_shape(op, "input", scores.values, "rows", "classes")
    return scores


def as_tokens(op: str, name: str, value: Any, lengths_name: str, lengths: Any) -> Ragged:
    tokens = _sequences(op, name, value, lengths_name, lengths)
    values = without_column(as_integers(op, name, tokens.values))
    check_shape(op, name, values, "rows")
    return tokens.with_values(values)


def _transitions(op: str, param_attr: Any, emissions: Ragged) -> tuple[Array, Array, Array]:
    tags = emissions.values.shape[1]
    scores = as_parameter(op, "param_attr", param_attr, tags + 2, tags)
    return scores[2:], scores[0], scores[1]


def kept_tokens(tokens: Ragged, keep: HostArray) -> Ragged:
    kept_before = offsets.from_lengths(keep.astype(np.int64))
    values = tokens.values[like(keep, tokens.values)]
    return trusted(values, [*tokens.lod[:-1], kept_before[to_host(tokens.offsets)]])


def _column(tokens: Ragged) -> Ragged:
    return tokens.with_values(tokens.values[:, None])


def _in_form_of(input: Any, tokens: Ragged, padding_value: int) -> Ragged | tuple[Array, Array]:
    if isinstance(input, Ragged):
        return _column(tokens)
    padded = tokens.to_padded(padding_value, length=np.shape(input)[1])
    return padded, like(tokens.lengths, padded)[:, None]
