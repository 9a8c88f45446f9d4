"""Look-ups, the CRF and the sequence operators in ONNX, and the refusal of the others."""

import pytest
import torch
from torch.testing import assert_close

import nopad
from nopad import Ragged, nn
from tests.torch_bridge.export.files import OTHER_LENGTHS, Exported, batch

pytestmark = pytest.mark.filterwarnings("ignore")


def test_look_ups(dynamo):
    table = nn.Embedding(7, 4, padding_idx=0)

    def run(ids):
        modes = [nopad.take(table.weight, 3 * ids - 9, 1, mode=mode) for mode in ("clip", "wrap")]
        return table(ids), nopad.take(table.weight, -ids), *modes

    exported = Exported(dynamo, run, (torch.randint(7, (5, 2)),), [[0, 1]], table)
    exported.assert_agrees(torch.randint(7, (9, 3)))
    for bad in -1, 7:
        with pytest.raises(Exception, match=r"out of (data )?(bounds|range)"):
            exported(torch.tensor([[bad]]))


def test_embedding_bags(dynamo):
    table = nn.EmbeddingBag(7, 4, mode="sum", padding_idx=0)

    def run(weights, offsets):
        ids = Ragged((weights * 3).abs().long() % 7, offsets)
        pooled = [nopad.embedding_bag(table.weight, ids, mode) for mode in ("mean", "max")]
        return *pooled, table(ids, per_sample_weights=weights)

    exported = Exported(dynamo, run, batch([2, 3]), [[0], [0]], table)
    for lengths in OTHER_LENGTHS:
        exported.assert_agrees(*batch(lengths))


def test_max_norm_limits_rows_that_the_example_lacks(dynamo):
    tables = torch.nn.ModuleList(
        [nn.Embedding(7, 4, max_norm=2.0), nn.EmbeddingBag(7, 4, max_norm=3.0, norm_type=1)]
    )

    def run(ids):
        return [table(ids) for table in tables]

    exported = Exported(dynamo, run, (torch.zeros(2, 3, dtype=torch.int64),), [[0]], tables)
    exported.assert_agrees(torch.arange(12).view(4, 3) % 7)


def test_sequence_operators(dynamo):
    def run(values, offsets):
        x, modes = Ragged(values, offsets), ["sum", "mean", "sqrt", "max", "min", "first", "last"]
        pooled = [nopad.sequence_pool(x, mode, pad_value=-2) for mode in modes]
        moved = nopad.sequence_reverse(x).values, nopad.sequence_expand(pooled[0], x)
        return *pooled, *moved, nopad.sequence_softmax(x).values

    exported = Exported(dynamo, run, batch([2, 3], 2, 3), [[0], [0]])
    for lengths in OTHER_LENGTHS:
        values, offsets = batch(lengths, 2, 3)
        values[1:2, 0], values[5:6, 0], values[-1:, 1] = torch.nan, -torch.inf, -torch.inf
        exported.assert_agrees(values, offsets)
    for bad in [1, 3], [0, 2], [0, 2, 1, 3]:
        with pytest.raises(Exception, match="offsets must rise" if dynamo else "out of"):
            exported(torch.randn(3, 2, 3), torch.tensor(bad))


def test_crf_on_ragged_input(dynamo):
    masks = nopad.crf_constraints(["O", "B-X", "I-X", "E-X", "S-X"], scheme="BIOES")
    crf = nn.CRF(5, constraints=masks)

    def run(values, offsets):
        x, whole = Ragged(values, offsets), Ragged(values.round(), offsets)
        tied = nopad.crf_decode(whole, crf.transition_constraints)
        marginals = nopad.crf_marginals(
            x, crf.transitions + crf.transition_constraints, crf.start_constraints
        )
        return crf.decode(x).values, tied.values, marginals.values

    exported = Exported(dynamo, run, batch([2, 3], 5), [[0], [0]], crf)
    for lengths in [*OTHER_LENGTHS, [60, 45]]:
        exported.assert_agrees(*batch(lengths, 5))
    with pytest.raises(Exception, match="no allowed path" if dynamo else "out of"):
        exported(torch.full((1, 5), -torch.inf), torch.tensor([0, 1]))


@pytest.mark.parametrize("batch_first", [False, True])
def test_crf_on_padded_input(batch_first, dynamo):
    crf = nn.CRF(3, batch_first)

    def run(scores, mask):
        marginals = crf.marginals(scores), crf.marginals(scores, mask)
        return crf.decode(scores), crf.decode(scores, mask), *marginals

    example = torch.randn(5, 2, 3), torch.ones(5, 2, dtype=torch.bool)
    scores, mask = torch.randn(7, 4, 3), torch.rand(7, 4) < 0.7
    mask[0] = mask[:, 0] = False
    exported = Exported(dynamo, run, example, [[0, 1], [0, 1]], crf)
    whole, masked, *_ = exported(scores, mask)
    assert whole.tolist() == crf.decode(scores)
    assert torch.equal(masked != -1, mask if batch_first else mask.T)
    assert [tags[tags != -1].tolist() for tags in masked] == crf.decode(scores, mask)
    for first, second in (7, 4), (0, 4), (7, 0), (0, 0):
        part, on = scores[:first, :second], mask[:first, :second]
        assert_close(exported(part, on)[2:], [crf.marginals(part), crf.marginals(part, on)])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("crf_loss", lambda x: nopad.crf_loss(x, x.with_values(x.values.argmax(1)), torch.eye(3))),
        ("greedy_decode", lambda x: nopad.ctc_greedy_decode(x).values),
    ],
)
def test_other_operators_are_refused_by_name(name, call, dynamo):
    with pytest.raises(Exception, match=f"{name} cannot be exported to ONNX"):
        Exported(dynamo, lambda *x: call(Ragged(*x)), batch([2, 3], 3), [[0], [0]])
