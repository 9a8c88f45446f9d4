"""Recognise strings of spoken digits with a BiLSTM and CTC, then find when each was said.

With --transducer, train a streaming transducer instead, and let it listen a chunk at a time.

RECORDINGS is a folder or a .tar.gz of the Free Spoken Digit Dataset (Zohar Jackson and
contributors, CC BY-SA 4.0): 8 kHz mono 16-bit files named DIGIT_SPEAKER_TAKE.wav. Takes 0 to 4 are
held out. Recordings are joined at random, and labelled with their digits but no times.
"""

import argparse
import io
import os
import re
import sys
import tarfile
import wave
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import nopad
from nopad import Ragged

RATE, WINDOW, HOP, BANDS = 8000, 256, 80, 32
STACK = 3  # spectra per frame, which makes a frame 30 ms
BLANK = 10
BATCH = 16
STRIDE, CHUNK = 4, 8  # frames in a step of the transducer, and that it hears at a time
MOST_PER_STEP = 2  # digits: without a limit, a poor transducer might never move on


def wav_files(source):
    if source.is_dir():
        yield from ((path.name, path.read_bytes()) for path in source.rglob("*.wav"))
    else:
        with tarfile.open(source) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                yield Path(member.name).name, archive.extractfile(member).read()


def read_samples(name, data):
    try:
        with wave.open(io.BytesIO(data)) as sound:
            if sound.getparams()[:3] != (1, 2, RATE):
                raise wave.Error("it must be 8 kHz, mono and 16-bit")
            return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 2**15
    except (wave.Error, EOFError, ValueError) as error:
        raise ValueError(f"{name}: {str(error) or 'it is cut short'}") from None


def mel_filters():
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
    centres = np.linspace(0, mels[-1], BANDS + 2)[1:-1]
    return np.maximum(0, 1 - abs(mels[:, None] - centres) / centres[0])


