"""`save_to_dir` writes the model that is in use, whole or not at all, and replaces nothing."""

import gzip
import pickle

import pytest

from nopad.compat.pyctcdecode import BeamSearchDecoderCTC, LanguageModel, build_ctcdecoder
from nopad.decoding import NgramModel
from nopad.ngram import writing
from tests.ngram.arpa_files import SAMPLES, arpa_text, piped, random_model

LABELS = ["", " ", "a", "b"]
ARPA_LINES = [line.split("\t") for line in (SAMPLES / "small.arpa").read_text("utf-8").split("\n")]
TEXT = " ".join(fields[1] for fields in ARPA_LINES if len(fields) > 1)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def saved_file(model, folder):
    model.save_to_dir(folder)
    (path,) = {*folder.iterdir()} - {folder / "attrs.json", folder / "unigrams.txt"}
    return path


@pytest.mark.parametrize("way", ["rewritten", "removed", "pickled", "gzipped", "piped"])
@pytest.mark.parametrize("name", ["small.arpa", "probing.bin", "trie-quantized.bin"])
def test_the_model_in_use_is_saved(name, way, tmp_path):
    data, path = (SAMPLES / name).read_bytes(), tmp_path / (name + ".gz" * (way == "gzipped"))
    path.write_bytes(gzip.compress(data) if way == "gzipped" else data)
    with piped(data) as pipe:
        model = LanguageModel(pipe if way == "piped" else path)
    if way == "rewritten":
        path.write_bytes(bytes(len(data)))
    else:
        path.unlink()
    if way == "pickled":
        model = pickle.loads(pickle.dumps(model))
    saved = saved_file(model, tmp_path / "saved")
    assert saved.suffix == (SAMPLES / name).suffix  # pyctcdecode goes by it
    assert saved.suffix == ".arpa" or saved.read_bytes() == data
    again = LanguageModel.load_from_dir(saved.parent)._lm
    assert again.scores(TEXT).tolist() == NgramModel.load(SAMPLES / name).scores(TEXT).tolist()


@pytest.mark.parametrize("order", [1, 2, 5])
def test_a_loose_arpa_file_is_saved_as_kenlm_wants_it(order, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(writing, "_LINES_AT_ONCE", 7)
    grams = random_model(rng, order)
    loose = arpa_text({("<UNK>",): (-1, 0), **grams}).replace("\t", " ").replace("\n\n", "\n")
    (tmp_path / ".lm").write_text(f"A title\n{loose}", "utf-8-sig")
    saved = saved_file(LanguageModel(tmp_path / ".lm"), tmp_path / "saved")
    assert saved.name == "lm.arpa"
    with_backoffs = arpa_text(grams).split("\n")
    assert [line.removesuffix("\t0.0") for line in saved.read_text().split("\n")] == with_backoffs


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize("there", ["alphabet.json", "language_model/other.bin"])
def test_nothing_is_replaced_or_mixed(there, has_model, tiny_arpa, tmp_path):
    (path := tmp_path / "saved" / there).parent.mkdir(parents=True)
    path.write_text("kept")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="Save to a new folder"):
        build_ctcdecoder(LABELS, tiny_arpa if has_model else None).save_to_dir(tmp_path / "saved")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("there", ["attrs.json", "unigrams.txt", "tiny.arpa", "other.bin"])
def test_a_language_model_replaces_nothing(there, tiny_arpa, tmp_path):
    (tmp_path / "saved").mkdir()
    (path := tmp_path / "saved" / there).write_text("kept")
    with pytest.raises(FileExistsError, match=there):
        LanguageModel(tiny_arpa).save_to_dir(path.parent)
    assert contents(path.parent) == {path: b"kept"}


def test_a_failed_save_leaves_nothing(tiny_arpa, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    decoder, folder = build_ctcdecoder(LABELS, tiny_arpa), tmp_path / "saved"
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_lines", fail)
        with pytest.raises(OSError, match="No space"):
            decoder.save_to_dir(folder)
        assert not folder.exists()
        # Another program saves meanwhile.
        patch.setattr(writing, "_lines", lambda *_: [(folder / "alphabet.json").touch() or ""])
        with pytest.raises(FileExistsError):
            decoder.save_to_dir(folder)
    assert contents(folder) == {folder / "alphabet.json": b""}


def test_a_pickle_of_the_first_release_is_saved_only_from_its_own_file(tiny_arpa, tmp_path):
    (path := tmp_path / "own.arpa").write_text(tiny_arpa.read_text())
    state = LanguageModel(path).__getstate__()
    del state["_listing"], state["version"]
    (model := LanguageModel.__new__(LanguageModel)).__setstate__(state)
    expected = saved_file(LanguageModel(path), tmp_path / "new").read_text()
    assert saved_file(model, tmp_path / "old").read_text() == expected
    path.write_text(path.read_text().replace("-0.", "-1.", 1))
    with pytest.raises(ValueError, match="no longer holds it"):
        model.save_to_dir(tmp_path / "changed")


def test_a_folder_with_a_gzipped_model_opens(tiny_arpa, tmp_path):
    build_ctcdecoder(LABELS, tiny_arpa).save_to_dir(tmp_path / "saved")
    (path := tmp_path / "saved/language_model/tiny.arpa").unlink()
    path.with_suffix(".arpa.gz").write_bytes(gzip.compress(tiny_arpa.read_bytes()))
    loaded = BeamSearchDecoderCTC.load_from_dir(tmp_path / "saved")._language_model._lm
    assert loaded.scores("a b").tolist() == NgramModel.load(tiny_arpa).scores("a b").tolist()
