"""Training, scoring and timing of the pronouncing model."""

import itertools
import math
import sys
import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from tqdm import tqdm

import nopad
from nopad import Ragged
from nopad.cli.demo.lexicon import Lexicon
from nopad.cli.demo.models import Pronouncer, TorchPronouncer
from nopad.extras import require

_BATCH, _PEAK_RATE, _GRADIENT_CLIP = 128, 6e-3, 2.0
_FRAMES_PER_LETTER = 2  # "x" alone is K S, and CTC emits one phoneme a frame at most
_COMPARED_BATCHES, _EXAMPLES = 100, 8
_PROGRESS_LINES = 5  # in all, where no terminal can show a bar

Batch = tuple[Ragged, Ragged]


class Corpus:
    """The training set as numbers. Letter 0 is any unseen one, and class 0 the CTC blank."""

    def __init__(self, lexicon: Lexicon, device: torch.device) -> None:
        self.device = device
        self.letters = {letter: i for i, letter in enumerate(sorted(set("".join(lexicon))), 1)}
        entries = [(word, sounds) for word, variants in lexicon.items() for sounds in variants]
        self.classes = ["", *sorted({sound for _, sounds in entries for sound in sounds})]
        class_of = {sound: i for i, sound in enumerate(self.classes)}
        self.symbols = _FRAMES_PER_LETTER * (len(self.letters) + 1)
        self.frames = self.spell([word for word, _ in entries])
        self.phonemes = Ragged.from_lengths(
            np.array([class_of[sound] for _, sounds in entries for sound in sounds]),
            [len(sounds) for _, sounds in entries],
        )
        self.batch_count = math.ceil(len(entries) / _BATCH)

    def spell(self, words: list[str]) -> Ragged:
        """Each letter becomes a few frames, each with an embedding of its own."""
        letters = np.array([self.letters.get(letter, 0) for letter in "".join(words)])
        frames = letters[:, None] * _FRAMES_PER_LETTER + np.arange(_FRAMES_PER_LETTER)
        return Ragged.from_lengths(frames.ravel(), [_FRAMES_PER_LETTER * len(w) for w in words])

    def batches(self, seed: int) -> Iterator[Batch]:
        order = np.random.default_rng(seed).permutation(len(self.frames))
        for chosen in np.array_split(order, self.batch_count):
            yield self.frames[chosen].to(self.device), self.phonemes[chosen].to(self.device)


class Trainer:
    def __init__(self, kind: type[torch.nn.Module], corpus: Corpus, steps: int) -> None:
        torch.manual_seed(0)
        self.model = kind(corpus.symbols, len(corpus.classes)).to(corpus.device)
        self.optimiser = torch.optim.Adam(self.model.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimiser, _PEAK_RATE, max(steps, 4)
        )

    def step(self, batch: Batch) -> float:
        self.optimiser.zero_grad()
        loss = self.model(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), _GRADIENT_CLIP, foreach=True)
        self.optimiser.step()
        self.schedule.step()
        return loss.item()

    def time(self, batches: Iterable[Batch]) -> float:
        start = time.perf_counter()
        for batch in batches:
            self.step(batch)
        return time.perf_counter() - start


def train_and_report(
    train: Lexicon, test: Lexicon, epochs: int, compare: bool, device: torch.device
) -> None:
    corpus = Corpus(train, device)
    print(f"Learning from {len(corpus.frames):,} pronunciations; {len(test):,} words are held out.")
    print("Loading the kernels; the first run on a machine compiles them.", flush=True)
    Trainer(Pronouncer, corpus, 1).step(next(corpus.batches(0)))

    trainer = Trainer(Pronouncer, corpus, epochs * corpus.batch_count)
    batches_per_line = math.ceil(epochs * corpus.batch_count / _PROGRESS_LINES)
    for epoch in range(1, epochs + 1):
        name, losses, start = f"Epoch {epoch}/{epochs}", [], time.perf_counter()
        with tqdm(
            corpus.batches(epoch), name, corpus.batch_count, leave=False, disable=None
        ) as bar:
            for done, batch in enumerate(bar, 1):
                losses.append(trainer.step(batch))
                recent = f"loss {np.mean(losses[-20:]):.2f}"
                bar.set_postfix_str(recent, refresh=False)
                if bar.disable and done % batches_per_line == 0 and done < corpus.batch_count:
                    print(f"{name}: {done / corpus.batch_count:.0%}, {recent}", file=sys.stderr)
        print(
            f"{name}: loss {np.mean(losses):.2f}, {time.perf_counter() - start:.1f} s", flush=True
        )

    assert isinstance(trainer.model, Pronouncer)
    _report(test, _pronounce(trainer.model, corpus, list(test)))
    if compare:
        _compare(corpus)


def usable_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["cpu", "cuda", *gpus] if gpus and torch.cuda.is_available() else ["cpu"]
    if name not in usable:
        raise ValueError(
            f"there is no device {name!r} to run on. With torch {torch.__version__} on this "
            f"machine, --device may be: {', '.join(usable)}."
        )
    if name != "cpu":
        require("triton", extra="gpu", purpose="the demo on a GPU")
    return torch.device(name)


@torch.no_grad()
def _pronounce(model: Pronouncer, corpus: Corpus, words: list[str]) -> dict[str, tuple[str, ...]]:
    guesses: list[tuple[str, ...]] = []
    for first in range(0, len(words), 8 * _BATCH):
        frames = corpus.spell(words[first : first + 8 * _BATCH]).to(corpus.device)
        decoded = nopad.ctc_greedy_decode(model.logits(frames)).to("cpu")
        guesses += [tuple(corpus.classes[i] for i in labels.tolist()) for labels in decoded]
    return dict(zip(words, guesses, strict=True))


def _report(test: Lexicon, guesses: dict[str, tuple[str, ...]]) -> None:
    wrong = {word for word, guess in guesses.items() if guess not in test[word]}
    print(
        f"\nHeld-out word error: {len(wrong) / len(test):.1%} ({len(wrong):,} of {len(test):,})\n"
    )
    stride = math.ceil(len(test) / _EXAMPLES)
    for word in list(test)[stride // 2 :: stride]:
        correction = f"(dictionary: {' '.join(test[word][0])})" if word in wrong else ""
        print(f"  {word:18} {' '.join(guesses[word]):34} {correction}".rstrip())


def _compare(corpus: Corpus) -> None:
    batches = list(itertools.islice(corpus.batches(0), _COMPARED_BATCHES))
    print(f"\nTiming the same {len(batches)} training steps on both kinds of layers.", flush=True)
    trainers = [Trainer(kind, corpus, len(batches) + 1) for kind in (Pronouncer, TorchPronouncer)]
    for trainer in trainers:
        trainer.step(batches[0])
    # In turns, so that a busy moment on the machine slows both.
    turns = [[t.time(batches[i : i + 10]) for t in trainers] for i in range(0, len(batches), 10)]
    ours, theirs = np.sum(turns, axis=0) * corpus.batch_count / len(batches)
    print(f"An epoch at that pace: nopad {ours:.1f} s, torch {theirs:.1f} s, {theirs / ours:.1f}x.")
