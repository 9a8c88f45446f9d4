import gzip

import pytest

from examples.corpus import CorpusError, Sentence, Vocabulary, read_corpus, score, shape, summary

COLUMNS = "Zoë\tB-PER\nLee\tI-PER\nwon\tO\n\n#\tO\n#1\tO\nOslo\tB-LOC\n"
ENTITIES = [
    Sentence(["Zoë", "Lee", "won"], ["B-PER", "I-PER", "O"]),
    Sentence(["#", "#1", "Oslo"], ["O", "O", "B-LOC"]),
]
CONLLU = """\
# text = Zoë's #
1-2 Zoë's _ _ _ _ _ _ _ _
1 Zoë Zoë PROPN _ _ 3 nmod _ _
2 's 's PART _ _ 1 case _ _
2.1 is be AUX _ _ _ _ _ _
3 # # SYM _ _ 0 root _ _

# a remark
1 Go go VERB _ _ 0 root _ _
""".replace(" ", "\t")
TREES = [Sentence(["Zoë", "'s", "#"], ["PROPN", "PART", "SYM"]), Sentence(["Go"], ["VERB"])]
SAVED_AS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "spaces": lambda text: text.replace("\t", "   ").encode(),
    "trailing-blanks": lambda text: text.replace("\n", " \t\n").encode(),
    "tab-separator": lambda text: text.replace("\n\n", "\n\t\n\n").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "docstart": lambda text: f"-DOCSTART- -X- -X- O\n\n{text}".encode(),
    "metadata": lambda text: f"# sent_id = 1\n{text}".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "corpus").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_corpus(tmp_path / "corpus")

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(form, read):
    assert read(SAVED_AS[form](COLUMNS)) == ENTITIES
    assert read(SAVED_AS[form](CONLLU)) == TREES


@pytest.mark.parametrize("tags", ["I-x I-x B-x O I-y", "B-x E-x S-x O S-y", "B-x L-x U-x O U-y"])
def test_entity_schemes_become_bio(tags, read):
    [sentence] = read("".join(f"word NN {tag}\n" for tag in tags.split()))
    assert sentence.tags == ["B-x", "I-x", "B-x", "O", "B-y"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (COLUMNS.replace("won\tO", "won"), "line 3 should have 2 columns"),
        (COLUMNS.replace("\t", ","), "line 1 should have 2 columns"),
        (f"word\ttag\n{COLUMNS}", "line 1 has the tag 'tag'"),
        ("Token\tPOS\nthe\tDET\n", "line 1 has the tag 'POS', so it is a header"),
        ("".join(f"NUM {n}\n" for n in range(60)), "line 1 on, it has more kinds of tag"),
        ("O\tthe\nB-LOC\tAlps\n" * 3, "line 1 starts with 'O'"),
        ("1 the O\n2 Alps B-LOC\n" * 3, "line 1 starts with '1'"),
        ("DET the\nNOUN dog\n", "line 1 starts with 'DET'"),
        ("DT the\nNN dog\n. .\n", "line 1 starts with 'DT'"),
        ("O THE\nB-LOC ALPS\n", "line 1 starts with 'O'"),
        ("label token\nO the\n", "line 1 has the tag 'token', so it is a header"),
        ("Wort Klasse\nder ART\n", "line 1 has the tag 'Klasse', unlike"),
        ("My corpus\n\nOslo B-LOC\n", "line 1 has the tag 'corpus', unlike"),
        ("TRAINING DATA\nthe DET\ndog NOUN\n", "line 1 has the tag 'DATA', unlike"),
        ("Brown corpus\nthe at\ndog nn\n", "line 1 has the tag 'corpus', unlike"),
        ("My data\nSecond part\nthe DT\ndog NN\n", "line 1 has the tag 'data', unlike"),
        ("my list\nthe at\ndog nn\n", "line 1 has the tag 'list', unlike"),
        ("Part 1\n\nthe DT\ndog NN\n", "line 1 has the tag '1', unlike"),
        ("at the\nnn dog\n", "line 1 starts with 'at'"),
        ("DT THE\nNN DOG\n", "line 1 starts with 'DT'"),
        ("B-LOC Oslo\n", "line 1 starts with 'B-LOC'"),
        ("Oslo B-LOC sure\nwon O unsure\nit O sure\n", "the tags seem to be in column 2"),
        ("the DT checked\ndog NN checked\n", "the tags seem to be in column 2"),
        ("the DT\ndog NN\n\nThe end\n", "line 4 has the tag 'end', unlike"),
        (COLUMNS.replace("won\tO", "won\tnone") * 2, "line 3 has the tag 'none', among entity"),
        ('"the"\t"O"\n', "line 1 .* without quotes"),
        (COLUMNS.encode("latin-1"), r"not UTF-8 text \(line 1\)"),
        (COLUMNS.encode("utf-16"), "Save it as UTF-8"),
        (COLUMNS.replace("ë", "e").encode("utf-16-le"), "NUL characters"),
        (gzip.compress(COLUMNS.encode(), mtime=0)[:-9], "corpus: its gzip data is truncated"),
        (CONLLU.replace("\n\n", "\n"), "line 8 has ID 1, but is word 4"),
        (CONLLU.replace("\tcase", ""), "line 4 is not an ID and 9"),
        (CONLLU.replace("VERB", "_"), "line 9 has no UPOS"),
        ("\n\n", "no tagged words"),
    ],
)
def test_errors_say_where(data, message, read):
    with pytest.raises(CorpusError, match=message):
        read(data)


@pytest.mark.parametrize(
    "text",
    [
        "I PRP",
        "Hi UH\n! .",
        "Zoë PROPN\nI X",
        "the at\njury nn-tl",
        "WTO nx\n成立 v",
        "THE 0\nALPS 1",
        "Oslo B-location\nwon O",
    ],
)
def test_tiny_files_of_any_tag_set_open(text, read):
    [sentence] = read(text)
    assert [f"{word} {tag}" for word, tag in zip(*sentence, strict=True)] == text.split("\n")


def test_tags_of_ones_own_may_follow_other_columns(read):
    assert read("the DT det\ndog NN subj\nran VBD root")[0].tags == ["det", "subj", "root"]


def test_missing_file(tmp_path):
    with pytest.raises(CorpusError, match="absent: No such file"):
        read_corpus(tmp_path / "absent")


def test_summary():
    assert summary(TREES) == "2 sentences, 4 words, 4 tags: PART PROPN SYM VERB"


def test_scores():
    assert score(TREES, [["PROPN", "PART", "X"], ["VERB"]]) == "accuracy 75.00%"
    predicted = [["B-PER", "O", "O"], ["I-PER", "O", "B-LOC"]]
    assert score(ENTITIES, predicted) == "entity F1 40.00%, 1 illegal tag sequences"


def test_rare_features_share_an_id_in_each_column():
    vocabulary = Vocabulary(ENTITIES, lambda words: [(w, shape(w)) for w in words], min_count=2)
    assert vocabulary.encode_words(TREES).values.tolist() == [[0, 2], [0, 1], [0, 1], [0, 2]]
    assert vocabulary.decode_tags(vocabulary.encode_tags(ENTITIES)) == [s.tags for s in ENTITIES]
