"""The promises that every operator makes, checked for each row of the table."""

import numpy as np
import pytest
import torch

from tests.table import (
    LENGTHS,
    arrays_of,
    as_numpy,
    as_torch,
    assert_close,
    assert_same_bits,
    gradients,
    is_float,
    map_arrays,
    operators,
    plain,
)

TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
ALL = operators()
every_operator = pytest.mark.parametrize("op", ALL, ids=str)
on_numpy = pytest.mark.parametrize("op", [op for op in ALL if op.takes_numpy], ids=str)
differentiable = pytest.mark.parametrize("op", [op for op in ALL if op.differentiable], ids=str)
every_batch = pytest.mark.parametrize("batch", LENGTHS)


@on_numpy
@every_batch
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_numpy_values(op, batch, dtype, rng, answer):
    args = as_numpy(op.sample(rng, LENGTHS[batch]), dtype)
    result = op.call(*args)
    expected = answer(lambda: map_arrays(plain, op.reference(*as_torch(args, "float64"))))
    assert_close(result, expected, TOLERANCE[dtype])
    for array in arrays_of(result):
        assert isinstance(array, np.ndarray)
        assert not is_float(array) or array.dtype == dtype


@every_operator
@every_batch
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_torch_values_and_gradients(op, batch, dtype, rng):
    args = as_torch(op.sample(rng, LENGTHS[batch]), dtype)
    exact_args = as_torch(args, "float64")
    result, expected = op.call(*args), op.reference(*exact_args)
    assert_close(result, expected, TOLERANCE[dtype])
    for array in arrays_of(result):
        assert torch.is_tensor(array)
        assert not is_float(array) or array.dtype == getattr(torch, dtype)
    if op.differentiable:
        assert_close(gradients(result, args), gradients(expected, exact_args), TOLERANCE[dtype])


def _strided(array):
    return np.repeat(array[..., None], 2, axis=-1)[..., 0]


def _backwards(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def _big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


def _narrow_integers(array):
    return array.astype(np.int16) if array.dtype.kind == "i" else array


def _unsigned_integers(array):
    return array.astype(np.uint64) if array.dtype.kind == "i" and (array >= 0).all() else array


@on_numpy
@pytest.mark.parametrize(
    "disguise",
    [
        _strided,
        _backwards,
        _read_only,
        _unaligned,
        _big_endian,
        _narrow_integers,
        _unsigned_integers,
    ],
)
def test_storage_does_not_matter(op, disguise, rng):
    args = as_numpy(op.sample(rng, LENGTHS["mixed"]), "float32")
    assert_close(op.call(*map_arrays(disguise, args)), op.call(*args), 0)


@on_numpy
def test_memory_mapped_input(op, rng, tmp_path):
    def mapped(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    args = op.sample(rng, LENGTHS["mixed"])
    assert_same_bits(op.call(*map_arrays(mapped, args)), op.call(*args))


@every_operator
def test_strided_tensors_match_and_inputs_stay_unchanged(op, rng):
    sample = op.sample(rng, LENGTHS["mixed"])
    args = as_torch(sample, "float32")
    strided = map_arrays(lambda tensor: torch.stack([tensor, tensor], -1)[..., 0], args)
    results = op.call(*args), op.call(*strided)
    assert_same_bits(*results)
    if op.differentiable:
        assert_same_bits(*(gradients(result, args) for result in results))
    assert_same_bits(args, as_torch(sample, "float32"))


@every_operator
def test_same_bits_at_any_thread_count(op, rng, use_threads):
    args = as_torch(op.sample(rng, rng.integers(0, 30, 40).tolist()), "float32")
    outcomes = []
    for count in (1, 2, 5):
        use_threads(count)
        result = op.call(*args)
        outcomes.append((result, gradients(result, args) if op.differentiable else []))
    assert_same_bits(outcomes[1], outcomes[0])
    assert_same_bits(outcomes[2], outcomes[0])


@differentiable
@every_batch
def test_second_derivative(op, batch):
    def second_derivative(function):
        args = as_torch(op.sample(np.random.default_rng(0), LENGTHS[batch]), "float64")
        leaves = [array for array in arrays_of(args) if is_float(array)]
        loss = sum(out.square().sum() for out in arrays_of(function(*args)) if is_float(out))
        loss = loss + sum(leaf.square().sum() for leaf in leaves)  # a reference may use none
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return gradients(first, leaves)

    expected = second_derivative(op.smooth_reference or op.reference)
    assert_close(second_derivative(op.call), expected, 1e-9)


@every_operator
def test_bad_input(op, rng):
    cases = list(op.bad(*op.sample(rng, LENGTHS["mixed"])))
    assert cases
    for args, error, pattern in cases:
        if op.takes_numpy:
            with pytest.raises(error, match=pattern):
                op.call(*args)
        with pytest.raises(error, match=pattern):
            op.call(*as_torch(args, "float64"))