def features(samples, filters):
    """Log-mel spectra, relative to the loudest, as `(frames, STACK * BANDS)`."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, WINDOW), WINDOW)[::HOP]
    energy = abs(np.fft.rfft(windows * np.hanning(WINDOW))) ** 2 @ filters
    spectra = np.log(energy / (energy.max() + 1e-12) + 1e-6) / 3 + 3
    whole = len(spectra) - len(spectra) % STACK
    return torch.tensor(spectra[:whole].reshape(-1, STACK * BANDS), dtype=torch.float32)


def load(source):
    """Return the training and the test recordings, each as `(features, digit)`."""
    train, test, filters = [], [], mel_filters()
    for name, data in sorted(wav_files(source)):
        if match := re.fullmatch(r"(\d)_.+_(\d+)\.wav", name):
            recording = features(read_samples(name, data), filters), int(match[1])
            (test if int(match[2]) < 5 else train).append(recording)
    if not train or not test:
        raise ValueError("it needs DIGIT_SPEAKER_TAKE.wav files, with takes below 5 and from 5 up")
    return train, test


def utterances(recordings, rng):
    """Shuffle the recordings and join them, about four at a time."""
    order = rng.permutation(len(recordings))
    ends = np.cumsum(rng.integers(2, 7, len(order)))
    groups = [[recordings[i] for i in group] for group in np.split(order, ends[ends < len(order)])]
    frames = Ragged.from_list(torch.cat([sound for sound, _ in group]) for group in groups)
    return frames, Ragged.from_list([digit for _, digit in group] for group in groups)


class Recogniser(torch.nn.Module):
    epochs, rate = 15, 5e-3

    def __init__(self, hidden=96):
        super().__init__()
        self.lstm = nopad.nn.LSTM(STACK * BANDS, hidden, num_layers=2, bidirectional=True)
        self.output = torch.nn.Linear(2 * hidden, BLANK + 1)

    def forward(self, frames):
        states, _ = self.lstm(frames)
        return self.output(states)

    def losses(self, frames, digits):
        return nopad.ctc_loss(self(frames), digits, blank=BLANK)


class Transducer(torch.nn.Module):
    """Its encoder reads only forwards, and its predictor only the digits so far."""

    epochs, rate = 30, 3e-3

    def __init__(self, hidden=128, width=96):
        super().__init__()
        self.lower = nopad.nn.LSTM(STACK * BANDS, hidden)
        self.merge = torch.nn.Conv1d(hidden, hidden, STRIDE)
        self.upper = nopad.nn.LSTM(hidden, width)
        self.norm = torch.nn.LayerNorm(width)
        self.embedding = nopad.nn.Embedding(BLANK + 1, 16)
        self.predictor = nopad.nn.GRU(16, width)
        self.output = torch.nn.Linear(width, BLANK + 1)
        self.output.bias.data[BLANK] = 3  # or it would learn to guess a digit before hearing it

    def encode(self, frames, state=(None, None)):
        """A step for every STRIDE frames, and the state from which to go on."""
        states, lower = self.lower(frames - 1, state[0])
        filters = self.merge.weight, self.merge.bias
        merged = nopad.sequence_conv(states, *filters, stride=STRIDE, padding=(0, STRIDE - 1))
        states, upper = self.upper(merged, state[1])
        return self.norm(states), (lower, upper)

    def predict(self, digits, state=None):
        return self.predictor(self.embedding(digits), state)

    def losses(self, frames, digits):
        blanks = Ragged.from_list([[BLANK]] * len(digits))  # each stands for the empty prefix
        prefixes = nopad.sequence_concat([blanks, digits])
        predicted, _ = self.predict(prefixes.with_values(torch.as_tensor(prefixes.values)))
        joiner = self.output.weight, self.output.bias
        return nopad.transducer_loss(
            self.encode(frames)[0], predicted, digits, *joiner, blank=BLANK
        )

    @torch.no_grad()
    def listen(self, chunks):
        """After each chunk of frames, yield the digits that it brought. They are final."""
        heard, (predicted, said) = (None, None), self.predict(torch.tensor([BLANK]))
        for chunk in chunks:
            (encoded, heard), digits = self.encode(Ragged.from_list([chunk]), heard), []
            for step in encoded.values:
                for _ in range(MOST_PER_STEP):
                    best = self.output((step + predicted).tanh()).argmax(1)
                    if best == BLANK:
                        break
                    digits.append(int(best))
                    predicted, said = self.predict(best, said)
            yield digits


def fit(model, recordings, epochs, rng):
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in (progress := tqdm(range(epochs), unit="epoch", disable=None)):
        optimiser.param_groups[0]["lr"] = model.rate * min(1, 2 * (1 - epoch / epochs))
        frames, digits = utterances(recordings, rng)
        for first in range(0, len(frames), BATCH):
            batch = slice(first, first + BATCH)
            loss = model.losses(frames[batch], digits[batch]).mean()
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
            optimiser.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")
        if progress.disable:  # there is no terminal
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}", file=sys.stderr)


def draw(path, frames, logits, digits, spans):
    from matplotlib.figure import Figure

    step = STACK * HOP / RATE
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    extent = 0, len(frames) * step, 0, BANDS
    above.imshow(frames.reshape(-1, BANDS).T, "Greys", origin="lower", aspect="auto", extent=extent)
    above.set(ylabel="mel band")
    probabilities, edges = logits.softmax(-1), step * np.arange(len(frames) + 1)
    below.stairs(probabilities[:, BLANK], edges, baseline=None, color="silver", label="blank")
    for digit in sorted(set(digits)):
        below.stairs(probabilities[:, digit], edges, fill=True, color=f"C{digit}")
    for digit, (start, end) in zip(digits, step * np.array(spans), strict=True):
        above.axvspan(start, end, color=f"C{digit}", alpha=0.4)
        above.text((start + end) / 2, BANDS + 1, digit, color=f"C{digit}", ha="center", size=14)
    below.set(xlabel="seconds", ylabel="probability")
    below.legend(loc="center right", frameon=False)
    with path.open("xb") as file:
        figure.savefig(file, format="png", dpi=110)


def print_errors(name, heard, digits):
    errors, count = int(nopad.edit_distance(heard, digits).sum()), len(digits.values)
    print(f"{name}: {errors} errors in {count} digits ({errors / count:.1%})")


def try_ctc(model, frames, digits, picture):
    with torch.no_grad():
        logits = model(frames)
    greedy = nopad.ctc_greedy_decode(logits, blank=BLANK)
    beam = Ragged.from_list(best.labels for (best,) in nopad.ctc_beam_search(logits, blank=BLANK))
    print_errors("greedy", greedy, digits)
    print_errors("beam search", beam, digits)

    aligned, i = nopad.ctc_align(logits, digits, blank=BLANK), digits.lengths.argmax()
    said, spans = digits[i].tolist(), aligned.spans[i].tolist()
    for digit, (start, _), confidence in zip(said, spans, aligned.confidences[i], strict=True):
        print(f"{digit} at {start * STACK * HOP / RATE:.2f} s, confidence {confidence:.2f}")
    if picture:
        draw(picture, frames[i], logits[i], said, spans)


def try_transducer(model, frames, digits):
    by_chunk = [list(model.listen(sound.split(CHUNK))) for sound in frames]
    heard = Ragged.from_list(np.array([*chain(*chunks)], np.int64) for chunks in by_chunk)
    print_errors("streaming", heard, digits)

    i = digits.lengths.argmax()
    print("said:", *digits[i].tolist())
    for count, found in enumerate(by_chunk[i], 1):
        if found:
            print(f"heard by {count * CHUNK * STACK * HOP / RATE:.2f} s:", *found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, metavar="RECORDINGS")
    parser.add_argument("--epochs", type=int, help="by default 15, or 30 for the transducer")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--transducer", action="store_true", help="in place of CTC")
    choice.add_argument(
        "--picture", type=Path, help="a new PNG of one alignment (needs matplotlib)"
    )
    args = parser.parse_args()
    if args.picture and (os.path.lexists(args.picture) or not args.picture.parent.is_dir()):
        parser.error(f"--picture must be a new file in a folder that exists, not {args.picture}")
    if args.picture and not find_spec("matplotlib"):  # found out now, not after training
        parser.error("--picture needs matplotlib. Install it, or leave the option out.")
    try:
        train, test = load(args.recordings)
    except (OSError, EOFError, ValueError, tarfile.TarError) as error:
        sys.exit(f"Cannot read {args.recordings}: {error}")

    torch.manual_seed(0)
    model = Transducer() if args.transducer else Recogniser()
    fit(
        model, train, model.epochs if args.epochs is None else args.epochs, np.random.default_rng(0)
    )

    frames, digits = utterances(test, np.random.default_rng(1))
    if args.transducer:
        try_transducer(model, frames, digits)
    else:
        try_ctc(model, frames, digits, args.picture)


if __name__ == "__main__":
    main()
