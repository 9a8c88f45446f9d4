"""From CTC scores to text, beside flashlight and pyctcdecode. Language and speech are made up."""

import string
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import decoders
from benchmarks.contest import Contest, row
from nopad.compat.pyctcdecode import build_ctcdecoder
from nopad.decoding import error_rate

LABELS = ["", " ", *string.ascii_lowercase]
WORDS, FOLLOWERS = 5000, 10


def _language(rng):
    """Words by falling frequency, their probabilities, and the likely followers of each."""
    spellings = ("".join(rng.choice(LABELS[2:], rng.integers(2, 9))) for _ in range(2 * WORDS))
    words, shares = [*dict.fromkeys(spellings)][:WORDS], 1 / np.arange(10, WORDS + 10)
    shares /= shares.sum()
    return words, shares, rng.choice(WORDS, (WORDS, FOLLOWERS), p=shares)


def _arpa(words, shares, followers):
    unigrams = ["-6\t<unk>\t0", "-99\t<s>\t0", "-1.3\t</s>\t0"]
    unigrams += [f"{p:.4f}\t{word}\t-0.3" for word, p in zip(words, np.log10(shares), strict=True)]
    bigrams = [f"-1.3\t{words[i]} {words[j]}" for i in range(WORDS) for j in {*followers[i]}]
    counts = f"ngram 1={len(unigrams)}", f"ngram 2={len(bigrams)}"
    lines = "\\data\\", *counts, "\n\\1-grams:", *unigrams, "\n\\2-grams:", *bigrams, "\n\\end\\\n"
    return "\n".join(lines)


def _sentence(rng, words, shares, followers):
    ids = rng.choice(WORDS, rng.integers(10, 30), p=shares)
    for at in np.flatnonzero(rng.random(len(ids) - 1) < 0.5):
        ids[at + 1] = rng.choice(followers[ids[at]])
    return " ".join(words[at] for at in ids)


def _speech(rng, text):
    """Like a trained model's scores: a spike for each letter, of which some have a close rival."""
    spikes = rng.integers(2, 6, len(text)).cumsum()
    path = np.zeros(spikes[-1] + 5, int)
    path[spikes] = [LABELS.index(letter) for letter in text]
    logits = rng.standard_normal((len(path), len(LABELS)), np.float32)
    logits[np.arange(len(path)), path] += 11
    unsure = spikes[rng.random(len(spikes)) < 0.25]
    logits[unsure, rng.integers(0, len(LABELS), len(unsure))] = rng.normal(8.5, 2, len(unsure))
    return logits


def decode(rng, count, beam, *, has_model=True, hotwords=0, with_peer=True):
    language = _language(rng)
    texts = [_sentence(rng, *language) for _ in range(count)]
    logits = [_speech(rng, text) for text in texts]
    favoured = language[0][1000 : 1000 + hotwords]
    with tempfile.TemporaryDirectory() as folder:
        (arpa := Path(folder, "model.arpa")).write_text(_arpa(*language))
        model = str(arpa) if has_model else None
        search = decoders.Search(LABELS, logits, beam, model, favoured, tokens=2)
        ours, peers = decoders.ours(search), decoders.peers(search) if with_peer else {}
    # Without pyctcdecode, whose search is the same, ours must at least do as well as the best path.
    best_path = partial(build_ctcdecoder(LABELS).decode_batch, None, logits, 1, token_min_logp=0)
    expected = peers.get("pyctcdecode", best_path)()

    def added_word_error(got, expected):
        return error_rate(got, texts).rate - error_rate(expected, texts).rate

    return Contest(ours, expected, peers, tolerance=0.01, judge=added_word_error)


ROWS = {
    "decode-plain": row(2, decode, 64, 16, has_model=False),
    "decode-model": row(2, decode, 64, 16),
    "decode-model-100": row(2, decode, 64, 100),
    "decode-hotwords": row(150, decode, 64, 16, hotwords=300),
}
