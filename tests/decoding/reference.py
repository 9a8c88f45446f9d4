"""Decoding by listing every path, in float64, with a model that is a dict."""

import itertools
import math
from collections import defaultdict

import numpy as np
from scipy.special import log_softmax

# The log10 probability and the back-off.
NGRAMS = {
    "<unk>": (-2.5, 0),
    "<s>": (-99, -0.25),
    "</s>": (-1, 0),
    "a": (-0.75, -0.5),
    "b": (-1.25, -0.125),
    "ab": (-1.5, -0.375),
    "bab": (-1.75, 0),
    "<s> a": (-0.5, -0.25),
    "<s> ab": (-0.625, 0),
    "a b": (-0.25, -0.125),
    "b a": (-0.875, 0),
    "ab </s>": (-0.125, 0),
    "<s> a b": (-0.0625, 0),
    "a b a": (-0.375, 0),
}


def write_arpa(path):
    levels = [[key for key in NGRAMS if len(key.split()) == n] for n in (1, 2, 3)]
    lines = ["\\data\\", *(f"ngram {n}={len(keys)}" for n, keys in enumerate(levels, 1))]
    for n, keys in enumerate(levels, 1):
        lines += ["", f"\\{n}-grams:"]
        lines += [f"{NGRAMS[k][0]}\t{k}" + f"\t{NGRAMS[k][1]}" * (n < 3) for k in keys]
    path.write_text("\n".join([*lines, "", "\\end\\", ""]), "utf-8")
    return path


def log10_probability(words, as_sentence=True):
    def score(ngram):
        if " ".join(ngram) in NGRAMS:
            return NGRAMS[" ".join(ngram)][0]
        return NGRAMS.get(" ".join(ngram[:-1]), (0, 0))[1] + score(ngram[1:])

    words = [word if word in NGRAMS else "<unk>" for word in words]
    words = ["<s>", *words, "</s>"] if as_sentence else words
    return sum(score(words[max(0, at - 2) : at + 1]) for at in range(as_sentence, len(words)))


def acoustic_scores(logits, pieces):
    """Each text, and the log of the summed probability of its paths. A space parts words."""
    scores, totals = log_softmax(logits.astype(np.float64), 1).tolist(), defaultdict(float)
    for path in itertools.product(range(len(pieces)), repeat=len(logits)):
        text = " ".join("".join(pieces[label] for label, _ in itertools.groupby(path)).split())
        totals[text] += math.exp(sum(row[label] for row, label in zip(scores, path, strict=True)))
    return {text: math.log(total) for text, total in totals.items() if total}


def hotword_score(text, hotwords):
    return sum(
        weight
        for phrase, weight in hotwords.items()
        for at in range(len(text) + 1)
        if f" {text} ".startswith(f" {phrase} ", at)
    )


def spoken(frames, labels, sureness=8.0):
    """Logits that favour a label in each frame, where "_" is class 0."""
    return sureness * np.eye(len(labels))[[0 if it == "_" else labels.index(it) for it in frames]]


def heard(labels, steps):
    """Log-probabilities with step i at frame 2i, and a blank frame after each.

    A step is a label, which gets 0.99, or a dict to probabilities. The blank gets the rest.
    """
    frames = np.full((2 * len(steps), len(labels)), 1e-9)
    for at, step in enumerate(steps):
        for label, chance in (step if isinstance(step, dict) else {step: 0.99}).items():
            frames[2 * at, labels.index(label)] = chance
    frames[:, 0] = 1 - frames[:, 1:].sum(1)
    return np.log(frames)


def write_bigrams(path, words, likely=()):
    """Each word alone has log10 -2, and <unk> has -6. Neighbours in `likely` have -0.25."""
    pairs = dict.fromkeys(itertools.pairwise(["<s>", *likely, "</s>"]))
    ones = ["-6\t<unk>\t0", "-99\t<s>\t0", "-2\t</s>\t0", *(f"-2\t{word}\t0" for word in words)]
    twos = [f"-0.25\t{first} {second}" for first, second in pairs]
    lines = ["\\data\\", f"ngram 1={len(ones)}", f"ngram 2={len(twos)}", "", "\\1-grams:", *ones]
    path.write_text("\n".join([*lines, "", "\\2-grams:", *twos, "", "\\end\\", ""]), "utf-8")
    return path
