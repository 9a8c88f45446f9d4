import pytest

from nopad.decoding import NgramModel
from tests.decoding.reference import write_arpa, write_bigrams


@pytest.fixture(scope="session")
def tiny_arpa(tmp_path_factory):
    return write_arpa(tmp_path_factory.mktemp("model") / "tiny.arpa")


@pytest.fixture(scope="session")
def tiny_lm(tiny_arpa):
    return NgramModel.load(tiny_arpa)


@pytest.fixture
def bigrams(tmp_path):
    return lambda *words: NgramModel.load(write_bigrams(tmp_path / "bigrams.arpa", *words))
