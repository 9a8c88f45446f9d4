"""Train a classic feature-based CRF tagger: sparse features times weights are its emissions.

python examples/sparse_crf.py TRAIN TEST [--compare]
"""

import sys
import tempfile
import time
import warnings

import numpy as np
import torch
from command import read_command_line
from corpus import (
    Sentence,
    Vocabulary,
    marks_entities,
    score,
    shape,
    summary,
)
from tqdm import trange

import nopad
from nopad import Ragged, nn

LEARNING_RATE, BATCH = 0.1, 32


def describe(words: list[str]) -> list[tuple[str, ...]]:
    lows = ["", "", *(word.lower() for word in words), "", ""]
    shapes = ["", *map(shape, words), ""]
    return [
        (
            "bias",
            *lows[at : at + 5],
            *shapes[at : at + 3],
            *(word[-size:] for size in (1, 2, 3, 4)),
            *(word[:size] for size in (1, 2, 3)),
            f"{lows[at + 1]} {word}",
            f"{word} {lows[at + 3]}",
        )
        for at, word in enumerate(lows[2:-2])
    ]


def emissions(words: Ragged, weights: torch.Tensor) -> Ragged:
    """Multiply the words' features, as a CSR matrix of ones, by the weights."""
    rows, per_row = words.values.shape
    columns = torch.from_numpy(words.values).flatten()
    features = torch.sparse_csr_tensor(
        per_row * torch.arange(rows + 1), columns, torch.ones(len(columns)), (rows, len(weights))
    )
    # With a row-sparse gradient, a step costs as much as its features, however many others exist.
    return words.with_values(nopad.dot(features, weights, sparse_grad=True))


def run_nopad(train: list[Sentence], test: list[Sentence], epochs: int) -> list[list[str]]:
    vocabulary = Vocabulary(train, describe)
    words, tags, names = (
        vocabulary.encode_words(train),
        vocabulary.encode_tags(train),
        vocabulary.tags,
    )
    torch.manual_seed(0)
    weights = torch.zeros(vocabulary.size, len(names), requires_grad=True)
    constraints = nopad.crf_constraints(names) if marks_entities(names) else None
    crf = nn.CRF(len(names), constraints=constraints)
    optimiser = torch.optim.Adagrad([weights, *crf.parameters()], LEARNING_RATE)
    shuffler = np.random.default_rng(0)
    for _ in trange(epochs, desc="epochs", leave=False, disable=None):
        for batch in np.split(shuffler.permutation(len(train)), range(BATCH, len(train), BATCH)):
            optimiser.zero_grad()
            (-crf(emissions(words[batch], weights), tags[batch])).backward()
            optimiser.step()
    with torch.no_grad():
        return vocabulary.decode_tags(crf.decode(emissions(vocabulary.encode_words(test), weights)))


def run_crfsuite(train: list[Sentence], test: list[Sentence]) -> list[list[str]]:
    import pycrfsuite

    def features(sentence: Sentence) -> list[list[str]]:
        return [[f"{i}={value}" for i, value in enumerate(row)] for row in describe(sentence.words)]

    trainer = pycrfsuite.Trainer("lbfgs", {"c2": 0.1, "max_iterations": 100}, verbose=False)
    for sentence in train:
        trainer.append(features(sentence), sentence.tags)
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(f"{folder}/model")
        tagger = pycrfsuite.Tagger()
        with tagger.open(f"{folder}/model"):
            return [tagger.tag(features(sentence)) for sentence in test]


def main() -> None:
    args, train, test = read_command_line(
        __doc__, "a file of the same kind", "python-crfsuite", "pycrfsuite"
    )

    print(f"Training on {summary(train)}", file=sys.stderr)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")  # torch's
    runs = {f"nopad, {args.epochs} epochs of Adagrad": lambda: run_nopad(train, test, args.epochs)}
    if args.compare:
        runs["python-crfsuite, 100 steps of L-BFGS"] = lambda: run_crfsuite(train, test)
    for name, run in runs.items():
        began = time.perf_counter()
        predicted = run()
        print(f"{name}: {time.perf_counter() - began:.1f} s, {score(test, predicted)}", flush=True)


if __name__ == "__main__":
    main()
