"""The compiled look at a call's arguments: its references, its kinds, and what it will not lend."""

import ctypes
import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops import lending, operator, prepared
from nopad.ops.lending import lender

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta|deprecated)")

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)
_VERSION_2 = (ctypes.c_int64 * 7)(2, *[8] * 6)  # a table of DLPack, none of whose functions exist


def _tensor():
    return torch.tensor(ROWS)


def _kind(*given):
    return lender(True)(given)[-1]


def _misaligned():
    array = np.zeros(ROWS.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(ROWS.shape)
    array[:] = ROWS
    return array


def _escaped():
    inside = []
    torch.func.grad(lambda x: inside.append(x) or x.sum())(_tensor())
    return inside[0].detach()


def _freed(first):
    view = torch.ones(8, 3)[first : first + 4]
    view.untyped_storage().resize_(0)
    return view


# Each holds `ROWS`.
ODD = {
    "negated": lambda: torch._neg_view(-_tensor()),
    "imaginary part of a conjugate": lambda: (-1j * _tensor()).conj().imag,
    "by columns": lambda: _tensor().T.contiguous().T,
    "at an offset": lambda: torch.cat([_tensor() + 1, _tensor()])[4:],
    "escaped from torch.func": _escaped,
    "misaligned tensor": lambda: torch.from_numpy(_misaligned()),
    "misaligned array": _misaligned,
    "byte-swapped": lambda: ROWS.astype(ROWS.dtype.newbyteorder()),
    "unpickled": lambda: pickle.loads(pickle.dumps(ROWS)),
    "read-only": lambda: np.frombuffer(ROWS.tobytes(), np.float32).reshape(ROWS.shape),
    "reversed": lambda: ROWS[::-1].copy()[::-1],
}
NOT_LENT = {
    "conjugated": lambda: (1j * _tensor()).conj(),
    "zero": lambda: torch._efficientzerotensor(8, 3)[4:],
    "freed": lambda: _freed(0),
    "freed, at an offset": lambda: _freed(4),
    "coo": lambda: _tensor().to_sparse(),
    "csr": lambda: _tensor().to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([_tensor(), _tensor()[:1]]),
    "meta": lambda: _tensor().to("meta"),
    "quantised": lambda: torch.quantize_per_tensor(_tensor(), 1.0, 0, torch.qint8),
    "bfloat16": lambda: _tensor().bfloat16(),
    "more axes than NumPy has": lambda: torch.ones([1] * 65),
    "masked": lambda: np.ma.array(ROWS),
    "list": ROWS.tolist,
    "empty tuple": tuple,
}
if torch.backends.mkldnn.is_available():
    NOT_LENT["mkldnn"] = lambda: _tensor().to_mkldnn()


def _sums(values):
    return nopad.sequence_pool(Ragged.from_lengths(values, [3, 1]), "sum")


@pytest.mark.parametrize("name", ODD)
def test_an_odd_array_gives_the_clean_result_after_a_clean_one(name):
    for values in (ROWS, _tensor(), ODD[name](), ODD[name]()):
        assert _sums(values).tolist() == [[9, 12, 15], [9, 10, 11]]
        assert nopad.take(values, np.array([3, 0])).tolist() == ROWS[[3, 0]].tolist()


@pytest.mark.parametrize("name", NOT_LENT)
def test_what_kernels_cannot_read_has_no_kind_and_spoils_nothing_else(name):
    odd, clean, kind = lender(True)([NOT_LENT[name](), tensor := _tensor()])
    assert (odd, kind) == (None, None)
    assert clean.ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("first", [0, 4])
def test_freed_storage_is_refused_after_a_clean_call(first):
    _sums(_tensor())
    with pytest.raises(RuntimeError, match="storage has been freed"):
        _sums(_freed(first))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(0, 3),
        torch.ones(5, 3)[:, :0],
        torch.arange(6.0).as_strided((2, 1, 3), (3, 99, 1)),
        torch.arange(2).view(2, *[1] * 20),
        torch.tensor([True, False]),
        torch.tensor(2.5),
    ],
)
def test_a_lent_array_is_the_tensor(tensor):
    array, kind = lender(True)([tensor])
    np.testing.assert_array_equal(array, tensor.numpy(), strict=True)
    assert array.flags.carray
    assert (kind is None) == (tensor.ndim == 0)


