import pytest
import torch

from nopad import Ragged, nn
from tests.table import assert_close, assert_same_bits, gradients


def _batch(lengths, width=8):
    rows = torch.randn(sum(lengths), width, dtype=torch.float64, requires_grad=True)
    return Ragged.from_lengths(rows, lengths)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 3, "vdim": 5}], ids=str)
def test_matches_torch(options, causal):
    kinds = nn.MultiheadAttention, torch.nn.MultiheadAttention
    ours, theirs = (kind(8, 2, **options).double() for kind in kinds)
    for parameter in theirs.parameters():  # biases start at zero
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    args = _batch([3, 6, 1]), _batch([4, 2, 5], ours.kdim), _batch([4, 2, 5], ours.vdim)

    def alone(q, k, v):
        mask = torch.ones(len(q), len(k), dtype=torch.bool).triu(1) if causal else None
        return theirs(q, k, v, attn_mask=mask)[0]

    result, weights = ours(*args, is_causal=causal, align="start")
    expected = Ragged.from_list([*map(alone, *args)])
    assert weights is None
    assert_close(result, expected, 1e-11)
    found = gradients(result, [args, *ours.parameters()])
    assert_close(found, gradients(expected, [args, *theirs.parameters()]), 1e-11)
    assert_same_bits(*(layer(*(x[0] for x in args)) for layer in (ours, theirs)))


@pytest.mark.parametrize("training", [False, True])
def test_serves_in_torchs_transformer(training):
    model = torch.nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True).double().train(training)
    source, target = _batch([3, 6, 1]), _batch([4, 2, 5])

    def alone(source, target):
        return model(source, target, tgt_mask=torch.ones(2 * [len(target)]).triu(1).bool())

    expected = Ragged.from_list([*map(alone, source, target)])
    nn.convert(model)
    with torch.set_grad_enabled(training):
        assert_close(model(source, target, tgt_is_causal=True), expected, 1e-11)


def test_drops_only_in_training():
    layer, x = nn.MultiheadAttention(8, 2, dropout=1.0).double(), _batch([3, 0, 2])
    assert not layer(x, x, x)[0].values.any()
    assert layer.eval()(x, x, x)[0].values.all()


def test_refuses_what_a_ragged_cannot_honour():
    layer, x = nn.MultiheadAttention(8, 2).double(), _batch([3])
    for name in ("attn_mask", "key_padding_mask"):
        with pytest.raises(ValueError, match="takes no key_padding_mask or attn_mask"):
            layer(x, x, x, **{name: torch.zeros(3, 3)})
    for name in ("add_bias_kv", "add_zero_attn"):
        with pytest.raises(ValueError, match="only on dense tensors"):
            nn.MultiheadAttention(8, 2, **{name: True})(x, x, x)
    with pytest.raises(TypeError, match="key must be a Ragged"):
        layer(x, x.values, x)
    with pytest.raises(ValueError, match=r"value\.values has shape"):
        layer(x, x, _batch([3], 4))


def test_one_graph_serves_every_batch():
    layer = nn.MultiheadAttention(8, 2, dropout=0.5).double()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")

    def run(model, x):
        torch.manual_seed(0)
        y = model(x, x, x, is_causal=True)[0]
        return y, gradients(y, [x, *layer.parameters()])

    for stance, x in (("default", _batch([3, 6])), ("fail_on_recompile", _batch([5, 0, 7, 1]))):
        with torch.compiler.set_stance(stance):
            assert_close(run(compiled, x), run(layer, x), 1e-11)


def test_a_jagged_tensor_is_told_the_way():
    nested = Ragged.from_lengths(torch.randn(5, 8), [3, 2]).to_nested()
    with pytest.raises(TypeError, match=r"Ragged.from_nested\(query\)"):
        nn.MultiheadAttention(8, 2, batch_first=True)(nested, nested, nested)


def test_the_newest_rows_attend_to_a_cache():
    layer, x = nn.MultiheadAttention(8, 2), Ragged.from_lengths(torch.randn(5, 8), [3, 2])
    newest = Ragged.from_lengths(x.values[[2, 4]], [1, 1])
    with pytest.raises(ValueError, match="needs align"):
        layer(newest, x, x, is_causal=True)
    found, expected = (layer(q, x, x, is_causal=True, align="end")[0].values for q in (newest, x))
    torch.testing.assert_close(found, expected[[2, 4]])
