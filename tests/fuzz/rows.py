"""More rows for the fuzzer: operators that the table lacks, and sizes that it holds fixed."""

from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

import nopad
from nopad import FrozenRNN, Ragged
from tests.ops.attention import entries as attention_entries, reference as attention
from tests.ops.beam.reference import beam_search
from tests.ops.conv import entries as conv_entries, reference as conv
from tests.ops.crf import entries as crf_entries, reference as crf
from tests.ops.ctc import entries as ctc_entries, reference as ctc
from tests.ops.rnn.cases import Case, random_case
from tests.ops.sequence import entries as sequence_entries, reference as sequence
from tests.ops.take import reference as take
from tests.table import Operator, operators

# Each side of one, two and four vectors.
WIDTHS = st.sampled_from([1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33])


def _row(name, call, reference, sample, differentiable=True, **options):
    call, reference = partial(call, **options), partial(reference, **options)
    return Operator(name, call, reference, sample, None, differentiable)


def _rnn(seed):
    case = random_case(seed)
    return _row(str(case), case.call, case.reference, case.sample)


def _rnn_step(mode, hidden):
    case = Case(mode, hidden=hidden)

    def sample(rng, lengths):
        x, state, weights = case.sample(rng, [1] * len(lengths))
        return x.values, state, weights

    def call(x_t, state, weights):
        return FrozenRNN(mode, weights).step(x_t, state)

    def reference(x_t, state, weights):
        y, *_, state = case.reference(Ragged(x_t, range(len(x_t) + 1)), state, weights)
        return y.values, state

    return _row(f"step-{case}", call, reference, sample, differentiable=False)


def _attention(widths, group, causal, window):
    def sample(rng, lengths):
        return attention_entries.sample(rng, lengths, lengths[::-1], (2 * group, 2), widths)

    name, calls = f"attention-{widths}-{group}", (nopad.attention, attention.attention)
    return _row(name, *calls, sample, causal=causal, window=window, align="end")


def _conv(each, groups, stride, dilation, padding):
    shape = groups * each[0], *each[1:]
    sample = partial(conv_entries.sample, shape=shape, groups=groups)
    options = {"groups": groups, "stride": stride, "dilation": dilation, "padding": padding}
    return _row(f"conv-{shape}", nopad.sequence_conv, conv.sequence_conv, sample, **options)


def _crf(name, size):
    sample = crf_entries.sample_loss if name == "loss" else crf_entries.sample_scores
    calls = getattr(nopad, f"crf_{name}"), getattr(crf, name)
    return _row(f"crf_{name}-{size}", *calls, partial(sample, size=size), name != "decode")


def _scored(ranked):
    """Per sequence, a list of `(integers, score)`, as arrays that the table can compare."""
    return [
        [(np.array(list(found[0]), int), np.array(found[1])) for found in one] for one in ranked
    ]


def _crf_nbest(size, n_best):
    def sample(rng, lengths):  # short, because the reference lists every path
        return crf_entries.sample_scores(rng, [length % 4 for length in lengths], size)

    def call(*scores, n_best):
        return _scored(nopad.crf_nbest(*scores, n_best=n_best))

    def reference(emissions, *parameters, n_best):
        def best(rows):
            scores = [part.detach().numpy() for part in (rows, *parameters)]
            return list(crf.log_probabilities(*scores).items())[:n_best]

        return _scored(best(rows) if len(rows) else [((), 0.0)] for rows in emissions)

    return _row(f"crf_nbest-{size}", call, reference, sample, False, n_best=n_best)


def _ctc_loss(classes, blank):
    classes, blank = classes + 1, blank % (classes + 1)

    def sample(rng, lengths):  # some labels cannot fit their frames
        counts = [rng.integers(0, length + 2) for length in lengths]
        labels = ctc_entries.random_labels(rng, counts, classes, blank)
        return ctc_entries.random_logits(rng, lengths, classes), labels

    return _row(f"ctc_loss-{classes}", nopad.ctc_loss, ctc.ctc_loss, sample, blank=blank)


