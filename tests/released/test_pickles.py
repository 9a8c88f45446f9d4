"""What is pickled today names only public classes, so that later releases can open it."""

import copy
import io
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch

from nopad.compat import pyctcdecode
from tests.released import stored

NEWEST = next(Path(__file__).parent.glob("*/documented.json")).parent
PUBLIC = {"nopad", "nopad.data", "nopad.decoding", "nopad.io", "nopad.nn"}
PUBLIC |= {f"nopad.compat.{name}" for name in ("mxnet", "paddle", "pyctcdecode")}


def internal_names(value):
    found = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "nopad":
                exported = pkgutil.resolve_name(module).__all__ if module in PUBLIC else ()
                found.update(() if name in exported else [f"{module}:{name}"])
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(value))).load()
    return found


@pytest.mark.parametrize("path", sorted(NEWEST.glob("*.pickle")), ids=lambda path: path.stem)
def test_a_stored_object_pickles_under_public_names(path):
    assert internal_names(pickle.loads(path.read_bytes())) == set()


def test_a_module_that_has_run_pickles_under_public_names():
    for build, call in stored.modules().values():
        with torch.no_grad():
            call(module := build())
        assert internal_names(module) == set()


def test_beams_pickle_under_public_names():
    decoder = pyctcdecode.BeamSearchDecoderCTC.load_from_dir(NEWEST / "pyctcdecode")
    assert internal_names(decoder.decode_beams(stored.SCORES)) == set()


@pytest.mark.parametrize("name", ["ctc", "plain", "lm", "tuned"])
def test_a_migrated_stream_can_be_stored_again(name):
    old = pickle.loads((NEWEST / f"stream.{name}.pickle").read_bytes())
    streams = old, copy.deepcopy(old), pickle.loads(pickle.dumps(old))
    assert len({repr(stored.USES["stream"](stream)) for stream in streams}) == 1
