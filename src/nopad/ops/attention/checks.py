"""The checks of contents that attention's back ends share."""

import numpy as np

from nopad.tensors.shape import Shape


def check_lengths(queries: Shape, keys: Shape, values: Shape, align: str | None) -> None:
    """`align` is None only where positions matter, and the caller has not said how they run."""
    if (at := _first_unequal(keys, values)) is not None:
        raise ValueError(
            f"attention: sequence {at} has {keys.lengths[at]} rows in k, but "
            f"{values.lengths[at]} in v. Each key needs one value."
        )
    if align is None and (at := _first_unequal(queries, keys)) is not None:
        raise ValueError(
            f"attention: sequence {at} has {queries.lengths[at]} rows in q and {keys.lengths[at]} "
            'in k, so a causal mask, a window or a bias needs align. Pass align="end" if the '
            'queries are the last positions, as beside a cache, or align="start" if the first.'
        )


def _first_unequal(a: Shape, b: Shape) -> int | None:
    if a is b or a.offsets.tobytes() == b.offsets.tobytes():
        return None
    return int(np.argmax(a.lengths != b.lengths))