def _beam_search(logits, *, beam, blank):
    return _scored(nopad.ctc_beam_search(logits, beam=beam, n_best=beam, blank=blank))


def _stream(logits, *, beam, blank):
    stream, ranked = nopad.CTCStream(beam=beam, n_best=beam, blank=blank), []
    for scores in logits:
        stream.reset()
        for first in range(0, len(scores), 3):
            stream.feed(scores[first : first + 3])
        ranked.append(stream.hypotheses())
    return _scored(ranked)


def _search(call, classes, beam):
    def sample(rng, lengths):
        return (ctc_entries.random_logits(rng, [length % 12 for length in lengths], classes),)

    def reference(logits, *, beam, blank):
        scores = [ctc.log_softmax(rows.detach()) for rows in logits]
        return _scored(beam_search(rows, beam, blank) for rows in scores)

    return _row(f"{call.__name__}-{classes}", call, reference, sample, False, beam=beam, blank=0)


def _rows_of(width):
    return lambda rng, lengths: (sequence_entries.ragged(rng, lengths, width),)


def _pool(mode, width):
    return _row(f"pool-{width}", nopad.sequence_pool, sequence.pool, _rows_of(width), mode=mode)


def _softmax(width):
    return _row(f"softmax-{width}", nopad.sequence_softmax, sequence.softmax, _rows_of(width))


def _take(shape, axis, mode):
    def sample(rng, lengths):
        return rng.standard_normal(shape), rng.integers(-shape[axis], shape[axis], sum(lengths))

    return _row(f"take-{shape}", nopad.take, take.take, sample, axis=axis, mode=mode)


def _stored_as(left, right, width, out_format):
    def sample(rng, lengths):
        shapes = (len(lengths), sum(lengths)), (sum(lengths), width)
        return tuple(rng.integers(-2, 3, shape) / 2 for shape in shapes)

    def call(a, b, *, out_format):
        a, b = nopad.to_format(a, left), nopad.to_format(b, right)
        return nopad.to_format(nopad.dot(a, b, out_format=out_format), "dense")

    def reference(a, b, *, out_format):
        return torch.matmul(a, b)

    return _row(f"dot-{left}-{right}", call, reference, sample, False, out_format=out_format)


def _one_of(*values):
    return st.sampled_from(values)


_FORMATS = _one_of("dense", "csr", "row_sparse")
_FEW, _SIDES = st.integers(1, 4), st.tuples(st.integers(0, 40), st.integers(0, 40))
ROWS = {op.name: st.just(op) for op in operators()} | {
    "any-rnn": st.builds(_rnn, st.integers(0, 999)),
    "any-step": st.builds(_rnn_step, _one_of("lstm", "gru", "rnn_relu"), WIDTHS),
    "any-attention": st.builds(
        _attention, st.tuples(WIDTHS, WIDTHS), _FEW, st.booleans(), st.none() | _SIDES
    ),
    "any-conv": st.builds(_conv, st.tuples(WIDTHS, WIDTHS, _FEW), _FEW, _FEW, _FEW, _SIDES),
    "any-depthwise": st.builds(
        _conv, st.tuples(_FEW, st.just(1), WIDTHS), WIDTHS, _FEW, _FEW, _SIDES
    ),
    "any-crf": st.builds(_crf, _one_of("loss", "marginals", "decode"), WIDTHS),
    "any-crf_nbest": st.builds(_crf_nbest, st.integers(1, 5), WIDTHS),
    "any-ctc_loss": st.builds(_ctc_loss, WIDTHS, st.integers(0, 40)),
    "any-beam": st.builds(_search, _one_of(_beam_search, _stream), WIDTHS, st.integers(1, 9)),
    "any-pool": st.builds(_pool, _one_of(*sequence.POOLS), WIDTHS),
    "any-softmax": st.builds(_softmax, WIDTHS),
    "any-take": st.builds(
        _take, st.tuples(WIDTHS, WIDTHS), st.integers(-2, 1), _one_of("raise", "clip", "wrap")
    ),
    "any-dot": st.builds(_stored_as, _FORMATS, _FORMATS, WIDTHS, _FORMATS),
}
