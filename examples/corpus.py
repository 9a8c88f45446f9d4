"""Reading and scoring tagged text, for `tagger.py` and `sparse_crf.py`.

A file is CoNLL-U, whose UPOS column is the tag, or has a token a line: the word first, the tag
last, and a blank line after each sentence. It may be gzipped. Entity tags are rewritten as BIO.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nopad import Ragged
from nopad.io import FormatError
from nopad.tensors.text import read_lines

ENTITY_TAG = re.compile(r"O|[BIESLU]-.+|[BI]")
CONLLU_ID = re.compile(r"\d+([-.]\d+)?", re.ASCII)
UPOS_TAG = re.compile(r"AD[JPV]|AUX|[CS]?CONJ|DET|INTJ|NOUN|NUM|PART|PROP?N|PUNCT|SYM|VERB|X")
COLUMN_NAME = re.compile(
    r"(word|token|form|text|id|tag|label|class|entity|[ux]?pos|ner)([-_]?(tag|id))?s?", re.I
)
COMMON_TAG = re.compile(r"NNP?S?|VB[DGNPZ]?|JJ[RS]?|DT|PRP|NOUN|VERB|[BI]-[A-Z]{3,}", re.I)
TITLE_WORD = re.compile(r"corpus|data|dataset|dict|file|list|sample|set|test|train|v\d+", re.I)
METADATA = re.compile(r"#\s*(\S+( id)? = |newdoc$|newpar$)")  # any other # may be a token


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


class Token(NamedTuple):
    line: int
    word: str
    tag: str


class CorpusError(ValueError):
    pass


def read_corpus(path: str | Path) -> list[Sentence]:
    try:
        lines = list(enumerate(read_lines(path), 1))
        runs = [list(run) for blank, run in groupby(lines, _separates) if not blank]
        rows = [_fields(text) for run in runs[:20] for _, text in run if not text.startswith("#")]
        numbered = sum(len(row) >= 8 and bool(CONLLU_ID.fullmatch(row[0])) for row in rows)
        parse = _parse_conllu if 2 * numbered > len(rows) else _parse_columns
        return _to_sentences([tokens for tokens in parse(runs) if tokens])
    except FormatError as error:
        raise CorpusError(error) from None
    except (OSError, CorpusError) as error:
        raise CorpusError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _separates(line: tuple[int, str]) -> bool:
    return not line[1].strip() or line[1].lstrip().startswith("-DOCSTART-")


def _fields(text: str) -> list[str]:
    text = text.strip(" \t")
    return re.split(r" *\t[ \t]*" if "\t" in text else " +", text)


def _parse_conllu(runs: list[list[tuple[int, str]]]) -> Iterator[list[Token]]:
    for run in runs:
        tokens: list[Token] = []
        for line, text in run:
            fields = _fields(text)
            if fields[0].startswith("#"):
                continue
            if len(fields) != 10 or not CONLLU_ID.fullmatch(fields[0]):
                raise CorpusError(f"line {line} is not an ID and 9 CoNLL-U columns: {text!r}")
            if not fields[0].isdecimal():  # a multiword token or an empty node
                continue
            if int(fields[0]) != len(tokens) + 1:
                raise CorpusError(
                    f"line {line} has ID {fields[0]}, but is word {len(tokens) + 1} of its "
                    "sentence. Put a blank line between sentences, and nowhere else."
                )
            if fields[3] == "_":
                raise CorpusError(f"line {line} has no UPOS tag in column 4.")
            tokens.append(Token(line, fields[1], fields[3]))
        yield tokens


def _parse_columns(runs: list[list[tuple[int, str]]]) -> Iterator[list[Token]]:
    sentences = [
        [(n, _fields(text)) for n, text in run if not METADATA.match(text)] for run in runs
    ]
    widths = Counter(len(fields) for rows in sentences for _, fields in rows)
    width = max(2, max(widths, key=widths.__getitem__, default=0))
    table = [row for rows in sentences for row in rows]
    for line, fields in table:
        if len(fields) != width:
            raise CorpusError(
                f"line {line} should have {width} columns, from word to tag, between tabs or "
                f"spaces, but has {len(fields)}: {fields}"
            )
    if width > 2:
        _check_last_column(table)
    for rows in sentences:
        yield [Token(line, fields[0], fields[-1].strip()) for line, fields in rows]


def _check_last_column(table: list[tuple[int, list[str]]]) -> None:
    """Remarks or scores beside the tags would be learnt in their place."""
    _, *middle, last = ({*column} for column in zip(*(row for _, row in table), strict=True))
    is_constant = len({row[-1] for _, row in table[1:]}) == 1
    for number, values in enumerate(middle, 2):
        are_tags = len(values) > 1 and (marks_entities([*values]) or is_constant)
        if are_tags and _tag_likeness(values) > _tag_likeness(last) == 0:
            raise CorpusError(
                f"line {table[0][0]} ends in {table[0][1][-1]!r}, but the tags seem to be in "
                f"column {number}. Remove the columns after the tags."
            )


def _to_sentences(sentences: list[list[Token]]) -> list[Sentence]:
    tokens = [token for sentence in sentences for token in sentence]
    if not tokens:
        raise CorpusError("it holds no tagged words.")
    _check_columns(tokens)
    _check_ends(tokens, starts_apart=len(sentences[0]) == 1 < len(sentences))
    strays = [token for token in tokens if not ENTITY_TAG.fullmatch(token.tag)]
    if 0 < len(strays) < len(tokens) / 5:
        raise CorpusError(
            f"line {strays[0].line} has the tag {strays[0].tag!r}, among entity tags such as O "
            "and B-PER. Correct it, or remove the line if it is a header or a comment."
        )
    rewrite = list if strays else _to_bio
    return [Sentence([t.word for t in s], rewrite([t.tag for t in s])) for s in sentences]


def _tag_likeness(values: set[str]) -> int:
    """2 if all are of a known tag set, 1 if all are at least spelled as tags, and else 0."""
    if any(all(map(known.fullmatch, values)) for known in (ENTITY_TAG, UPOS_TAG)):
        return 2
    return int(all(value.isascii() and value == value.upper() for value in values))


def _check_columns(tokens: list[Token]) -> None:
    line, word, tag = tokens[0]
    words, tags = {t.word for t in tokens}, {t.tag for t in tokens}
    if COLUMN_NAME.fullmatch(word) and COLUMN_NAME.fullmatch(tag):
        raise CorpusError(f"line {line} has the tag {tag!r}, so it is a header. Remove it.")
    if len(tags) > max(50, len(words)):
        raise CorpusError(
            f"from line {line} on, it has more kinds of tag than of word. Put the word first, "
            "and the tag last."
        )
    numbered = len(tokens) > 2 and all(map(str.isdecimal, words))
    common = [sum(bool(COMMON_TAG.fullmatch(it)) for it in side) for side in (words, tags)]
    swapped = 2 * common[0] >= len(words) and not common[1] and _tag_likeness(tags) < 2
    if numbered or swapped or (len(tokens) > 1 and _tag_likeness(words) > _tag_likeness(tags)):
        raise CorpusError(f"line {line} starts with {word!r}, like the rest. Put the word first.")
    if all(tag.startswith('"') for tag in tags):
        raise CorpusError(f"line {line} has the tag {tag}. Save the file without quotes.")


def _check_ends(tokens: list[Token], starts_apart: bool) -> None:
    """A title or a footer may have a word for each column. Then its "tag" gives it away."""
    heading = max(1, min(3, len(tokens) // 2))  # a title may take several lines
    for (line, _, tag), others in (tokens[0], tokens[heading:]), (tokens[-1], tokens[:-1]):
        usual = {token.tag for token in others}
        if not usual or tag in usual or _tag_likeness(usual | {tag}) == 2:
            continue
        too_long = tag.isalpha() and len(tag) > max(5, 2 + max(map(len, usual)))
        is_apart = starts_apart and line == tokens[0].line and not COMMON_TAG.fullmatch(tag)
        is_title = too_long or is_apart or TITLE_WORD.fullmatch(tag)
        if is_title or _tag_likeness(usual | {tag}) < _tag_likeness(usual):
            raise CorpusError(
                f"line {line} has the tag {tag!r}, unlike the other lines. Correct it, or remove "
                "the line if it is a title, a header or a footer."
            )


def entities(tags: list[str]) -> list[tuple[int, int, str]]:
    """The first word, last word and type suffix of each entity, in IOB1, BIO, BIOES or BILOU."""
    found: list[tuple[int, int, str]] = []
    for at, tag in enumerate(tags):
        if at and tag[0] in "IEL" and tags[at - 1][0] in "BI" and tags[at - 1][1:] == tag[1:]:
            found[-1] = found[-1][0], at, tag[1:]
        elif tag != "O":
            found.append((at, at, tag[1:]))
    return found


def _to_bio(tags: list[str]) -> list[str]:
    bio = ["O"] * len(tags)
    for first, last, suffix in entities(tags):
        bio[first : last + 1] = [f"B{suffix}", *[f"I{suffix}"] * (last - first)]
    return bio


def marks_entities(tags: list[str]) -> bool:
    return all(ENTITY_TAG.fullmatch(tag) for tag in set(tags))


def summary(sentences: list[Sentence]) -> str:
    """What was read, so that a wrong column or a stray line shows before training starts."""
    tags = Counter(tag for sentence in sentences for tag in sentence.tags)
    listed = " ".join(sorted(tags)[:50]) + " ..." * (len(tags) > 50)
    return f"{len(sentences):,} sentences, {tags.total():,} words, {len(tags)} tags: {listed}"


def score(sentences: list[Sentence], predicted: list[list[str]]) -> str:
    """Report accuracy or, for entity tags, F1 over whole entities."""
    gold = [sentence.tags for sentence in sentences]
    expected, got = ([tag for tags in side for tag in tags] for side in (gold, predicted))
    if not marks_entities(expected + got):
        return f"accuracy {np.mean(np.array(expected) == np.array(got)):.2%}"
    true, found = (
        {(index, entity) for index, tags in enumerate(side) for entity in entities(tags)}
        for side in (gold, predicted)
    )
    illegal = sum(tags != _to_bio(tags) for tags in predicted)
    f1 = 2 * len(true & found) / max(1, len(true) + len(found))
    return f"entity F1 {f1:.2%}, {illegal} illegal tag sequences"


def shape(word: str) -> str:
    """Letters and digits by kind, with runs cut short: "McCoy's" has shape "XxXx'x"."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in word
    )
    return "".join(kind for kind, _ in groupby(kinds))


