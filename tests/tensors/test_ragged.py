import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils import _pytree

from nopad import Ragged

LOD = [[0, 2, 2, 4], [0, 2, 2, 3, 6]]
NESTED = [[[0, 1], []], [], [[2], [3, 4, 5]]]


@pytest.fixture(params=[np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def kind(request):
    return request.param


def as_lists(item):
    return [as_lists(part) for part in item] if isinstance(item, Ragged) else item.tolist()


def test_constructors_agree(kind):
    values = kind(np.array([5, 6, 7]))
    for ragged in (
        Ragged(values, [0, 2, 2, 3]),
        Ragged(values, torch.tensor([0, 2, 2, 3], dtype=torch.int32)),
        Ragged.from_lengths(values, np.array([2, 0, 1], np.uint8)),
        Ragged.from_list([values[:2], [], values[2:]]),
        Ragged.from_padded(kind(np.array([[5, 6], [9, 9], [7, 9]])), [2, 0, 1]),
    ):
        assert as_lists(ragged) == [[5, 6], [], [7]]
        assert ragged.lengths.tolist() == [2, 0, 1]
        assert type(ragged.values) is type(ragged.offsets) is type(values)
        assert ragged.values.dtype == ragged.offsets.dtype == values.dtype


def test_a_list_of_ragged_adds_a_level(kind):
    whole = Ragged(kind(np.arange(6)), *LOD)
    assert [level.tolist() for level in Ragged.from_list(whole.to_list()).lod] == LOD
    assert as_lists(whole) == NESTED


def test_empty_batches(kind):
    for empty in (
        Ragged(kind(np.empty((0, 3))), [0]),
        Ragged.from_lengths(kind(np.empty((0, 3))), []),
        Ragged.from_padded(kind(np.empty((0, 4, 3))), []),
    ):
        assert (len(empty), empty.to_list(), empty.to_padded().shape) == (0, [], (0, 0, 3))
    assert len(Ragged.from_list([])) == 0


def test_values_are_shared_and_offsets_are_copied(kind):
    values, offsets = kind(np.arange(12.0).reshape(6, 2))[::2], kind(np.array([0, 1, 3]))
    ragged = Ragged(values, offsets)
    offsets[1] = 2
    assert ragged.offsets.tolist() == [0, 1, 3]
    assert ragged.values is ragged.with_lod([0, 3]).values is values
    assert ragged.with_values(values * 2).offsets is ragged.offsets
    for view in (ragged[1], ragged[1:].values, ragged.to_list()[1]):
        assert np.shares_memory(np.asarray(view), np.asarray(values))


def test_it_is_immutable():
    ragged = Ragged(np.arange(6), *LOD)
    for derived in (ragged, ragged[1:], ragged[[2, 0]], ragged[0], copy.deepcopy(ragged)):
        assert not any(level.flags.writeable for level in derived.lod)
    for name in ("values", "offsets", "lod", "other"):
        with pytest.raises(AttributeError):
            setattr(ragged, name, None)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda v: Ragged(v), TypeError, "offsets are missing"),
        (lambda v: Ragged(v, []), ValueError, r"An empty batch has offsets \[0\]"),
        (lambda v: Ragged(v, [2, 1]), ValueError, "sequence 0 starts at 2"),
        (lambda v: Ragged(v, [0, 2, 1, 3]), ValueError, "sequence 1 runs from 2 to 1"),
        (lambda v: Ragged(v, [0, 1, 4]), ValueError, "sequence 1, the last, ends at 4"),
        (lambda v: Ragged(v, [0, 3], [0, 1, 3]), ValueError, "level 0 must cover all 2 sequences"),
        (lambda v: Ragged(v, [0.0, 3.0]), TypeError, "must hold integers"),
        (lambda v: Ragged(v, np.array([[0, 3]])), ValueError, "vector"),
        (lambda v: Ragged(v[0], [0]), ValueError, "is a scalar"),
        (lambda v: Ragged.from_lengths(v, [4, -1]), ValueError, "sequence 1 .* length is -1"),
        (lambda v: Ragged.from_lengths(v, [2**62] * 4 + [3]), ValueError, "must not fall"),
        (lambda v: Ragged.from_padded(v[None], [4]), ValueError, "sequence 0 has length 4"),
        (lambda v: Ragged.from_padded(v[None], [1, 1]), ValueError, "lengths has shape"),
        (lambda v: Ragged.from_list([v, v[:, None]]), ValueError, "item 1 has shape"),
        (lambda v: Ragged.from_list([v, Ragged(v, [0, 3])]), ValueError, "equally many levels"),
        (lambda v: Ragged.from_list([np.ones(1), torch.ones(1)]), TypeError, "is a tensor"),
        (lambda v: Ragged(v, [0, 3]).with_values(v[:2]), ValueError, "values has 2 rows"),
        (lambda v: Ragged(v, [0, 1, 3]).to_padded(length=1), ValueError, "sequence 1 has 2 rows"),
        (lambda v: Ragged(v, [0, 3]).to_padded([1, 2]), ValueError, "pad_value has shape"),
        (lambda v: Ragged(v, [0, 3])[1], IndexError, "index 1 is out of range for 1 items"),
        (lambda v: Ragged(v, [0, 3])[[0, -2]], IndexError, "index -2 is out of range"),
        (lambda v: Ragged(v, [0, 3])[[True, False]], IndexError, "the mask has shape"),
        (lambda v: Ragged(v, [0, 3])[0, 0], TypeError, "only the outermost level"),
        (lambda v: Ragged(v, [0, 3])[0.0], TypeError, "must hold integers"),
    ],
)
def test_bad_arguments(kind, build, error, message):
    with pytest.raises(error, match=message):
        build(kind(np.arange(3.0)))


