"""The recurrent cells as their equations read, one sequence and one step at a time."""

import torch

from nopad import Ragged

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "identity": lambda x: x,
}


def _clip(x, bounds, nan_too=False):
    if bounds is None:
        return x
    low, high = bounds if isinstance(bounds, tuple) else (-bounds, bounds)
    return (torch.where(x.isnan(), low, x) if nan_too else x).clamp(low, high)


def _step(mode, w, a, h, c, options):
    """`a` is the input product. Returns the new h and c."""
    gate = ACTIVATIONS[options.get("gate_activation", "sigmoid")]
    default = "relu" if mode == "rnn_relu" else "tanh"
    candidate = ACTIVATIONS[options.get("candidate_activation", default)]
    w_hh = w("weight_hh")
    b_hh = w("bias_hh", torch.zeros_like(a))
    a, b = a + w("bias_ih", 0), w_hh @ h + b_hh
    if mode == "lstm":
        i, f, g, o = (a + b).chunk(4)
        p_i, p_f, p_o = w("weight_peephole", [None] * 3)
        if p_i is not None:
            i, f = i + p_i * c, f + p_f * c
        c = gate(f) * c + gate(i) * candidate(g)
        c = _clip(c, options.get("cell_clip"), options.get("clip_nan", False))
        h = gate(o if p_o is None else o + p_o * c)
        h = h * ACTIVATIONS[options.get("cell_activation", "tanh")](c)
        if w("weight_hr") is not None:
            h = ACTIVATIONS[options.get("proj_activation", "identity")](w("weight_hr") @ h)
        return _clip(h, options.get("proj_clip")), c
    if mode == "gru":
        (a_r, a_z, a_n), (b_r, b_z, b_n) = a.chunk(3), b.chunk(3)
        r, z = gate(a_r + b_r), gate(a_z + b_z)
        if options.get("reset_after", True):
            n = candidate(a_n + r * b_n)
        else:
            n = candidate(a_n + w_hh.chunk(3)[2] @ (r * h) + b_hh.chunk(3)[2])
        keep = z if options.get("update_keeps_state", True) else 1 - z
        return keep * h + (1 - keep) * n, c
    return candidate(a + b), c


def _direction(mode, w, x, lengths, h0, c0, backwards, options):
    ys, cells, hs, cs = [h0[:0]], [c0[:0]], [h0[:0]], [c0[:0]]
    for sequence, h, c in zip(x.split(lengths) if lengths else [], h0, c0, strict=True):
        steps = []
        for row in sequence.flip(0) if backwards else sequence:
            h, c = _step(mode, w, row, h, c, options)
            steps.append((h[None], c[None]))
        for y, cell in reversed(steps) if backwards else steps:
            ys.append(y)
            cells.append(cell)
        hs.append(h[None])
        cs.append(c[None])
    return [torch.cat(parts) for parts in (ys, cells, hs, cs)]


def recur(mode, x, state, weights, **options):
    """Returns (y, cells, (h, c)) for an LSTM, else (y, h)."""
    directions = 2 if "weight_hh_l0_reverse" in weights else 1
    h0, c0 = state if mode == "lstm" else (state, state)
    values, lengths, finals = x.values, x.lengths.tolist(), []
    for layer in range(len(h0) // directions):
        results = []
        for direction, suffix in enumerate(["", "_reverse"][:directions]):

            def w(role, default=None, name=f"_l{layer}{suffix}"):
                return weights.get(role + name, default)

            if layer == 0 and options.get("preprojected"):
                products = values.chunk(directions, dim=1)[direction]
            else:
                products = values @ w("weight_ih").T
            own = layer * directions + direction
            backwards = direction == 1 or options.get("reverse", False)
            results.append(
                _direction(mode, w, products, lengths, h0[own], c0[own], backwards, options)
            )
        values, cells = (torch.cat([result[i] for result in results], dim=1) for i in (0, 1))
        finals += [result[2:] for result in results]
    h, c = (torch.stack(parts) for parts in zip(*finals, strict=True))
    y = Ragged(values, *x.lod)
    return (y, Ragged(cells, *x.lod), (h, c)) if mode == "lstm" else (y, h)
