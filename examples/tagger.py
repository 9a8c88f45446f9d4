"""Train a BiLSTM-CRF tagger on CoNLL-U or column files, with no padding anywhere.

python examples/tagger.py TRAIN TEST [--compare] [--export FILE]
torchrun --nproc-per-node 2 examples/tagger.py TRAIN TEST
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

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
from torch import distributed
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from tqdm import tqdm

import nopad
from nopad import Ragged, nn

WIDTH, HIDDEN, DROPOUT, LEARNING_RATE, BATCH = 32, 128, 0.3, 3e-3, 32
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # from torchrun


def describe(words: list[str]) -> list[tuple[str, ...]]:
    lowered = [(word.lower(), word) for word in words]
    return [(low, low[-3:], low[-2:], low[:2], shape(word)) for low, word in lowered]


class Tagger(torch.nn.Module):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        tags = vocabulary.tags
        self.embed = nn.Embedding(vocabulary.size, WIDTH)
        self.lstm = nn.LSTM(len(vocabulary.columns) * WIDTH, HIDDEN, bidirectional=True)
        self.project = torch.nn.Linear(2 * HIDDEN, len(tags))
        self.drop = torch.nn.Dropout(DROPOUT)
        constraints = nopad.crf_constraints(tags) if marks_entities(tags) else None
        self.crf = nn.CRF(len(tags), constraints=constraints)

    def emissions(self, words: Ragged) -> Ragged:
        states, _ = self.lstm(self.drop(self.embed(words).flatten(2)))
        return self.project(self.drop(states))

    def forward(self, words: Ragged, tags: Ragged) -> torch.Tensor:
        return -self.crf(self.emissions(words), tags, reduction="mean")

    def predict(self, words: Ragged) -> Ragged:
        return self.crf.decode(self.emissions(words))


class PaddedTagger(torch.nn.Module):
    """The same model from torch and pytorch-crf, which has no constraints."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        import torchcrf

        super().__init__()
        self.embed = torch.nn.Embedding(vocabulary.size, WIDTH)
        self.lstm = torch.nn.LSTM(len(vocabulary.columns) * WIDTH, HIDDEN, bidirectional=True)
        self.project = torch.nn.Linear(2 * HIDDEN, len(vocabulary.tags))
        self.drop = torch.nn.Dropout(DROPOUT)
        self.crf = torchcrf.CRF(len(vocabulary.tags), batch_first=True)

    def emissions(self, words: Ragged) -> tuple[torch.Tensor, torch.Tensor]:
        ids = pack_padded_sequence(words.to_padded(), words.lengths, True, enforce_sorted=False)
        states, _ = self.lstm(ids._replace(data=self.drop(self.embed(ids.data).flatten(1))))
        scores = states._replace(data=self.project(self.drop(states.data)))
        padded, lengths = pad_packed_sequence(scores, batch_first=True)
        return padded, torch.arange(padded.shape[1]) < lengths[:, None]

    def forward(self, words: Ragged, tags: Ragged) -> torch.Tensor:
        emissions, mask = self.emissions(words)
        return -self.crf(emissions, tags.to_padded(), mask, reduction="mean")

    def predict(self, words: Ragged) -> list[list[int]]:
        return self.crf.decode(*self.emissions(words))


class Predictor(torch.nn.Module):
    """A tagger's `predict`, with the plain tensors that an ONNX file takes and gives."""

    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        self.tagger = tagger

    def forward(self, words: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self.tagger.predict(Ragged(words, offsets)).values


def export(model: Tagger, vocabulary: Vocabulary, file: Path) -> None:
    """Write one file, with the vocabulary as JSON in its metadata."""
    example = torch.zeros(5, len(vocabulary.columns), dtype=torch.int64), torch.tensor([0, 2, 5])
    program = torch.onnx.export(
        Predictor(model).eval(),
        example,
        output_names=["tags"],
        dynamic_shapes=({0: "rows"}, {0: "bounds"}),
        verbose=False,
    )
    features = [{"ids": ids, "unknown": unknown} for ids, unknown in vocabulary.columns]
    program.model.metadata_props.update(
        tags=json.dumps(vocabulary.tags), features=json.dumps(features)
    )
    data = program.model_proto.SerializeToString()
    with file.open("xb") as stream:  # a file may have come while the model trained
        stream.write(data)


def fit(
    name: str,
    kind: Any,
    vocabulary: Vocabulary,
    train: list[Sentence],
    test: list[Sentence],
    epochs: int,
) -> tuple[Any, float]:
    """Train and test a model, and return it with its median seconds per epoch."""
    words, tags = vocabulary.encode_words(train), vocabulary.encode_tags(train)
    test_words = vocabulary.encode_words(test).to("cpu")
    torch.manual_seed(RANK)
    model = kind(vocabulary)
    torch.nn.init.normal_(model.embed.weight, std=0.1)
    loss_of = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    shuffler, seconds = np.random.default_rng(0), []
    for epoch in range(1, epochs + 1):
        title, began = f"{name} epoch {epoch}", time.perf_counter()
        # All ranks get equally many sentences, or some would wait for the others forever.
        share = shuffler.permutation(len(train))[RANK::RANKS][: len(train) // RANKS]
        batches = np.split(share, range(BATCH, len(share), BATCH))
        model.train()
        for batch in tqdm(batches, title, leave=False, disable=True if RANK else None):
            optimiser.zero_grad()
            loss_of(words[batch].to("cpu"), tags[batch].to("cpu")).backward()
            optimiser.step()
        seconds.append(time.perf_counter() - began)
        if RANK == 0:
            model.eval()
            with torch.no_grad():
                parts = [test_words[at : at + 256] for at in range(0, len(test), 256)]
                found = [t for part in parts for t in vocabulary.decode_tags(model.predict(part))]
            print(f"{title}: {seconds[-1]:.1f} s, {score(test, found)}", flush=True)
    return model, float(np.median(seconds))


def main() -> None:
    args, train, test = read_command_line(
        __doc__,
        "a file of the same kind, scored after each epoch",
        "torch + pytorch-crf",
        "torchcrf",
        exports=True,
    )

    if RANK == 0:
        print(f"Training on {summary(train)}", file=sys.stderr)
    if RANKS > 1:
        distributed.init_process_group("gloo")
    # Features seen only once share an embedding, which so learns what unknown words are like.
    vocabulary = Vocabulary(train, describe, min_count=2)
    model, ours = fit("nopad", Tagger, vocabulary, train, test, args.epochs)
    if args.export and RANK == 0:
        export(model, vocabulary, args.export)
    if args.compare:
        _, theirs = fit("torch + pytorch-crf", PaddedTagger, vocabulary, train, test, args.epochs)
        if RANK == 0:
            print(f"median epoch: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.1f}x")
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