@st.composite
def nested_batches(draw):
    """A Ragged of one to three levels, and the same as plain lists."""
    lod, count = [], draw(st.integers(0, 5))
    for _ in range(draw(st.integers(1, 3))):
        lod.append(
            np.cumsum([0, *draw(st.lists(st.integers(0, 3), min_size=count, max_size=count))])
        )
        count = int(lod[-1][-1])
    lists = list(range(count))
    for level in reversed(lod):
        lists = [lists[level[i] : level[i + 1]] for i in range(len(level) - 1)]
    return Ragged(draw(st.sampled_from([np.arange, torch.arange]))(count), *lod), lists


@given(nested_batches(), st.slices(7), st.randoms())
def test_indexing_matches_lists(batch, span, random):
    ragged, lists = batch
    count = len(lists)
    mask = [random.random() < 0.5 for _ in lists]
    picks = [random.randrange(-count, count) for _ in lists]
    assert [as_lists(ragged[i]) for i in range(-count, count)] == lists * 2
    for key, expected in (
        (span, lists[span]),
        (np.array(mask, bool), [item for item, kept in zip(lists, mask, strict=True) if kept]),
        (picks, [lists[i] for i in picks]),
        (torch.tensor(picks), [lists[i] for i in picks]),
    ):
        chosen = ragged[key]
        assert as_lists(Ragged(chosen.values, *chosen.lod)) == expected


def test_padding(kind):
    ragged = Ragged.from_lengths(kind(np.arange(6.0).reshape(3, 2)), [2, 0, 1])
    assert ragged.to_padded(-1)[:, :, 0].tolist() == [[0, 2], [-1, -1], [4, -1]]
    assert ragged.to_padded([8, 9], length=3)[2].tolist() == [[4, 5], [8, 9], [8, 9]]
    assert as_lists(Ragged.from_padded(ragged.to_padded(np.nan), [2, 0, 1])) == as_lists(ragged)


