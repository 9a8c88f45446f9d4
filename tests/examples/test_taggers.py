from importlib.util import find_spec

import pytest

PERFECT = "entity F1 100.00%, 0 illegal tag sequences"


@pytest.fixture
def corpus(tmp_path, rng):
    """129 sentences, so that two ranks would get unequal numbers of batches if none were cut."""
    phrases = ["Ann B-PER\nLee I-PER\n", "Oslo B-LOC\n", "saw O\n", "in O\nthe O\n"]
    path = tmp_path / "corpus.txt"
    path.write_text("\n".join("".join(rng.choice(phrases, rng.integers(1, 6))) for _ in range(129)))
    return path


def test_tagger_learns_beside_its_comparison(corpus, run_python):
    output = run_python("examples/tagger.py", corpus, corpus, "--compare", OMP_NUM_THREADS=1)
    lines = output.splitlines()
    assert [PERFECT in line for line in lines if "epoch 5" in line] == [True, True]
    assert lines[-1].startswith("median epoch")


def test_tagger_under_torchrun(corpus, run_python):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    script = "examples/tagger.py", corpus, corpus, "--epochs=25"
    lines = run_python(*torchrun, "--nproc-per-node=2", *script).splitlines()
    assert len(lines) == 25
    assert PERFECT in lines[-1]


def test_sparse_crf_learns(corpus, run_python):
    options = ["--compare"] if find_spec("pycrfsuite") else []
    output = run_python("examples/sparse_crf.py", corpus, corpus, *options, OMP_NUM_THREADS=1)
    assert output.count(PERFECT) == 1 + len(options)
