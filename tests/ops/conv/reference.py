"""The convolution by its definition, a sequence and a tap at a time."""

import torch

from nopad import Ragged


def sequence_conv(x, weight, bias=None, *, stride=1, padding=(0, 0), dilation=1, groups=1):
    taps = [torch.block_diag(*tap.chunk(groups)) for tap in weight.unbind(2)]
    results = []
    for rows in x:
        padded = torch.nn.functional.pad(rows, (0, 0, *padding))
        end = len(padded) - dilation * (len(taps) - 1) if len(rows) else 0
        starts = torch.arange(0, max(end, 0), stride)
        out = sum(padded[starts + t * dilation] @ tap.T for t, tap in enumerate(taps))
        results.append(out if bias is None else out + bias)
    values = torch.cat([weight.new_zeros(0, len(weight)), *results])
    return Ragged.from_lengths(values, [len(result) for result in results])
