from functools import partial

import numpy as np

import nopad
from nopad import Ragged
from tests.ops.ctc.entries import CLASSES, random_labels
from tests.ops.transducer import reference
from tests.table import Operator

WIDTH = 5


def as_cells(values, frames, sizes):
    rows = np.repeat(np.array(sizes, int) + 1, np.array(frames, int))
    return Ragged(values, np.cumsum([0, *frames]), np.cumsum([0, *rows]))


def with_logits(rng, frames, sizes=None, classes=CLASSES, blank=0):
    sizes = [count // 2 for count in frames] if sizes is None else sizes
    cells = sum(count * (size + 1) for count, size in zip(frames, sizes, strict=True))
    logits = as_cells(rng.normal(size=(cells, classes)), frames, sizes)
    return logits, random_labels(rng, sizes, classes, blank)


def with_joiner(rng, frames, sizes=None, classes=CLASSES, width=WIDTH, blank=0):
    sizes = [count // 2 for count in frames] if sizes is None else sizes
    encoded, predicted = (
        Ragged.from_lengths(rng.normal(size=(sum(lengths), width)), lengths)
        for lengths in (frames, [size + 1 for size in sizes])
    )
    weight, bias = rng.normal(size=(classes, width)) / width**0.5, rng.normal(size=classes)
    return encoded, predicted, random_labels(rng, sizes, classes, blank), weight, bias


def _bad_targets(targets, owner, blank):
    def with_label(label):
        values = targets.values.copy()
        values[2] = label
        return targets.with_values(values)

    yield with_label(CLASSES), IndexError, f"label 1 of sequence 2 is 11, but {owner} has 11"
    yield with_label(-1), IndexError, "label 1 of sequence 2 is -1"
    yield with_label(blank), ValueError, "label 1 of sequence 2 .* the blank"
    yield targets[1:], ValueError, "has 7 .*, but targets has 6"
    yield targets[::-1], ValueError, "has 2 rows, but its 2 targets need 3"
    yield targets.with_values(targets.values / 2), TypeError, "targets must hold integers"


def bad_logits(logits, targets, blank=0):
    for bad, error, pattern in _bad_targets(targets, "logits", blank):
        yield (logits, bad), error, pattern
    yield (logits.values, targets), TypeError, "logits must be a Ragged"
    yield (logits.with_lod(logits.offsets), targets), ValueError, "one level, but needs two"
    yield (logits.with_values(logits.values[:, 0]), targets), ValueError, "logits has shape"


def bad_joiner(*args, blank=0):
    encoded, predicted, targets, weight = args[:4]

    def replace(at, value):
        return *args[:at], value, *args[at + 1 :]

    for bad, error, pattern in _bad_targets(targets, "weight", blank):
        yield replace(2, bad), error, pattern
    yield replace(0, encoded.values), TypeError, "encoded must be a Ragged"
    yield replace(0, encoded.with_values(encoded.values[:, :0])), ValueError, "no columns"
    yield replace(1, predicted[1:]), ValueError, "7 sequences, but predicted has 6"
    yield replace(1, predicted.with_values(predicted.values[:, 1:])), ValueError, "predicted has"
    yield replace(3, weight.T), ValueError, r"weight has shape \(5, 11\)"
    yield replace(3, None), TypeError, "weight is None"
    yield replace(4, np.zeros(3)), ValueError, "bias has shape"


def _entry(name, sample, bad, **options):
    function = name.partition("-")[0]
    plain = partial(getattr(reference, function), **options)
    smooth = partial(plain, for_many=reference.by_cells)
    call = partial(getattr(nopad, function), **options)
    return Operator(name, call, plain, sample, bad, smooth_reference=smooth)


ENTRIES = [
    _entry("rnnt_loss", partial(with_logits, blank=4), partial(bad_logits, blank=4), blank=4),
    _entry("transducer_loss", with_joiner, bad_joiner),
    _entry(
        "transducer_loss-relu",
        lambda rng, lengths: with_joiner(rng, lengths, blank=10)[:4],
        partial(bad_joiner, blank=10),
        blank=10,
        activation="relu",
    ),
]
