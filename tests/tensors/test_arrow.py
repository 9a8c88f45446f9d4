import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given

from nopad import Ragged
from tests.tensors.test_ragged import NESTED, as_lists, nested_batches

LISTS = [[1, 2], [], [3], [4, 5, 6]]


@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_slices_are_views(list_type):
    array = pa.array(LISTS, list_type(pa.int16()))
    for column in (array[2:], pa.chunked_array([array[:0], array[2:]])):
        ragged = Ragged.from_arrow(column)
        assert (as_lists(ragged), ragged.values.dtype) == (LISTS[2:], np.int16)
        assert np.shares_memory(ragged.values, array.values.to_numpy())


@given(nested_batches())
def test_round_trip_whole_sliced_and_chunked(batch):
    ragged, lists = batch
    array = ragged.to_arrow()
    array.validate(full=True)
    assert array.to_pylist() == as_lists(Ragged.from_arrow(array)) == lists
    chunked = Ragged.from_arrow(pa.chunked_array([array[2:], array[1:3]]))
    assert as_lists(chunked) == lists[2:] + lists[1:3]
    assert len(chunked.lod) == len(ragged.lod)


@pytest.mark.parametrize("row", [(), (2,), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float64, ">i4"])
def test_row_shapes_and_dtypes_survive(rng, row, dtype):
    ragged = Ragged.from_lengths(rng.integers(0, 2, (4, *row)).astype(dtype), [1, 0, 3])
    back = Ragged.from_arrow(ragged.to_arrow()[1:])
    assert (back.values.shape, back.values.dtype.name) == ((3, *row), ragged.values.dtype.name)
    assert as_lists(back) == as_lists(ragged[1:])


def test_to_arrow_does_not_copy():
    values = torch.randn(3, 2, requires_grad=True)
    back = Ragged.from_arrow(Ragged(values, [0, 3]).to_arrow())
    assert back.values.ctypes.data == values.data_ptr()


def test_fixed_size_lists_above_the_rows_are_levels():
    outer = Ragged.from_arrow(pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:])
    assert (as_lists(outer), outer.values.shape) == ([[3, 4]], (2,))
    lists = [[[[1], []]], []]
    middle = Ragged.from_arrow(pa.array(lists, pa.list_(pa.list_(pa.list_(pa.int8()), 2))))
    assert (as_lists(middle), len(middle.lod)) == (lists, 3)


def test_columns_without_values():
    assert as_lists(Ragged.from_arrow(pa.array([[], []]))) == [[], []]
    assert Ragged.from_arrow(pa.chunked_array([], pa.list_(pa.int8()))).values.dtype == np.int8


def test_parquet_and_foreign_streams(tmp_path):
    pq.write_table(pa.table({"ids": NESTED}), tmp_path / "t.parquet", row_group_size=2)
    column = pq.read_table(tmp_path / "t.parquet")["ids"]

    class Series:
        def __arrow_c_stream__(self, requested_schema=None):
            return column.__arrow_c_stream__(requested_schema)

    assert as_lists(Ragged.from_arrow(column)) == as_lists(Ragged.from_arrow(Series())) == NESTED


@pytest.mark.parametrize(
    ("last", "path"), [(None, "[2]"), ([[], None], "[2][1]"), ([[], [1, None]], "[2][1][1]")]
)
def test_nulls_are_refused_by_name(last, path):
    array = pa.array([[[1]], [], last])
    for column in (array, pa.chunked_array([array[:1], array[1:]])):
        with pytest.raises(ValueError, match=re.escape(f"sequence 2 has a null at array{path},")):
            Ragged.from_arrow(column)
    assert as_lists(Ragged.from_arrow(array[:2])) == [[[1]], []]


@pytest.mark.parametrize(
    "array",
    [
        LISTS,
        pa.array([1, 2]),
        pa.array([["a"]]),
        pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
        pa.table({"ids": LISTS}),
        pa.record_batch({"ids": LISTS}),
    ],
)
def test_other_types_are_refused(array):
    with pytest.raises(TypeError, match=r"Ragged\.from_arrow: array must"):
        Ragged.from_arrow(array)


def test_dtypes_that_arrow_lacks_are_refused():
    with pytest.raises(TypeError, match="bfloat16, which Arrow lacks"):
        Ragged(torch.ones(1).bfloat16(), [0, 1]).to_arrow()
