"""Ctrl-C, work that cannot fit in memory, and what is compiled."""

import sys

import pytest

import nopad
from nopad.cpu.compiler.units import units
from nopad.tensors import limits
from tests.ops.ctc.entries import random_labels, random_logits
from tests.table import as_torch, assert_same_bits


def gradient(logits, labels):
    logits = as_torch(logits, "float64")
    nopad.ctc_loss(logits, labels).sum().backward()
    return logits.values.grad


def streamed(logits, _, beam=16):
    stream = nopad.CTCStream(beam=beam)
    stream.feed(logits.values)
    return stream.hypotheses()[0].labels


PASSES = {
    "loss": nopad.ctc_loss,
    "gradient": gradient,
    "align": lambda logits, labels: nopad.ctc_align(logits, labels).path,
    "distance": lambda _, labels: nopad.edit_distance(labels, labels),
    "beam": lambda logits, _: nopad.ctc_beam_search(logits)[0][0].labels,
    "stream": streamed,
}


@pytest.mark.parametrize("name", PASSES)
def test_one_long_sequence_hears_ctrl_c_throughout(name, rng, polls):
    batch = random_logits(rng, [4000]), random_labels(rng, [2000])
    expected = PASSES[name](*batch)
    assert len(polls) >= 30
    polls[:] = [KeyboardInterrupt()]
    with pytest.raises(KeyboardInterrupt):
        PASSES[name](*batch)
    assert polls == []
    assert_same_bits(PASSES[name](*batch), expected)


def test_no_wait_is_long_when_a_few_sequences_hold_most_of_the_work(rng, polls, use_threads):
    use_threads(1)
    labels = random_labels(rng, [0] * 1000 + [6400] * 5)
    nopad.edit_distance(labels, labels)
    assert len(polls) >= 5 * 6400 // 64


@pytest.mark.parametrize("name", ["gradient", "align", "beam", "stream"])
def test_what_cannot_fit_is_refused_before_any_work(name, rng, polls, monkeypatch):
    batch = random_logits(rng, [100_000], 3), random_labels(rng, [40_000], 3)
    monkeypatch.setattr(limits, "_memory_limit", lambda: 20 << 20)
    options = {"beam": 2000} if name == "stream" else {}
    with pytest.raises(MemoryError):
        PASSES[name](*batch, **options)
    assert polls == []


def test_a_stream_whose_parts_fit_only_singly_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "_memory_limit", lambda: 20 << 20)
    with pytest.raises(MemoryError):
        nopad.CTCStream(beam=120_000)


WIDE_BEAM = """
import numpy as np, nopad
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10
def search(frames, beam):
    nopad.ctc_beam_search(nopad.Ragged.from_list([np.zeros((frames, 4))]), beam=beam)
search(10, 16)
before = peak()
try:
    search(100_000, 5_000_000)
except MemoryError:
    print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak memory")
def test_beam_that_cannot_fit_is_refused_before_memory_is_filled(run_python):
    assert int(run_python("-c", WIDE_BEAM)) < 200


@pytest.mark.parametrize("name", PASSES)
def test_a_small_call_compiles_all_that_a_large_one_needs(name, rng, treat_as_long):
    PASSES[name](random_logits(rng, [5, 3]), random_labels(rng, [2, 0]))
    before = {name: len(unit.versions) for name, unit in units.items() if ".ctc." in name}
    treat_as_long()
    PASSES[name](random_logits(rng, [3000, 0], 70), random_labels(rng, [300, 0], 70))
    assert {name: len(units[name].versions) for name in before} == before
