import gzip
import re
import sys

import pytest
import torch

from nopad.cli import main
from nopad.cli.demo import lexicon, training
from nopad.cli.demo.models import Pronouncer, TorchPronouncer
from nopad.cli.demo.training import Corpus

TEXT = "READ  R IY D\nREAD(2)  R EH D\nCAFÉ  K AE F EY\n"


def _invented(rng, count):
    """Words of a language in which each letter has one sound, and x has two."""
    sounds = {"a": "AA", "b": "B", "c": "K", "d": "D", "x": "K S"}
    words = {"".join(rng.choice(list(sounds), rng.integers(2, 7))) for _ in range(count)}
    return [f"{word}  {' '.join(sounds[letter] for letter in word)}\n" for word in sorted(words)]


def test_demo_learns_and_reports(rng, tmp_path, capsys):
    lines = rng.permutation(_invented(rng, 1200)).tolist()
    (tmp_path / "train.txt").write_text("".join(lines[50:]))
    (tmp_path / "test.txt.gz").write_bytes(gzip.compress("".join(lines[:50]).encode()))
    assert main(["demo", "--data", str(tmp_path), "--epochs", "12", "--compare"]) == 0
    printed, progress = capsys.readouterr()
    assert "Epoch" not in progress
    assert float(printed.split("word error: ")[1].partition("%")[0]) < 10
    assert "An epoch at that pace" in printed


def test_away_from_a_terminal_progress_takes_a_few_lines(rng, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training, "_BATCH", 2)
    for name in ("train.txt", "test.txt"):
        (tmp_path / name).write_text("".join(_invented(rng, 60)))
    assert main(["demo", "--data", str(tmp_path)]) == 0
    progress = [line for line in capsys.readouterr().err.splitlines() if "Epoch" in line]
    assert len(progress) == 4
    assert all(re.fullmatch(r"Epoch 1/1: \d+%, loss [\d.]+", line) for line in progress)


def test_training_follows_torch_step_by_step(rng, tmp_path):
    (tmp_path / "words").write_text("".join(_invented(rng, 60)))
    corpus = Corpus(lexicon.read(tmp_path / "words"), torch.device("cpu"))
    sizes = corpus.symbols, len(corpus.classes)
    ours, theirs = models = Pronouncer(*sizes).double(), TorchPronouncer(*sizes).double()
    ours.load_state_dict(theirs.state_dict())
    optimisers = [torch.optim.SGD(model.parameters(), 0.05) for model in models]
    for seed in range(3):
        batch = next(corpus.batches(seed))
        losses = [model(*batch) for model in models]
        torch.testing.assert_close(*losses)
        for loss, optimiser in zip(losses, optimisers, strict=True):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_cmu_dictionary_is_found_and_split_by_word():
    train, test = lexicon.split_cmu_dictionary()
    assert len(train) > 100_000
    assert len(test) > 5_000
    assert not train.keys() & test.keys()
    assert "pocketsphinx" not in sys.modules


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "neither train.txt nor train.txt.gz"),
        (b"", "holds no words"),
        (b"A  AH\nB\n", "line 2: 'B' has no phonemes"),
        (TEXT.replace("  ", ",").encode(), "line 1: 'READ,R' looks like CSV"),
        (TEXT.replace("  ", ";").encode(), "line 1: 'READ;R' looks like CSV"),
        (b'\n"READ"\t"R IY D"\n', "line 2: '\"READ\"' looks like CSV"),
        (TEXT.encode("latin-1"), "not UTF-8 text (line 3)"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "gzip data is truncated"),
        (TEXT.encode("utf-16"), "not UTF-8 text (line 1). Save it as UTF-8"),
        (2 * TEXT.encode("utf-8-sig"), "line 4 starts with a byte-order mark"),
    ],
)
def test_bad_data_gives_one_line(data, message, tmp_path, capsys):
    if data is not None:
        (tmp_path / "train.txt").write_bytes(data)
    assert main(["demo", "--data", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_missing_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pocketsphinx", None)
    assert main(["demo"]) == 1
    assert "'demo' extra" in capsys.readouterr().err
