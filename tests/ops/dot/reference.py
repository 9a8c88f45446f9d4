"""`dot` on dense float64 arrays, and its rules for stored entries on masks."""

import numpy as np


def dot(a, b, transpose_a=False, transpose_b=False):
    return (a.T if transpose_a else a) @ (b.T if transpose_b else b)


def stored(product, masks, formats, transposes, out_format):
    """The mask of the entries, or for "row_sparse" the rows, that a sparse result stores."""
    if (formats, transposes, out_format) == (("dense", "csr"), (False, False), "csr"):
        return np.broadcast_to(masks[1].any(0), product.shape)
    if formats[0] == "csr" != formats[1] and (*transposes, out_format) == (
        True,
        False,
        "row_sparse",
    ):
        return masks[0][masks[1].any(1) | (formats[1] == "dense")].any(0)
    return product != 0 if out_format == "csr" else (product != 0).any(1)
