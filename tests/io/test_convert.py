import io
import itertools
import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from nopad import Ragged
from nopad.cli import main
from nopad.io import FormatError, load
from nopad.io.converted import containers
from tests.io.samples import FILES, FLUID_NAMES, contents, mx_dense, mx_file, mx_sparse, recorded

SOURCE = FILES / "ndarray_dict.params"


@pytest.fixture(params=["out.npz", "out.safetensors"])
def out(request, tmp_path):
    return tmp_path / request.param


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.mark.parametrize(
    ("source", "family", "case"),
    [
        (SOURCE, "mx_files", "ndarray_dict"),
        (FILES / "fluid_lod_tensor", "pd_files", "fluid_lod_tensor"),
    ],
)
def test_the_output_is_plain_arrays_and_opens_whole(out, source, family, case):
    assert convert(source, out) == 0
    plain = dict(np.load(out)) if out.suffix == ".npz" else safetensors.numpy.load_file(out)
    assert contents(plain) == contents(recorded(family, case))
    assert contents(load(out)) == contents(load(source))


def test_awkward_names_and_layouts_survive(out, tmp_path):
    arrays = {"file": np.arange(6).reshape(2, 3).T, "é/x.npy": np.array(1.5), "": np.empty((0, 2))}
    (tmp_path / "in").write_bytes(pickle.dumps(arrays))
    assert convert(tmp_path / "in", out) == 0
    assert contents(load(out)) == contents(arrays)
    assert out.stat().st_mode == (tmp_path / "in").stat().st_mode


def test_version_1_keeps_opening_and_later_ones_ask_for_an_upgrade(load_bytes):
    def stored(version):
        manifest = {"version": version, "groups": {"x": {"kind": "ragged", "levels": 1}}}
        plain = {"x": np.ones(3), "x.lod0": np.array([0, 2, 3])}
        return safetensors.numpy.save(plain, {"nopad": json.dumps(manifest)})

    assert load_bytes(stored(1))["x"].lengths.tolist() == [2, 1]
    with pytest.raises(FormatError, match="Upgrade nopad"):
        load_bytes(stored(99))


@pytest.mark.parametrize("group", [{"kind": "csr"}, {"kind": "ragged", "levels": 2**62}])
def test_a_group_with_missing_parts_is_refused(load_bytes, group):
    manifest = json.dumps({"version": 1, "groups": {"x": group}})
    plain = {"x": np.ones(3), "x.lod0": np.array([0, 2, 3])}
    with pytest.raises(FormatError, match="array 'x' lacks its parts"):
        load_bytes(safetensors.numpy.save(plain, {"nopad": manifest}))


def test_a_shape_that_is_not_int64_is_refused(load_bytes):
    manifest = json.dumps({"version": 1, "groups": {"x": {"kind": "row_sparse"}}})
    plain = {"x.data": np.ones((1, 2)), "x.indices": np.array([0]), "x.shape": np.int32([3, 2])}
    with pytest.raises(FormatError, match="not an int64 vector"):
        load_bytes(safetensors.numpy.save(plain, {"nopad": manifest}))


def _assert_whole_or_refused(path):
    good, whole, refusals = path.read_bytes(), contents(load(path)), 0
    with path.open("r+b", buffering=0) as file:
        for at, bit in itertools.product(range(len(good)), range(8)):
            file.seek(0)
            file.write(good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])
            try:
                assert contents(load(path)) == whole, f"byte {at}, bit {bit}"
            except FormatError:
                refusals += 1
    assert refusals > len(good)


def test_a_file_with_a_flipped_bit_loads_whole_or_is_refused(out):
    nested = Ragged(np.ones(2, np.float32), [0, 2], [0, 1, 2], [0, 1, 2])
    containers.write(out, {"a": nested, "b": np.arange(3)}, overwrite=False)
    _assert_whole_or_refused(out)


def test_so_does_an_npz_with_no_checksum(tmp_path):
    # These names make the directory 128 bytes long, so that one bit can hide all of it.
    path, arrays = tmp_path / "out.npz", {"a" * 14: np.ones(2), "b" * 14: np.eye(2)}
    containers.write(path, arrays, overwrite=False)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b'{"version": 1, "groups": {}}'
    _assert_whole_or_refused(path)


def test_listing(capsys):
    assert convert(FILES / "fluid_combined/params", "--list", "--names", *FLUID_NAMES) == 0
    assert convert(SOURCE, "--list") == convert(FILES / "fluid_lod_tensor", "--list") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 5 + 12 + 1
    assert {"counts int64 (200,) dense", "csr float32 (4, 6) csr, 4 values stored"} < set(lines)


def test_names_are_listed_into_a_pipe_with_windows_encoding(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", é权=np.ones(3))
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert convert(tmp_path / "a.npz", "--list") == 0
    pipe.seek(0)
    assert pipe.read().startswith("é\\u6743")


def test_only_force_overwrites_and_never_the_input(out, capsys):
    out.write_text("precious")
    assert convert(SOURCE, out) == convert(out, out, "--force") == 1
    assert "--force" in capsys.readouterr().err
    assert out.read_text() == "precious"
    assert convert(SOURCE, out, "--force") == 0
    assert len(load(out)) == 12


def test_a_folder_is_not_overwritten(out, capsys):
    out.mkdir()
    assert convert(SOURCE, out, "--force") == 1
    assert "is a folder" in capsys.readouterr().err


def test_an_interrupted_write_changes_nothing(out, monkeypatch):
    def interrupt(_descriptor):
        raise KeyboardInterrupt

    out.write_text("precious")
    monkeypatch.setattr("os.fsync", interrupt)
    assert convert(SOURCE, out, "--force") == 130
    assert (out.read_text(), [*out.parent.iterdir()]) == ("precious", [out])


def test_a_file_that_appears_meanwhile_is_spared(out, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: out.write_text("precious"))
    assert (convert(SOURCE, out), out.read_text()) == (1, "precious")


def test_a_clash_of_names_is_refused(out, tmp_path, capsys):
    arrays = mx_sparse((1, 1), [[1]], [0]), mx_dense((0,))
    (tmp_path / "in").write_bytes(mx_file(*arrays, names=[b"x", b"x.data"]))
    assert convert(tmp_path / "in", out) == 1
    assert "'x.data'" in capsys.readouterr().err
    assert not out.exists()
