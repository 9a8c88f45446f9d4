import shutil

import pytest

from nopad.models import Recognizer
from tests.models.speech.saved import save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("speech"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """A copy to change."""
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture(scope="session")
def speech(saved):
    return Recognizer.load(saved)
