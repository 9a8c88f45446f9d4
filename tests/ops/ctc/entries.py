from functools import partial

import nopad
from nopad import Ragged
from tests.ops.ctc import reference
from tests.table import Operator

CLASSES = 11


def random_logits(rng, lengths, classes=CLASSES):
    return Ragged.from_lengths(rng.normal(size=(sum(lengths), classes)), lengths)


def random_labels(rng, lengths, classes=CLASSES, blank=0):
    labels = rng.integers(0, classes - 1, sum(lengths))
    return Ragged.from_lengths(labels + (labels >= blank), lengths)


def labelled(rng, lengths, blank=0):
    halves = [length // 2 for length in lengths]
    return random_logits(rng, lengths), random_labels(rng, halves, blank=blank)


def bad_logits(logits, *rest):
    yield (logits.values, *rest), TypeError, "logits must be a Ragged"
    yield (logits.with_values(logits.values[:, 0]), *rest), ValueError, "logits has shape"
    yield (logits.with_values(logits.values.astype(int)), *rest), TypeError, "logits must be float"
    yield (logits.with_values(logits.values[:, :0]), *rest), IndexError, "has 0 classes"


def bad_labelled(logits, labels, blank=0):
    def with_label(label):
        values = labels.values.copy()
        values[2] = label
        return logits, labels.with_values(values)

    yield from bad_logits(logits, labels)
    yield with_label(CLASSES), IndexError, "label 1 of sequence 2 is 11"
    yield with_label(-1), IndexError, "label 1 of sequence 2 is -1"
    yield with_label(blank), ValueError, "label 1 of sequence 2 .* the blank"
    yield (logits, labels[1:]), ValueError, "7 sequences, but labels has 6"
    yield (logits, labels.with_values(labels.values / 2)), TypeError, "labels must hold integers"


ENTRIES = [
    Operator(
        "ctc_loss",
        nopad.ctc_loss,
        reference.ctc_loss,
        labelled,
        bad_labelled,
        smooth_reference=reference.short_ctc_loss,
    ),
    Operator(
        "ctc_loss-unnormalized",
        partial(nopad.ctc_loss, blank=4, normalize=False),
        partial(reference.ctc_loss, blank=4, normalize=False),
        partial(labelled, blank=4),
        partial(bad_labelled, blank=4),
        smooth_reference=partial(reference.short_ctc_loss, blank=4, normalize=False),
    ),
    Operator(
        "ctc_align",
        nopad.ctc_align,
        reference.ctc_align,
        labelled,
        bad_labelled,
        differentiable=False,
    ),
    Operator(
        "ctc_greedy_decode",
        nopad.ctc_greedy_decode,
        reference.greedy_decode,
        lambda rng, lengths: (random_logits(rng, lengths),),
        bad_logits,
        differentiable=False,
    ),
]
