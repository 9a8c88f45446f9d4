"""Levenshtein's table, row by row."""

import numpy as np


def edit_distance(hypotheses, references):
    distances = []
    for ours, theirs in zip(hypotheses, references, strict=True):
        row = list(range(len(theirs) + 1))
        for i, token in enumerate(ours.tolist(), 1):
            above, row = row, [i]
            for j, other in enumerate(theirs.tolist()):
                row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (token != other)))
        distances.append(row[-1])
    return np.array(distances, np.int64)
