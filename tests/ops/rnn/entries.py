from tests.ops.rnn.cases import Case
from tests.table import Operator, map_arrays


def _bad(x, state, weights):
    def without(name):
        return {key: value for key, value in weights.items() if key != name}

    w_hh = weights["weight_hh_l0"]
    rows, width = w_hh.shape
    yield (x.values, state, weights), TypeError, "x must be a Ragged"
    yield (x.with_values(x.values[:, 1:]), state, weights), ValueError, r"\(37, 4\).*\(rows, 5\)"
    yield (x.with_values(x.values.astype(int)), state, weights), TypeError, "x must be float.*int64"
    short = map_arrays(lambda part: part[:, 1:], state)
    yield (x, short, weights), ValueError, r"state h has shape \(\d, 6, \d\).*\(\d, 7, \d\)"
    yield (x, (short,) * 3, weights), TypeError, "the state of"
    yield (
        (x, state, without("bias_hh_l0")),
        ValueError,
        rf"'bias_hh_l0', of shape \({rows},\), is missing",
    )
    yield (x, state, without("weight_ih_l0")), ValueError, "'weight_ih_l0'.*is missing"
    misnamed = without("weight_hh_l0") | {"w_hh": w_hh}
    yield (x, state, misnamed), ValueError, rf"'weight_hh_l0', of shape .*w_hh \({rows}, {width}\)"
    yield (x, state, weights | {"extra": w_hh}), ValueError, "'extra'.*has no place"
    narrow = weights | {"weight_hh_l0": w_hh[:, 1:]}
    yield (
        (x, state, narrow),
        ValueError,
        rf"weight_hh_l0 .*\({rows}, {width - 1}\).*\({rows}, {width}\)",
    )


_CASES = {
    "lstm": Case("lstm", layers=2, directions=2),
    "lstmp": Case("lstm", {"peepholes": True, "cell_clip": 0.75}, projection=3),
    "gru": Case("gru", directions=2),
    "gru-reset-before": Case("gru", {"reset_after": False, "reverse": True}),
    "rnn": Case("rnn_tanh"),
    # On a GPU, cuDNN takes "gru" and "rnn". These two reach the same cells' Triton kernels.
    "gru-other-update": Case("gru", {"update_keeps_state": False}, directions=2),
    "rnn-sigmoid": Case("rnn_tanh", {"candidate_activation": "sigmoid"}),
}
ENTRIES = [
    Operator(name, case.call, case.reference, case.sample, _bad) for name, case in _CASES.items()
]
ENTRIES += [
    Operator(
        f"frozen-{name}", case.call_frozen, case.reference, case.sample, _bad, differentiable=False
    )
    for name, case in _CASES.items()
    if name in ("lstm", "gru")
]
