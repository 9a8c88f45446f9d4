"""Texts of any length and number, and the spans in them."""

import itertools
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_allclose

from nopad.cli import main
from nopad.models import Encoder, encoder
from nopad.models.spans import spans_of, windows
from tests.models.saved import change_json, each_alone, save_model
from tests.table import assert_same_bits


def _text(rng, words):
    return " ".join(rng.choice([*"abcdefgh"], words))


@pytest.mark.parametrize(("longest", "side"), [(12, "right"), (13, "left")])
def test_texts_and_pairs_are_shortened_as_the_tokenizer_would(longest, side, rng, tmp_path):
    theirs = save_model(tmp_path, head="classify")
    change_json(tmp_path / "tokenizer_config.json", model_max_length=longest, truncation_side=side)
    texts = [_text(rng, words) for words in (0, 3, 5, 6, 11)]
    inputs = [*texts, _text(rng, 99), *itertools.product(texts, texts)]
    core = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    core.no_padding()
    core.enable_truncation(longest, direction=side)
    framed = core.encode_batch(inputs)
    expected = each_alone(theirs, [it.ids for it in framed], [it.type_ids for it in framed])
    assert_allclose(Encoder.load(tmp_path).classify(inputs), expected, atol=2e-5)


def test_results_do_not_depend_on_the_batches(rng, tmp_path, monkeypatch):
    save_model(tmp_path, head="tag", id2label=dict(enumerate(["O", "B-X", "I-X"])))
    model = Encoder.load(tmp_path, precision="int8")
    texts = [_text(rng, words) for words in (4, 0, 100, 30, 31, 1)]
    vectors, spans = model.embed(texts), model.tag(texts)
    monkeypatch.setattr(encoder, "_TOKENS_PER_THREAD", 3)
    model = pickle.loads(pickle.dumps(model))
    assert_same_bits(model.embed(iter(texts)), vectors)
    assert model.tag(texts) == [model.tag([text])[0] for text in texts] == spans
    assert pickle.loads(pickle.dumps(spans)) == spans
    assert (model.tag([]), model.embed([]).shape, len(model.tokenize([]))) == ([], (0, 40), 0)


def test_a_long_text_is_tagged_to_its_end(rng, tmp_path):
    theirs = save_model(tmp_path, head="tag", id2label={0: "B-X", 1: "B-Y"})
    model, words = Encoder.load(tmp_path), _text(rng, 50).split()
    (spans,) = model.tag([" ".join(words)])
    first, second = each_alone(theirs, model.tokenize([" ".join(words[:30]), " ".join(words[24:])]))
    logits = np.concatenate([first[1:28], second[4:-1]])
    assert [span[:3] for span in spans] == [
        ("XY"[best], 2 * at, 2 * at + 1) for at, best in enumerate(logits.argmax(1))
    ]
    assert_allclose([it.score for it in spans], 1 / (1 + np.exp(-np.ptp(logits, 1))), atol=1e-5)


@pytest.mark.parametrize("room", [2, 8, 30])
def test_windows_keep_each_token_once(room):
    for count in range(100):
        seen = [(range(count)[it.seen], it.kept) for it in windows(count, room)]
        assert [token for tokens, kept in seen for token in tokens[kept]] == [*range(count)]
        assert max(len(tokens) for tokens, _ in seen) <= room


@pytest.mark.parametrize(
    ("tokens", "tags", "expected"),
    [
        ("Al|ice| Ng| Bo", "B-PER O I-PER B-PER", ["PER Alice Ng", "PER Bo"]),
        ("in| Rome| Acme| Inc", "O I-LOC I-ORG I-ORG", ["LOC Rome", "ORG Acme Inc"]),
        ("A| B| C| D| E", "B-X E-X I-X S-X I-X", ["X A B", "X C", "X D", "X E"]),
        ("A| B| C| D", "B-X L-X U-X U-X", ["X A B", "X C", "X D"]),
        ("A| B| C", "PER PER S", ["PER A B", "S C"]),
        ("A| B| C| D", "B-X M-X E-X S-X", ["X A B C", "X D"]),
        ("A| B| C| D", "X_B X_I X_B O", ["X A B", "X C"]),
        ("A| B| C| D", "B I O B", [" A B", " D"]),
        ("A| B| C", "E-MAIL E-MAIL PLAN_B", ["E-MAIL A B", "PLAN_B C"]),
        ("to| |Paris|,| then", "O B-LOC O O O", ["LOC Paris"]),
        ("我|在|北|京|住", "O O B-LOC I-LOC O", ["LOC 北京"]),
        ("", "O", []),
    ],
)
def test_spans_from_a_tokenizer_that_parts_words_only_at_spaces(tokens, tags, expected):
    text, tokens = tokens.replace("|", ""), [*filter(None, tokens.split("|"))]
    offsets = [*itertools.pairwise(itertools.accumulate(map(len, tokens), initial=0))]
    words = [*itertools.accumulate(token.startswith(" ") for token in tokens)]
    logits = np.eye(len(tokens), len(tags.split()))
    spans = spans_of(text, SimpleNamespace(offsets=offsets, word_ids=words), logits, tags.split())
    assert [f"{span.label} {text[span.start : span.end]}" for span in spans] == expected


