import itertools
import re

import numpy as np
import pytest

from nopad import crf_constraints

GRAMMARS = {
    "BIO": r"(O |B-(\w) (I-\2 )*)*",
    "BIOES": r"(O |S-\w |B-(\w) (I-\2 )*E-\2 )*",
    "BILOU": r"(O |U-\w |B-(\w) (I-\2 )*L-\2 )*",
}


@pytest.mark.parametrize("scheme", GRAMMARS)
def test_allowed_paths_are_those_of_the_grammar(scheme):
    names = ["O", *(f"{prefix}-{kind}" for prefix in scheme.replace("O", "") for kind in "xy")]
    transitions, start, end = crf_constraints(names, scheme=scheme)
    for length in (1, 2, 3, 4):
        for path in itertools.product(range(len(names)), repeat=length):
            score = start[path[0]] + transitions[path[:-1], path[1:]].sum() + end[path[-1]]
            is_legal = re.fullmatch(GRAMMARS[scheme], "".join(f"{names[tag]} " for tag in path))
            assert score == (0 if is_legal else -np.inf)


def test_types_may_hold_hyphens_or_be_missing():
    assert crf_constraints(["B-art-work", "I-art-form"]).transitions[0, 1] == -np.inf
    assert crf_constraints(["B", "I", "O"]).transitions[:, 1].tolist() == [0, 0, -np.inf]


@pytest.mark.parametrize(
    ("names", "scheme", "error", "pattern"),
    [
        (["O", "S-x"], "BIO", ValueError, r"tag_names\[1\] is 'S-x'.*scheme='BIOES'"),
        (["NOUN"], "BIO", ValueError, "Rename it"),
        ([""], "BIO", ValueError, "Rename it"),
        ([], "BIO", ValueError, "empty"),
        (["O"], "IOB1", ValueError, "scheme must be one of"),
        ("BIO", "BIO", TypeError, "Pass a list"),
        ({"O", "B"}, "BIO", TypeError, "in order"),
        ({"B": 1, "O": 0}, "BIO", TypeError, "in order of tag, but is a dict"),
        ([0], "BIO", TypeError, "must be a string"),
    ],
)
def test_bad_input(names, scheme, error, pattern):
    with pytest.raises(error, match=pattern):
        crf_constraints(names, scheme=scheme)
