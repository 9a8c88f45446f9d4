"""Pronunciation dictionaries in the CMU format: on each line a word, then its phonemes."""

import re
import unicodedata
import zlib
from importlib.util import find_spec
from pathlib import Path

from nopad.cli.demo.entries import Entry, faults
from nopad.tensors.text import read_lines

Lexicon = dict[str, list[tuple[str, ...]]]
"""The pronunciations of each word."""

_COMMENT = re.compile(r"^\s*(;;;|#+(\s|$)).*|(?<=\S)\s+#.*")  # "#HASH-MARK" is a word
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in "read(2)"


def read(path: Path) -> Lexicon:
    lines = (unicodedata.normalize("NFC", _COMMENT.sub("", it)).strip() for it in read_lines(path))
    entries = [Entry(number, line, line.split()) for number, line in enumerate(lines, 1) if line]
    if not entries:
        raise ValueError(f"{path} holds no words.")
    for number, fault in faults(entries):
        raise ValueError(
            f"{path}, line {number}: {fault}. Each line must hold only a word and then its "
            "phonemes, with spaces or tabs between. Start any other text with '# '."
        )
    lexicon: Lexicon = {}
    for _, _, (word, *phonemes) in entries:
        lexicon.setdefault(_VARIANT.sub("", word).lower(), []).append(tuple(phonemes))
    return lexicon


def read_split(folder: Path) -> tuple[Lexicon, Lexicon]:
    return read(_find(folder, "train")), read(_find(folder, "test"))


def split_cmu_dictionary() -> tuple[Lexicon, Lexicon]:
    """The copy that ships with pocketsphinx, which is found without importing that package."""
    spec = find_spec("pocketsphinx")
    assert spec is not None
    package = Path(next(iter(spec.submodule_search_locations or [])))
    train: Lexicon = {}
    test: Lexicon = {}
    for word, pronunciations in read(package / "model/en-us/cmudict-en-us.dict").items():
        if re.fullmatch(r"[a-z][a-z']*", word):
            (train if zlib.crc32(word.encode()) % 20 else test)[word] = pronunciations
    return train, test


def _find(folder: Path, part: str) -> Path:
    for path in (folder / f"{part}.txt", folder / f"{part}.txt.gz"):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder} holds neither {part}.txt nor {part}.txt.gz.")
