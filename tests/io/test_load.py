"""What sound files give. The conformance tests compare every recorded value."""

import os
import pickle
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

from nopad.io import FormatError, frozen_rnn, load, rnn_state_dict
from tests.io.samples import (
    FILES,
    FLUID_NAMES,
    V1,
    V2,
    V3,
    contents,
    fluid_tensor,
    mx_dense,
    mx_file,
    mx_sparse,
    recorded,
    sliced,
)


@pytest.mark.parametrize("magic", [None, V1, V2, V3])
def test_every_mxnet_header(load_bytes, magic):
    array = np.arange(6, dtype="<f4").reshape(2, 3)
    loaded = load_bytes(mx_file(mx_dense((2, 3), array.tobytes(), magic)))
    assert contents(loaded) == contents({"0": array})
    assert loaded["0"].flags.writeable


def test_rank_zero_is_a_scalar_only_in_the_newest_header(load_bytes):
    loaded = load_bytes(mx_file(mx_dense((), bytes(4), V3), mx_dense(())[:12]))
    assert [array.shape for array in loaded.values()] == [(), (0,)]


@pytest.mark.parametrize(("code", "dtype"), [(8, "<i2"), (9, "<u2"), (10, "<u4"), (11, "<u8")])
def test_the_later_mxnet_dtypes(load_bytes, code, dtype):
    array = np.array([1, 300], dtype)
    loaded = load_bytes(mx_file(mx_dense((2,), array.tobytes(), dtype_code=code)))
    assert contents(loaded) == contents({"0": array})


def test_unsorted_rows_are_sorted(load_bytes):
    loaded = load_bytes(mx_file(mx_sparse((3, 1), [[7], [8]], [2, 0])))
    assert loaded["0"].to_dense().tolist() == [[8], [0], [7]]


def test_fluid_folders_and_combined_files_agree(tmp_path):
    expected = contents(recorded("pd_files", "fluid_vars"))
    assert contents(load(FILES / "fluid_combined/params", names=FLUID_NAMES)) == expected
    assert contents(load(FILES / "fluid_vars")) == expected
    assert [*load(FILES / "fluid_vars", names=["ids"])] == [*load(FILES / "fluid_vars/ids")]
    (tmp_path / "encoder").mkdir()
    shutil.copyfile(FILES / "fluid_vars/ids", tmp_path / "encoder/ids")
    (tmp_path / "__model__").write_text("a program")
    assert contents(load(tmp_path)) == {"encoder/ids": expected["ids"]}


@pytest.mark.parametrize(
    ("file", "names", "error", "message"),
    [
        ("fluid_combined/params", None, FormatError, "5 fluid tensors, but not their names"),
        ("fluid_combined/params", ["a"], FormatError, "but 1 names were given"),
        ("fluid_combined/params", ["a", "a"], ValueError, "'a' is repeated"),
        ("fluid_combined/params", "abcde", TypeError, "a list of strings"),
        ("fluid_combined", None, FormatError, "load it with names="),
        ("nn_gru.pdparams", ["a"], FormatError, "not a fluid file"),
        ("absent", None, FileNotFoundError, "absent"),
    ],
)
def test_wrong_arguments(file, names, error, message):
    with pytest.raises(error, match=message):
        load(FILES / file, names=names)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_are_flattened(load_bytes, caplog, protocol):
    matrix = np.arange(6.0).reshape(2, 3)
    flat = {"f": matrix.T, "none": np.empty((0, 2)), "a": np.array([True]), "b": np.array([True])}
    nested = {"pair": ("w_0", matrix), "lr": [0.5, {3: np.int8(2)}], "note": "text"}
    loaded = load_bytes(pickle.dumps(OrderedDict(flat | nested), protocol))
    expected = flat | {"pair": matrix, "lr.0": np.array(0.5), "lr.1.3": np.int8(2)}
    assert contents(loaded) == contents(expected)
    assert not np.shares_memory(loaded["a"], loaded["b"])
    assert "left out ['note']" in caplog.text


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_nested_checkpoint_of_paddle_tensors(load_bytes, protocol):
    class Tensor:
        def __reduce__(self):
            return tuple, (("linear_0.w_0", np.eye(2)),)

    model = OrderedDict(weight=Tensor())
    loaded = load_bytes(pickle.dumps({"last": model, "best": model, "epoch": 7}, protocol))
    expected = {"last.weight": np.eye(2), "best.weight": np.eye(2), "epoch": np.array(7)}
    assert contents(loaded) == contents(expected)


