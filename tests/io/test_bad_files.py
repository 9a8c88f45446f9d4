import os
import pickle
import struct
import tracemalloc
from functools import reduce

import numpy as np
import pytest

from nopad.io import FormatError, load
from nopad.io.converted import containers
from tests.io.samples import (
    FILES,
    FLUID_NAMES,
    contents,
    fluid_tensor,
    mx_dense,
    mx_file,
    mx_sparse,
    sliced,
)

ONE = mx_dense((1,), bytes(4))
CYCLE = []
CYCLE.append(CYCLE)

BAD_FILES = {
    "only 0 bytes": b"",
    "it has the wrong magic number": b"not a file of weights",
    "array 0 has the wrong magic number": mx_file(mx_dense((1,), bytes(4), 0xF993FACB)),
    "needs 4294967296 bytes": mx_file(mx_dense((2**30,))),
    "a list of 1099511627776 arrays": struct.pack("<3Q", 0x112, 0, 2**40),
    "impossible shape": mx_file(mx_dense((0, 2**62, 2**62))),
    "1 more bytes follow": mx_file(ONE) + b"\0",
    "two arrays are named 'a'": mx_file(ONE, ONE, names=[b"a", b"a"]),
    "2 arrays, but 1 names": mx_file(ONE, ONE, names=[b"a"]),
    "stores column 2, but has 2": mx_file(mx_sparse((1, 2), [1], [0, 1], [2])),
    "indptr must not fall": mx_file(mx_sparse((2, 2), [1], [0, 2, 1], [0])),
    "stores row 1 twice": mx_file(mx_sparse((2, 1), [[1], [2]], [1, 1])),
    "needs 1073741824 bytes": fluid_tensor(b"\x80\x80\x80\x80\x01"),
    "must cover all 1 rows": fluid_tensor(b"\x01", bytes(4), [[0, 2]]),
    "getcwd.*Nothing in it was run": pickle.dumps({"w": os.getcwd}),
    "dtype 'O8'": pickle.dumps({"w": np.array([None])}),
    "opcode EMPTY_SET": pickle.dumps({"w": {1}}),
    "has over 1024": pickle.dumps(CYCLE),
    "containers repeat over": pickle.dumps(reduce(lambda inner, _: [inner] * 2, range(40), None)),
    r"do not make up its shape \(2, 2\)": pickle.dumps(sliced((2, 2), np.ones(3))),
    r"do not make up its shape \(2000000,\)": pickle.dumps(
        sliced((2_000_000,), *[np.ones(2000)] * 1000)
    ),
    "a slice of .* is not a vector": pickle.dumps(sliced((1,), "text")),
    "named 'a.b'": pickle.dumps({"a.b": 1, "a": {"b": 2}}),
    "over 1024 characters": b"\x80\x04N" + b"\x85" * 2000 + b".",
    "needs 4294967295 bytes": b"\x80\x04B\xff\xff\xff\xff.",
    "a call of an unknown form": b"\x80\x02cnumpy\nndarray\nJ\xff\xff\xff\x7f\x85R.",
    "stops unfinished": b"\x80\x02NNr\xff\xff\xff\x7f.",  # with a huge memo index
}


@pytest.fixture(autouse=True)
def _no_large_allocation():
    load(FILES / "ndarray_dict.params")  # the imports that it needs are not to be counted
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


@pytest.mark.parametrize("cause", BAD_FILES)
def test_the_error_gives_file_and_cause(load_bytes, cause):
    with pytest.raises(FormatError, match=rf"weights\.bin: .*{cause}"):
        load_bytes(BAD_FILES[cause])


@pytest.fixture(
    params=[
        "ndarray_dict.params",
        "fluid_lod_tensor/nested",
        "fluid_combined/params",
        "nn_gru.pdparams",
        "protocol 2",
        "sliced",
        "converted.npz",
        "converted.safetensors",
    ]
)
def sound_file(request, tmp_path):
    """The bytes of a file for each reader, and the names that it needs."""
    if request.param == "protocol 2":
        return pickle.dumps({"w": np.eye(2), "more": [np.float32(1), 2.0]}, 2), None
    if request.param == "sliced":
        return pickle.dumps(sliced((1, 3), np.ones(2), np.ones(1)), 3), None
    path = FILES / request.param
    if request.param.startswith("converted"):
        path = tmp_path / request.param
        arrays = load(FILES / "ndarray_list.params") | load(FILES / "fluid_lod_tensor")
        containers.write(path, arrays, overwrite=False)
    return path.read_bytes(), FLUID_NAMES if "combined" in request.param else None


def test_truncation_is_always_refused(load_bytes, sound_file):
    data, names = sound_file
    for size in {*range(12), *range(0, len(data), 29), *range(len(data) - 12, len(data))}:
        with pytest.raises(FormatError, match=r"weights\.bin"):
            load_bytes(data[:size], names=names)


def mutate(data, rng):
    data, at = bytearray(data), rng.integers(len(data))
    match rng.integers(4):
        case 0:
            data[at] ^= 1 << rng.integers(8)
        case 1:
            data[at] = rng.integers(256)
        case 2:
            data[at : at + 4] = struct.pack("<i", rng.choice([0, -1, 2**31 - 1, -(2**31)]))
        case 3:
            start = rng.integers(len(data))
            data[at : at + rng.integers(9)] = data[start : start + rng.integers(9)]
    return data


def test_mutations_give_that_error_or_a_sound_result(load_bytes, sound_file, rng):
    (data, names), refusals = sound_file, []
    for _ in range(300):
        try:
            contents(load_bytes(mutate(data, rng), names=names))
        except FormatError as error:
            refusals.append(str(error))
    assert refusals
    assert all("weights.bin: " in message for message in refusals)
