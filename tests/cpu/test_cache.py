import pytest

from nopad.cpu import cache
from nopad.ops.rnn.cpu import forward

KERNEL = """
import logging, sys
import numpy as np
from nopad.cpu.jit import serial
from nopad.cpu.simd import load, sum_lanes

@serial
def total(x, at):
    return sum_lanes(load(x, at, 2)) * {factor}

logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message).9s")
try:
    print(total(np.ones(3), int(sys.argv[1])))
except IndexError as error:
    print(error)
"""


@pytest.fixture
def run(run_python, tmp_path):
    def run(factor=1, at=0, cache=tmp_path / "cache", **variables):
        (tmp_path / "kernel.py").write_text(KERNEL.format(factor=factor))
        return run_python(tmp_path / "kernel.py", at, NOPAD_CACHE_DIR=cache, **variables).split()

    return run


def test_the_cache_hits_and_takes_edits_and_damage_as_misses(run, tmp_path):
    assert run() == ["compiling", "2.0"]
    assert run() == ["2.0"]
    (stored,) = (tmp_path / "cache").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert run() == ["compiling", "2.0"]
    assert run(factor=3) == ["compiling", "6.0"]


def test_nowhere_to_write_is_no_error(run, tmp_path):
    (tmp_path / "file").touch()
    assert run(cache=tmp_path / "file" / "cache") == ["compiling", "2.0"]


def test_the_debug_switch_catches_a_vector_load_out_of_bounds(run):
    assert "bounds" in run(at=2, NOPAD_CHECK_BOUNDS=1)


def test_the_key_covers_imported_sources(monkeypatch):
    original = cache.Path.read_text
    digests = set()
    for edited in ("nothing.py", "vecmath.py", "cells.py", "jit.py"):

        def read_text(path, *, encoding, edited=edited):
            return original(path, encoding=encoding) + "#" * (path.name == edited)

        monkeypatch.setattr(cache.Path, "read_text", read_text)
        digests.add(cache._source_digest.__wrapped__(forward.__name__))
    assert len(digests) == 4