def test_a_kind_tells_all_that_a_check_may_ask():
    def cut(values, *lengths):
        return Ragged.from_lengths(values, lengths)

    ids = np.arange(4)
    calls = [
        *[(option,) for option in (None, 1, True, 1.0, "1", (1,), (True,), (1, 1))],
        *[(ROWS.astype(dtype),) for dtype in ("f4", ">f4", "f8", "i4", "u4", "i8", "?")],
        *[(rows,) for rows in (ROWS[:3], ROWS.reshape(3, 4), ROWS.ravel(), ROWS[..., None])],
        *[(_tensor(),), (_tensor().requires_grad_(),), (torch.nn.Parameter(_tensor()),)],
        *[(cut(ROWS, 3, 1),), (cut(_tensor(), 3, 1),), (cut(ROWS.reshape(3, 4), 2, 1),)],
        *[(ROWS, None), (None, ROWS), ((1,), 1), (1, (1,)), (ids, ids), (ids, ids[:3])],
        *[(cut(ROWS, 3, 1), cut(ids, *lengths)) for lengths in [(2, 2), (4,)]],
        (cut(ROWS, 3, 1), cut(ids[:3], 2, 1)),
    ]
    kinds = {_kind(*given) for given in calls}
    assert None not in kinds
    assert len(kinds) == len(calls)
    assert _kind(cut(ROWS, 3, 1), ids) == _kind(cut(ROWS[:3], 3), ids[:3])


def test_a_kind_that_does_not_fit_is_none():
    *arrays, kind = lender(True)([ROWS] * lending._MOST_WORDS)
    assert kind is None
    assert all(array is ROWS for array in arrays)


def test_offsets_that_were_edited_have_no_kind():
    x = Ragged.from_lengths(_tensor(), [3, 1])
    x.offsets[1] = 9
    assert _kind(x) is None


def test_references_stay_level(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fresh, seen = (Ragged.from_lengths(_tensor().requires_grad_(), [3, 1]) for _ in range(2))
    offsets, option, odd = seen.offsets, (1e9, "mode"), [_freed(4), _tensor().to_sparse(), [1]]
    clean = [fresh, seen, ROWS, _tensor(), option, None]
    watched = [*clean[:-1], *odd, offsets, ROWS.dtype, Ragged, torch.Tensor, np.ndarray]
    watched += [part for x in (fresh, seen) for part in (x.values, x._shape)]

    def lend_often():
        for _ in range(300):
            assert _kind(*clean) is not None
            assert _kind(*clean, *odd) is None
        with monkeypatch.context() as patch:
            patch.setattr(lending, "shape_of", interrupt)
            with pytest.raises(KeyboardInterrupt):
                _kind(*clean)

    lend_often()
    gc.collect()
    before = [*map(sys.getrefcount, watched)]
    constants = [*map(sys.getrefcount, (None, True, False))]
    tracemalloc.start()
    lend_often()
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [*map(sys.getrefcount, watched)] == before
    np.testing.assert_allclose([*map(sys.getrefcount, (None, True, False))], constants, atol=100)
    assert kept < 300 * 16


def _later_table():
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(_VERSION_2, b"dlpack_exchange_api", None)


@pytest.mark.parametrize("table", [None, 4096, _later_table()], ids=["none", "number", "later"])
def test_without_a_known_table_tensors_take_the_long_way(table, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", table, raising=False)
    lend = lender.__wrapped__(True)
    for module in (prepared, operator):
        monkeypatch.setattr(module, "lender", lambda _: lend)
    assert lend([_tensor()]) == [None, None]
    _sums(x := _tensor().requires_grad_()).sum().backward()
    assert x.grad.eq(1).all()


def test_the_code_has_one_name_in_the_cache_whether_or_not_torch_is_loaded(run_python):
    code = "from nopad.ops.lending import _lend; print(_lend._digest)"
    _sums(_tensor())
    del lending._lend._digest
    assert run_python("-c", code).strip() == lending._lend._digest
