import gzip
import itertools

import pytest

from nopad.cli.demo import lexicon

TEXT = "READ  R IY D\nREAD(2)  R EH D\nCAFÉ  K AE F EY\n"
ENTRIES = {"read": [("R", "IY", "D"), ("R", "EH", "D")], "café": [("K", "AE", "F", "EY")]}
WORDS = ["".join(letters) for letters in itertools.product("bdfgk", "aeiou", "lmnpst")]
HEADINGS = [
    "Pronouncing dictionary, second edition",
    "CMU PRONOUNCING DICTIONARY",
    "My word list",
    "LEXICON V2",
    "Version 2",
    "Словарь произношения",
    "word\tphonemes",
    "WORD  PRON",
    "word ipa",
    "#word phones",
    "// made by hand",
    "----- -----",
]
ODD_ENTRIES = [
    "{sounds} {word}",
    "{sounds}\t{word}",
    "{sounds}  {WORD}",
    "{word} 1.0 {sounds}",
    "{word} 1 {sounds}",
    "{word}\t{sounds}\t1e-05",
    "{word} {sounds} 12",
    "7 {word} {sounds}",
    "{word}\tNN\t{sounds}",
    "{word} [{word}] {sounds}",
    "{word}, {sounds}",
    "{word}:{sounds}",
    "{word} | {sounds}",
    "{word} -> {sounds}",
    "{word} {sounds},",
    "{word} /{sounds}/",
    '{word} "{sounds}"',
    "{word} {sounds} // ok",
    "{word} {sounds} ; ok",
    "{word} {sounds} -- ok",
    "{word} {sounds} (ok)",
    "{word} {sounds} checked",
]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "words").write_text(text, "utf-8")
        return lexicon.read(tmp_path / "words")

    return read


@pytest.fixture(params=itertools.product([1, 3, 150], [str.upper, str.lower]))
def dictionary(request):
    """A function that lays out a tiny or a longer dictionary, with phonemes in either case."""
    size, case = request.param
    return lambda entry="{word} {sounds}": "".join(
        entry.format(word=word, WORD=word.upper(), sounds=" ".join(case(word))) + "\n"
        for word in WORDS[:size]
    )


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("  ", "\t").replace("É", "E\u0301").encode(),
        (";;; header\n\n" + TEXT.replace("EY", "EY # French")).encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
)
def test_files_as_people_save_them(data, tmp_path):
    (tmp_path / "words").write_bytes(data)
    assert lexicon.read(tmp_path / "words") == ENTRIES


def test_some_words_may_hold_punctuation(tmp_path):
    (tmp_path / "words").write_text('1,000  TH AW Z AH N D\n,COMMA  K AA M AH\n"QUOTE  K W OW T\n')
    assert list(lexicon.read(tmp_path / "words")) == ["1,000", ",comma", '"quote']


@pytest.mark.parametrize(
    "text",
    [
        "#HASH-MARK  HH AE1 SH M AA2 R K\n;SEMI-COLON  S EH1 M IY0 K OW1 L AH0 N\nA.  EY1",
        "!SIL SIL\n<UNK> SPN\nawe AO1\nthough DH OW1",
        "church\tt\u0361ʃ ɜ\u02d0 t\u0361ʃ\ntop\ttʰ ɒ p",
        "schön S 2: n\nneuf n 9 f\nabout @ b aU t",
        "中国 zh ong1 g uo2\n上 sh ang4",
        "1\tW\tAH\tN\n2\tT\tUW",
    ],
)
def test_other_phoneme_sets_and_layouts_open(text, read):
    rows = map(str.split, text.split("\n"))
    assert read(text) == {word.lower(): [tuple(phonemes)] for word, *phonemes in rows}


@pytest.mark.parametrize("entry", ["{word}\t{sounds}\t#checked", "  {word} {sounds} # 1.0, sure"])
def test_comments_are_dropped(entry, dictionary, read):
    assert read("# A title\n" + dictionary(entry)) == read(dictionary())


@pytest.mark.parametrize("heading", HEADINGS)
def test_a_title_or_footer_is_named(heading, dictionary, read):
    with pytest.raises(ValueError, match="line 1:"):
        read(f"{heading}\n{dictionary()}")
    with pytest.raises(ValueError, match=f"line {len(dictionary().splitlines()) + 1}:"):
        read(dictionary() + heading)


@pytest.mark.parametrize("entry", ODD_ENTRIES)
def test_an_odd_layout_is_named(entry, dictionary, read):
    with pytest.raises(ValueError, match="line 1:"):
        read(dictionary(entry))


@pytest.mark.parametrize(
    "line", ["R EH D red", "red, R EH D", "red 0.5 R EH D", "red R EH D 12", "to be\tT UW B IY"]
)
@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_one_odd_line_is_named(line, case, read):
    with pytest.raises(ValueError, match="line 4:"):
        read(case(f"{TEXT}{line}\n{TEXT}"))


def test_swapped_columns_are_named_where_the_word_recurs(read):
    with pytest.raises(ValueError, match="line 1: 'r' looks like a phoneme"):
        read("r iy d read\nr eh d read\n")
