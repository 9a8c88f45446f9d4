"""ARPA files: as tools and people save them, and damaged."""

import gzip
import tracemalloc

import numpy as np
import pytest

from nopad.decoding import NgramModel
from nopad.io import FormatError
from nopad.ngram import arpa, source
from tests.ngram.arpa_files import SAMPLES, arpa_text, random_model, scores_by_definition

CLEAN = (SAMPLES / "srilm-style.arpa").read_bytes()
TEXT = "THE CAT SAT ON THE MAT A BIRD SAW THE DOG RAN DOWN"


@pytest.fixture
def load(tmp_path):
    def load(data):
        (path := tmp_path / "model").write_bytes(data.encode() if isinstance(data, str) else data)
        return NgramModel.load(path)

    return load


@pytest.fixture(params=[7, 1 << 20], ids=["small blocks", "one block"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(arpa, "_BLOCK_BYTES", request.param)


@pytest.mark.parametrize("order", [1, 2, 3, 5, 9])
def test_pruned_models_of_any_order_score_by_the_definition(order, load, rng):
    model = random_model(rng, order, "abc", per_length=40)
    lm = load(arpa_text(model))
    assert lm.order == order
    texts = [*model, *(rng.choice(list("aaabbbccc?"), size).tolist() for size in range(30))]
    for words in texts:
        for begin, end in [(True, True), (True, False), (False, True), (False, False)]:
            expected = scores_by_definition(model, words, begin, end)
            assert lm.scores(words, begin=begin, end=end).tolist() == expected


SAVED = {
    "gzip": gzip.compress(CLEAN),
    "two gzip members": gzip.compress(CLEAN[:300]) + gzip.compress(CLEAN[300:]),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN.lstrip(),
    "byte-order mark on a blank line": b"\xef\xbb\xbf\n" + CLEAN,
    "spaces": CLEAN.replace(b"\t", b"   "),
    "tabs": CLEAN.replace(b" ", b"\t"),
    "padded lines": CLEAN.replace(b"\n", b" \t\n  "),
    "no blank lines": CLEAN.replace(b"\n\n", b"\n"),
    "blank lines": CLEAN.replace(b"\n", b"\n\n"),
    "no last line feed": CLEAN.rstrip(),
    "IRSTLM's counts": CLEAN.replace(b"ngram ", b"ngram  ").replace(b"=", b"=      "),
    "comments": b"# Input file: corpus\n# Token count: 5\n" + CLEAN,
    "exponents": CLEAN.replace(b"-0.1249387", b"-1.249387e-01").replace(
        b"-0.30103", b"-.030103E+1"
    ),
    "-inf for <s>": CLEAN.replace(b"-99", b"-inf"),
    "back-off of 0 at the top": CLEAN.replace(b"ON THE MAT", b"ON THE MAT\t-0"),
    "</s> twice": CLEAN.replace(b"1=12", b"1=13").replace(b"-99\t", b"0\t</s>\n-99\t"),
    "an empty section": CLEAN.replace(b"=6", b"=6\nngram 4=0").replace(b"\\e", b"\\4-grams:\n\\e"),
}


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("name", SAVED)
def test_files_as_they_are_saved(name, load):
    np.testing.assert_array_equal(load(SAVED[name]).scores(TEXT), load(CLEAN).scores(TEXT))


def test_words_are_parted_by_ascii_blanks_only(load, rng):
    words = [
        "naïve",
        "1\N{NO-BREAK SPACE}000",
        "\N{IDEOGRAPHIC SPACE}",
        "\\end\\",
        "-1.5",
        "x" * 99,
    ]
    model = random_model(rng, 3, words)
    lm, expected = load(arpa_text(model)), scores_by_definition(model, words)
    assert lm.scores(words).tolist() == lm.scores(" \t\r\n".join(words)).tolist() == expected


def test_a_model_without_sentence_marks_takes_no_account_of_them(load):
    lm = load(arpa_text({("a",): (-1, -0.5), ("b",): (-2, 0), ("a", "b"): (-0.25, 0)}))
    assert lm.scores("a b a").tolist() == [-1, -0.25, -1, 0]


@pytest.mark.parametrize("in_bigram", ["<unk>", "<UNK>"])
@pytest.mark.parametrize("listed", ["", "<unk>", "<UNK>", "<unk> <UNK>", "<UNK> <unk>"])
def test_both_spellings_of_unk_are_one_word(listed, in_bigram, load):
    unknown = {(word,): (-2 - at, -0.5) for at, word in enumerate(listed.split())}
    lm = load(arpa_text({**unknown, ("a",): (-1, 0), ("a", in_bigram): (-0.25, 0)}))
    alone, backoff = [(-100, 0), *unknown.values()][-1]
    for word in ("<unk>", "<UNK>", "new"):
        assert lm.scores([word, "a", word], end=False).tolist() == [alone, backoff - 1, -0.25]


def test_a_probability_rounded_to_above_1_is_1(load):
    assert load(arpa_text({("a",): (2.4e-8, 0)})).scores("a", end=False) == 0


DAMAGE = [
    (b"-0.60206\tA CAT", b"0.60206\tA CAT", "line 24 .* log10 probability"),
    (b"-0.60206\tA CAT", b"-0,60206\tA CAT", "line 24 .* log10 probability"),
    (b"-0.60206\tA CAT", b"nan\tA CAT", "line 24 .* log10 probability"),
    (b"-0.60206\tA CAT", b"-\tA CAT", "line 24 .* log10 probability"),
    (b"-0.60206\tA CAT", b"-1e\tA CAT", "line 24 .* log10 probability"),
    (b"\tA CAT", b"\tA", "line 24 .* too few words for a 2-gram"),
    (b"\tA CAT", b"\tA CAT SAT", "line 24 .* only a back-off"),
    (b"\tA CAT", b"\tA CAT 1e99", "line 24 .* only a back-off"),
    (b"\tA CAT", b"\tA CAT -1 -1", "line 24 .* too many fields"),
    (b"ON THE MAT", b"ON THE MAT 7", "line 46 .* too many fields"),
    (b"\tA CAT", b"\tA COW", "line 24 .*A COW.* not among the 1-grams"),
    (b"\tA DOG", b"\tA CAT", "line 25 .* repeats an earlier 2-gram"),
    (b"\tDOG\t", b"\tCAT\t", "line 12 .* repeats an earlier 1-gram"),
    (b"\tDOG\t", b"\tD\xd6G\t", "line 12 is not UTF-8"),
    (b"2=20", b"2=19", "line 41 .* only 19 2-grams"),
    (b"2=20", b"2=21", "line 43 .* 21 2-grams, but there are 20"),
    (b"2=20", b"2=99999999999999", "line 4 .* too short"),
    (b"2=20", b"2=-1", "line 4 .* 'ngram 2='"),
    (b"ngram 3=6\n", b"", "line 2[12] .* too many fields"),
    (b"\\3-grams:", b"\\4-grams:", r"line 43 .* \\3-grams: was expected"),
    (b"\\end\\", b"", r"truncated after line 51: \\end\\ was expected"),
    (b"\\end\\", b"\\end\\\n\\data\\", "line 52 .* nothing may follow"),
    (b"\\data\\", b"iARPA\n\\data\\", "compile-lm"),
    (CLEAN, CLEAN.decode().encode("utf-16"), "ARPA file in UTF-8"),
    (b"\n", b"\r", "bare carriage return"),
    (CLEAN, b"", "neither a KenLM binary nor an ARPA file"),
]


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize(("old", "new", "message"), DAMAGE, ids=[row[2] for row in DAMAGE])
def test_damage_is_named_with_its_line(old, new, message, load):
    with pytest.raises(FormatError, match=f"cannot load .*model: .*{message}"):
        load(CLEAN.replace(old, new))


def test_a_file_without_lines_is_not_read_whole(load):
    with pytest.raises(FormatError, match="line 1 is too long"):
        load(gzip.compress(bytes(6 << 20), 1))


@pytest.mark.parametrize("data", [CLEAN.rstrip(), SAVED["gzip"]], ids=["plain", "gzip"])
def test_every_truncation_is_refused(data, load):
    for size in range(len(data)):
        with pytest.raises(FormatError, match=r"(line|byte) \d|\d lines"):
            load(data[:size])


def test_a_wrong_gzip_checksum_is_refused(load):
    with pytest.raises(FormatError, match=r"gzip data .* byte \d+: CRC"):
        load(SAVED["gzip"][:-8] + bytes(4) + SAVED["gzip"][-4:])


def test_changed_bytes_are_refused_or_give_numbers(load, rng):
    refused = 0
    for _ in range(300):
        data = np.frombuffer(CLEAN, np.uint8).copy()
        data[rng.integers(len(data))] = rng.choice([*b"\n\t -.e\\9\0\xff"])
        try:
            assert not np.isnan(load(data.tobytes()).scores(TEXT)).any()
        except FormatError:
            refused += 1
    assert refused > 200


def test_a_long_load_shows_progress_and_holds_one_block(load, monkeypatch, caplog, tmp_path):
    load(CLEAN.replace(b"\n", b" " * 50_000 + b"\n"))  # 2.5 MB
    assert "Loading" not in caplog.text
    monkeypatch.setattr(arpa, "_BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(source, "_SECONDS_PER_REPORT", 0)
    tracemalloc.start()
    NgramModel.load(tmp_path / "model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    shares = [int(line.split()[-1][:-1]) for line in caplog.messages if "Loading" in line]
    assert shares == sorted(shares)
    assert shares[0] < 10 < 90 < shares[-1] <= 100
    assert peak < 1 << 20
