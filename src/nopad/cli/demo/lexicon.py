"""Pronunciation dictionaries in the CMU format: on each line a word, then its phonemes."""

import codecs
import gzip
import re
import unicodedata
import zlib
from importlib.util import find_spec
from pathlib import Path

Lexicon = dict[str, list[tuple[str, ...]]]
"""The pronunciations of each word."""

_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in "read(2)"
_CSV_FIELD = re.compile(r'.[,;].|^".*"$')


def read(path: Path) -> Lexicon:
    lexicon: Lexicon = {}
    first_entry = ""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1):
        fields = line.partition(" #")[0].split()
        if not fields or fields[0] == "#" or fields[0].startswith(";;;"):
            continue
        word, *phonemes = fields
        first_entry = first_entry or f"{path}, line {number}: {word!r}"
        if not phonemes:
            raise ValueError(
                f"{path}, line {number}: {word!r} has no phonemes. "
                "Each line must hold a word and its phonemes, with spaces or tabs between."
            )
        lexicon.setdefault(_VARIANT.sub("", word).lower(), []).append(tuple(phonemes))
    if not lexicon:
        raise ValueError(f"{path} holds no words.")
    if all(map(_CSV_FIELD.search, lexicon)):
        raise ValueError(
            f"{first_entry} looks like CSV, as does every other line. "
            "Put spaces or tabs between a word and its phonemes, with no quotes."
        )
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


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return unicodedata.normalize("NFC", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8. Save it as that.") from None