@pytest.mark.parametrize("pad_value", [-100, np.int64(256), 0.5, np.nan, -np.inf, [0, -1]])
def test_padding_that_integers_cannot_hold_is_refused(kind, pad_value):
    tokens = Ragged.from_lengths(kind(np.ones((1, 2), np.uint8)), [1, 0])
    assert tokens.to_padded(255.0).tolist() == [[[1, 1]], [[255, 255]]]
    with pytest.raises(ValueError, match="which uint8 cannot hold"):
        tokens.to_padded(pad_value)


def test_an_empty_item_sets_neither_dtype_nor_row_shape(kind):
    for row in (2**40 + 1, [1, 2]):
        joined = Ragged.from_list([kind([]), kind([row]), []])
        assert (joined.values.dtype, as_lists(joined)) == (kind(row).dtype, [[], [row], []])
    empty = kind(np.empty(0, np.int32))
    assert Ragged.from_list([[], empty]).values.dtype == empty.dtype


def test_levels_in_one_list_are_refused_with_the_remedy(kind):
    values = kind(np.arange(6))
    for lod in (LOD, Ragged(values, *LOD).lod):
        with pytest.raises(TypeError, match=r"Ragged\(values, \*lod\)"):
            Ragged(values, lod)


def test_gradients_pass_through():
    def shuffle(values):
        ragged = Ragged.from_list(Ragged.from_lengths(values, [2, 0, 1]).to_list())[[2, 0, 0]]
        return Ragged.from_padded(ragged.to_padded(), [1, 1, 2])[1:].values

    assert torch.autograd.gradcheck(shuffle, torch.randn(3, 2).double().requires_grad_())


def test_moving_leaves_offsets_on_the_host():
    moved = Ragged(np.arange(6.0), *LOD).to("meta", torch.float16)
    assert (moved.values.device.type, moved.values.dtype) == ("meta", torch.float16)
    assert [level.tolist() for level in moved.lod] == LOD


def test_pinning_copies_only_the_values(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # the real one needs a GPU
    ragged = Ragged(torch.arange(6), *LOD)
    (pinned,) = torch.utils.data._utils.pin_memory.pin_memory([ragged])
    assert as_lists(pinned) == NESTED
    assert pinned.values is not ragged.values
    assert pinned.offsets is ragged.offsets


def test_pickles_name_only_the_public_path(kind):
    data = pickle.dumps(Ragged(kind(np.arange(6)), *LOD))
    assert b"nopad.tensors" not in data
    assert as_lists(pickle.loads(data)) == NESTED


def test_torch_loads_it_with_weights_only():
    file = io.BytesIO()
    torch.save(Ragged(torch.arange(6), *LOD), file)
    file.seek(0)
    assert as_lists(torch.load(file, weights_only=True)) == NESTED


def test_it_is_a_pytree():
    ragged = Ragged(torch.arange(6), *LOD)
    assert [leaf.tolist() for leaf in _pytree.tree_leaves(ragged)] == [[*range(6)], *LOD]
    assert as_lists(_pytree.tree_map(torch.clone, {"x": ragged})["x"]) == NESTED
    assert repr(_pytree.tree_map(len, ragged)) == "Ragged(6, (4, 5))"


def test_repr():
    assert repr(Ragged(np.arange(6), *LOD)) == (
        "Ragged(int64[6], numpy, lengths=[[2, 0, 2], [2, 0, 1, 3]])"
    )
    assert repr(Ragged.from_lengths(torch.ones(45, 2), range(10))) == (
        "Ragged(float32[45, 2], torch, cpu, lengths=[0, 1, 2, 3, ..., 7, 8, 9])"
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_graph_serves_all_batches(mode, rng):
    graphs = []

    def step(x):
        x = Ragged(x.with_values(x.values * 2).values, x.offsets)
        return Ragged.from_lengths(x.values + len(x), x.lengths)

    def count_graphs(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(step, backend=count_graphs, fullgraph=True, dynamic=True)
    with mode():
        for count in range(4, 10):
            lengths = rng.integers(2, 6, count)
            x = Ragged.from_lengths(torch.randn(lengths.sum(), 3), lengths)
            assert as_lists(compiled(x)) == as_lists(step(x))
    assert len(graphs) == 1
