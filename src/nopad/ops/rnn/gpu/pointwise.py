"""What the cell kernels share: their indexing, the activations and the clip."""

import triton
import triton.language as tl

# One element per thread of four warps, so the thread that reads a state is the one to replace it.
BLOCK = tl.constexpr(128)


@triton.jit
def locate(
    places: tl.tensor, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Spread a step's `count` lines of `WIDTH` columns over the threads.

    A *line* is one direction of one sequence. It indexes the state and the step's products,
    `first + line` the records, and `place` the ragged arrays.
    """
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    line = element // WIDTH
    live = line < count
    return line, tl.load(places + first + line, live, 0), element % WIDTH, live


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "tanh":
        # Near 0 the exponentials cancel. There the [7/6] Padé approximant is good to 2e-16.
        is_small = tl.abs(x) < 0.5
        small = tl.where(is_small, x, 0)
        s = small * small
        ratio = (((s + 378) * s + 17325) * s + 135135) / (
            ((28 * s + 3150) * s + 62370) * s + 135135
        )
        decay = tl.exp(-2 * tl.abs(x))
        size = (1 - decay) / (1 + decay)
        x = tl.where(is_small, small * ratio, tl.where(x < 0, -size, size))
    elif KIND == "relu":
        x = tl.where(x < 0, 0, x)
    return x


@triton.jit
def through(y: tl.tensor, d_y: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The gradient before an activation, from its result `y` and the gradient after it."""
    if KIND == "sigmoid":
        d_y = d_y * y * (1 - y)
    elif KIND == "tanh":
        d_y = d_y * (1 - y * y)
    elif KIND == "relu":
        d_y = tl.where(y <= 0, 0, d_y)
    return d_y


@triton.jit
def clip(x: tl.tensor, bounds: tl.tensor, NAN_TOO: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the clipped values, and which of them the clip changed."""
    low = tl.load(bounds)
    high = tl.load(bounds + 1)
    below = x < low
    if NAN_TOO:
        below = below | (x != x)
    above = x > high
    return tl.where(below, low, tl.where(above, high, x)), below | above
