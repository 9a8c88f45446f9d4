"""The check, for any back end, that a NaN or an infinity stays with the queries that see it."""

import torch

from tests.ops.attention import reference
from tests.ops.attention.entries import attention, sample
from tests.table import as_torch, assert_same_bits

MASKS = [{"causal": True}, {"window": (2, 1)}, {"causal": True, "chunk": 4}]


def assert_hidden_key_is_ignored(options, wild, rows, rng, device="cpu"):
    key = rows * 2 // 3
    sees = reference.sight(rows, rows, **options)[1][:, key]
    drawn = *sample(rng, [rows]), rng.standard_normal((2, 5))
    upstream = torch.from_numpy(rng.standard_normal((rows, 2, 5))).float()

    def run(spoilt):
        arrays = [x.with_values(x.values.copy()) for x in drawn[:3]]
        for at in spoilt:
            arrays[at].values[key] = wild
        args = as_torch((*arrays, drawn[3]), "float32", device)
        leaves, out = [*(x.values for x in args[:3]), args[3]], attention(*args, **options).values
        of_all = torch.autograd.grad(out, leaves[0], upstream.to(device), retain_graph=True)
        of_blind = torch.autograd.grad(out, leaves, (upstream * ~sees[:, None, None]).to(device))
        out = out.detach().cpu()
        assert not spoilt or not out[sees].isfinite().all()
        return [x.cpu() + 0.0 for x in (out[~sees], of_all[0].cpu()[~sees], *of_blind)]  # -0 is 0

    clean = run([])
    for spoilt in ([1], [2]):
        assert_same_bits(run(spoilt), clean)