def test_sliced_arrays_come_back_whole(load_bytes):
    flat = np.arange(6, dtype="f4")
    loaded = load_bytes(pickle.dumps(sliced((2, 3), flat[:4], flat[4:]), 2))
    assert contents(loaded) == contents({"w": flat.reshape(2, 3)})


def test_bfloat16_comes_as_its_numbers(load_bytes):
    values = torch.tensor([1.5, -3e20], dtype=torch.bfloat16)
    bits = values.view(torch.uint16).numpy()
    fluid = fluid_tensor(b"\x02", bits.tobytes()).replace(b"\x08\x05", b"\x08\x16")
    mxnet = mx_file(mx_dense((2,), bits.tobytes(), dtype_code=12))
    for data in fluid, mxnet, pickle.dumps({"w": bits}), safetensors.torch.save({"w": values}):
        (array,) = load_bytes(data).values()
        assert contents(array) == contents(values.float().numpy())


def test_plain_safetensors_give_a_layer(tmp_path):
    saved = torch.nn.GRU(3, 4, 2).state_dict()
    saved["bias_ih_l0"] = saved["bias_ih_l0"].bfloat16()
    safetensors.torch.save_file(saved, path := tmp_path / "model.safetensors")
    for source in path, saved:
        torch.testing.assert_close(dict(rnn_state_dict(source)), dict(saved), check_dtype=False)
    with pytest.raises(ValueError, match="bits of bfloat16"):
        rnn_state_dict(saved | {"bias_ih_l0": saved["bias_ih_l0"].view(torch.uint16).numpy()})


@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (False, 2), (False, 4)])
def test_a_torch_checkpoint_is_named_as_one(tmp_path, zipped, protocol):
    options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
    torch.save({"w": torch.ones(2)}, tmp_path / "model.bin", **options)
    with pytest.raises(FormatError, match=r"a torch checkpoint.*weights_only=True"):
        load(tmp_path / "model.bin")


def test_stray_files_are_passed_over_but_damaged_tensors_are_not(tmp_path):
    folder = shutil.copytree(FILES / "fluid_vars", tmp_path / "model")
    (folder / "conf").mkdir()
    strays = {"README.md": b"Hi", "LICENSE": b"MIT" * 9, "__init__.py": b"", "conf/a.dic": b"0\ta"}
    for name, data in strays.items():
        (folder / name).write_bytes(data)
    np.savez(folder / "io.npz", x=np.ones(2))
    assert contents(load(folder)) == contents(load(FILES / "fluid_vars"))
    good = (folder / "crfw").read_bytes()
    for bad in b"", good[:3], b"\1" + good[1:], b"version https://git-lfs.github.com/spec/v1\n":
        (folder / "crfw").write_bytes(bad)
        with pytest.raises(FormatError, match="crfw"):
            load(folder)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
def test_a_pipe_is_read():
    reader, writer = os.pipe()  # as from `nopad convert <(zcat model.params.gz)`
    os.write(writer, (FILES / "gluon_gru.params").read_bytes())
    os.close(writer)
    try:
        assert "'gru'" in repr(frozen_rnn("gru", f"/dev/fd/{reader}"))
    finally:
        os.close(reader)


def test_reading_needs_neither_torch_nor_numba(run_python):
    code = (
        f"import sys, nopad; nopad.io.load({str(FILES / 'ndarray_dict.params')!r});"
        "print({'torch', 'numba'} & {*sys.modules})"
    )
    assert run_python("-c", code).strip() == "set()"
