import json
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.distributed import TCPStore

PERFECT = "entity F1 100.00%, 0 illegal tag sequences"
# What torchrun does, but the ranks are forked, so that torch is imported only once.
TWO_RANKS = """
import os, runpy, sys
import torch._dynamo
from torch.multiprocessing import start_processes

def run(rank):
    os.environ["RANK"] = str(rank)
    sys.path.insert(0, "examples")
    runpy.run_path("examples/tagger.py", run_name="__main__")

start_processes(run, nprocs=2, start_method="fork")
"""


@pytest.fixture
def corpus(tmp_path, rng):
    """129 sentences, so that two ranks would get unequal numbers of batches if none were cut."""
    phrases = ["Ann B-PER\nLee I-PER\n", "Oslo B-LOC\n", "saw O\n", "in O\nthe O\n"]
    path = tmp_path / "corpus.txt"
    path.write_text("\n".join("".join(rng.choice(phrases, rng.integers(1, 4))) for _ in range(129)))
    return path


@pytest.fixture
def run_example(corpus, monkeypatch, capsys):
    def run(name, *options):
        script = Path(__file__).parents[2] / "examples" / name
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [name, str(corpus), str(corpus), *options])
        run.names = runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on so little data, a second thread only spins
    yield run
    torch.set_num_threads(threads)


def test_tagger_learns_beside_its_comparison(run_example):
    output, progress = run_example("tagger.py", "--compare")
    lines = output.splitlines()
    assert [PERFECT in line for line in lines if "epoch 5" in line] == [True, True]
    assert lines[-1].startswith("median epoch")
    assert "129 sentences" in progress


def test_tagger_exports_one_file_that_tags_alone(run_example, tmp_path):
    (folder := tmp_path / "out").mkdir()
    assert PERFECT in run_example("tagger.py", "--export", str(folder / "tagger.onnx")).out
    (file,) = folder.iterdir()
    session = onnxruntime.InferenceSession(file)
    stored = session.get_modelmeta().custom_metadata_map
    tags, features = json.loads(stored["tags"]), json.loads(stored["features"])
    words = [
        [known["ids"][value] for known, value in zip(features, row, strict=True)]
        for row in run_example.names["describe"](["Ann", "Lee", "saw", "Oslo", "in", "the"])
    ]
    (found,) = session.run(
        ["tags"], {"words": np.array(words), "offsets": np.array([0, 3, 3, 4, 6])}
    )
    assert [tags[tag] for tag in found] == ["B-PER", "I-PER", "O", "B-LOC", "O", "O"]


def test_tagger_refuses_a_missing_folder_before_it_trains(run_example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_example("tagger.py", "--export", str(tmp_path / "missing/tagger.onnx"))
    assert "a folder that exists" in capsys.readouterr().err


def test_tagger_does_not_export_over_a_file(run_example, corpus, capsys):
    before = corpus.read_bytes()
    with pytest.raises(SystemExit):
        run_example("tagger.py", "--export", str(corpus))
    output, error = capsys.readouterr()
    assert (output, corpus.read_bytes()) == ("", before)
    assert "must name a new file" in error


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_tagger_on_two_ranks(corpus, run_python):
    store = TCPStore("127.0.0.1", 0, is_master=True)
    group = {"MASTER_ADDR": store.host, "MASTER_PORT": store.port, "WORLD_SIZE": 2}
    settings = {"TORCHELASTIC_USE_AGENT_STORE": True, "OMP_NUM_THREADS": 1}
    output = run_python("-c", TWO_RANKS, corpus, corpus, "--epochs=15", **group, **settings)
    assert len(output.splitlines()) == 15
    assert PERFECT in output.splitlines()[-1]


def test_sparse_crf_learns(run_example):
    options = ["--compare"] if find_spec("pycrfsuite") else []
    assert run_example("sparse_crf.py", *options).out.count(PERFECT) == 1 + len(options)


def test_finetuning_learns_with_padding_and_without(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import finetune
    import transformers

    monkeypatch.setattr(finetune, "LEARNING_RATE", 0.01)  # these weights are not pretrained
    with corpus.open("a", encoding="utf-8") as file:
        file.write("\nsaw O\n\u200b O\nOslo B-LOC\n")  # the tokenizer drops that word
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "ann", "lee", "os", "##lo", "saw", "in", "the"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path)
    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=11, **sizes)).save_pretrained(
        tmp_path
    )
    options = ["--model", str(tmp_path), "--compare", "--epochs", "8"]
    monkeypatch.setattr(sys, "argv", ["finetune.py", str(corpus), str(corpus), *options])
    finetune.main()
    out = capsys.readouterr().out
    names = [line.partition(":")[0] for line in out.splitlines() if line.endswith(PERFECT)]
    assert names == ["unpadded", "padded", "padded, grouped by length"], out
