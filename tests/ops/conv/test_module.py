import pickle

import pytest
import torch

from nopad import Ragged, nn
from tests.table import assert_close, assert_same_bits, gradients

LENGTHS = [9, 14, 7]


def _batch(lengths=LENGTHS):
    rows = torch.randn(sum(lengths), 4, dtype=torch.float64, requires_grad=True)
    return Ragged.from_lengths(rows, lengths)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": "same", "dilation": 1, "bias": False},
        {"padding": 2, "stride": 3, "dilation": 2, "groups": 2},
        {"padding": "valid", "groups": 4},
    ],
    ids=str,
)
def test_matches_torch(options):
    ours, theirs = (kind(4, 8, 4, **options).double() for kind in (nn.Conv1d, torch.nn.Conv1d))
    ours.load_state_dict(theirs.state_dict())
    result = ours(x := _batch())
    expected = Ragged.from_list([theirs(rows.T).T for rows in x])
    assert_close(result, expected, 1e-11)
    found = gradients(result, [x, *ours.parameters()])
    assert_close(found, gradients(expected, [x, *theirs.parameters()]), 1e-11)
    assert_same_bits(ours(x[0].T[None]), theirs(x[0].T[None]))


@pytest.mark.parametrize("padding", ["causal", (1, 4)])
def test_uneven_padding_serves_dense_input_too(padding):
    layer = pickle.loads(pickle.dumps(nn.Conv1d(4, 3, 3, 2, padding, 2, dtype=torch.float64)))
    assert_close(layer(x := _batch()), Ragged.from_list([layer(rows.T).T for rows in x]), 1e-11)
    assert f"padding={padding}" in repr(layer)
    with pytest.raises(ValueError, match=r"has padding=.*, which torch's layer lacks"):
        nn.to_torch(layer)


def test_a_ragged_is_padded_only_with_zeros():
    with pytest.raises(ValueError, match="padding_mode is 'reflect'"):
        nn.Conv1d(4, 3, 3, padding=1, padding_mode="reflect")(_batch())


@pytest.mark.parametrize("stride", [1, 2])
def test_one_graph_serves_every_batch(stride):
    layer = nn.Conv1d(4, 8, 3, stride, 1, groups=4).double()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, x in (("default", _batch(LENGTHS * 2)), ("fail_on_recompile", _batch([13, 0]))):
        with torch.compiler.set_stance(stance):
            results = compiled(x), layer(x)
        assert_same_bits(*((y, gradients(y, [x, layer.weight])) for y in results))