class Vocabulary:
    """Numbers for the tags and features of a training set.

    `describe` gives each word of a sentence equally many features. Each column of them has its
    own range of ids, the first of which stands for all values seen fewer than `min_count` times.
    """

    def __init__(
        self,
        sentences: list[Sentence],
        describe: Callable[[list[str]], list[tuple[str, ...]]],
        min_count: int = 1,
    ) -> None:
        self.describe = describe
        self.tags = sorted({tag for sentence in sentences for tag in sentence.tags})
        self.columns: list[tuple[dict[str, int], int]] = []
        self.size = 0
        for column in self._describe_all(sentences):
            common = [value for value, count in Counter(column).items() if count >= min_count]
            self.columns.append(({v: i for i, v in enumerate(common, self.size + 1)}, self.size))
            self.size += 1 + len(common)

    def encode_words(self, sentences: list[Sentence]) -> Ragged:
        columns = zip(self._describe_all(sentences), self.columns, strict=True)
        ids = [[known.get(value, rare) for value in column] for column, (known, rare) in columns]
        return Ragged.from_lengths(np.stack(ids, axis=1), [len(s.words) for s in sentences])

    def encode_tags(self, sentences: list[Sentence]) -> Ragged:
        ids = {tag: index for index, tag in enumerate(self.tags)}
        return Ragged.from_list([ids[tag] for tag in sentence.tags] for sentence in sentences)

    def decode_tags(self, paths: list[list[int]] | Ragged) -> list[list[str]]:
        return [[self.tags[tag] for tag in np.asarray(path)] for path in paths]

    def _describe_all(self, sentences: list[Sentence]) -> Iterator[tuple[str, ...]]:
        return zip(*(row for s in sentences for row in self.describe(s.words)), strict=True)