@pytest.mark.parametrize(
    ("method", "texts", "error", "message"),
    [
        ("embed", "a b", TypeError, "a list of texts, not a str"),
        ("embed", {"id": "a"}, TypeError, "a list of texts, not a dict"),
        ("embed", ["a", None], TypeError, "input 1 must be a str, but is None"),
        ("tokenize", [("a", "b")], TypeError, "input 0 must be a str"),
        ("classify", [("a", "b", "c")], TypeError, "a str or a pair"),
        ("embed", ["\udc80"], ValueError, "input 0 is not valid text"),
        ("tag", ["a"], ValueError, "ForTokenClassification"),
    ],
)
def test_bad_texts_are_named(method, texts, error, message, tmp_path):
    save_model(tmp_path, head="classify")
    with pytest.raises(error, match=message):
        getattr(Encoder.load(tmp_path), method)(texts)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("\ufeffa b\r\n\r\nc\u2028d\x0ce\r\nf", ["a b", "", "c\u2028d\x0ce", "f"]),
        ("a\n" * 300, ["a"] * 300),
        ("\ufeff", []),
        ("a\r\r\n\r\r\nb\r\r\n", ["a", "", "b"]),
        ("a\r\rb\r", ["a", "", "b"]),
    ],
    ids=["Windows", "long", "empty", "converted twice", "old Mac"],
)
def test_the_command_gives_a_row_for_each_line(content, lines, tmp_path):
    save_model(tmp_path)
    (tmp_path / "texts.txt").write_bytes(content.encode())
    assert main(["embed", str(tmp_path), str(tmp_path / "texts.txt"), "--precision", "int8"]) == 0
    expected = Encoder.load(tmp_path, precision="int8").embed(lines)
    assert_same_bits(np.load(tmp_path / "texts.npy"), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\rc\nd\n", "line 2 has a carriage return"),
        (b"a\nb\n\xe9\n", "not UTF-8 text (line 3)"),
        ("a\nb".encode("utf-16-le"), "NUL characters"),
    ],
)
def test_the_command_names_a_bad_line_before_it_loads_a_model(content, message, tmp_path, capsys):
    (tmp_path / "texts.txt").write_bytes(content)
    assert main(["embed", str(tmp_path), str(tmp_path / "texts.txt")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="pipes have no path here")
def test_the_command_reads_a_pipe(tmp_path):
    save_model(tmp_path)
    out, (reader, writer) = tmp_path / "out.npy", os.pipe()
    os.write(writer, b"a\nb\n")
    os.close(writer)
    assert main(["embed", str(tmp_path), f"/dev/fd/{reader}", str(out)]) == 0
    os.close(reader)
    assert_same_bits(np.load(out), Encoder.load(tmp_path).embed(["a", "b"]))


def test_the_command_needs_a_file_to_write(tmp_path, capsys):
    (tmp_path / "texts.txt").touch()
    (tmp_path / "texts.npy").mkdir()
    for source, message in (tmp_path / "texts.txt", "is a folder"), ("/dev/stdin", "Name an .npy"):
        assert main(["embed", str(tmp_path), str(source), "--force"]) == 1
        assert message in capsys.readouterr().err


def test_the_command_replaces_no_file_and_leaves_none_half_written(tmp_path, capsys, monkeypatch):
    def interrupted(self, texts, prompt):
        if texts:
            raise KeyboardInterrupt
        return np.empty((0, 40))

    save_model(tmp_path)
    (out := tmp_path / "texts.npy").write_text("precious")
    (tmp_path / "texts.txt").write_text("a b", "utf-16")
    command, files = ["embed", str(tmp_path), str(tmp_path / "texts.txt")], {*tmp_path.iterdir()}
    for more, message in ([], "pass --force"), (["--force"], "not UTF-8"):
        assert main(command + more) == 1
        assert message in capsys.readouterr().err
    (tmp_path / "texts.txt").write_text("a b")
    monkeypatch.setattr(Encoder, "embed", interrupted)
    assert main([*command, "--force"]) == 130
    assert (out.read_text(), {*tmp_path.iterdir()}) == ("precious", files)


def test_the_command_spares_a_late_file_and_a_broken_link(tmp_path, monkeypatch):
    save_model(tmp_path)
    (tmp_path / "texts.txt").write_text("a b")
    command, out = ["embed", str(tmp_path), str(tmp_path / "texts.txt")], tmp_path / "texts.npy"
    monkeypatch.setattr("os.fsync", lambda _: out.write_text("precious"))
    assert (main(command), out.read_text()) == (1, "precious")
    out.unlink()
    out.symlink_to(tmp_path / "unmounted" / "texts.npy")
    assert (main(command), out.is_symlink()) == (1, True)


def test_it_needs_no_torch(tmp_path, run_python):
    save_model(tmp_path).bfloat16().save_pretrained(tmp_path)
    code = f"""if True:
        import sys, nopad
        print(nopad.models.Encoder.load({str(tmp_path)!r}).embed(["a"]).shape)
        assert not {{"torch", "transformers"}} & {{*sys.modules}}
    """
    assert run_python("-c", code).strip() == "(1, 40)"
