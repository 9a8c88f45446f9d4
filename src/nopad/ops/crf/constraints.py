"""The moves that a scheme of entity tags allows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_choice


class Constraints(NamedTuple):
    """Scores of 0 for what is allowed and -inf for what is not, to add to a CRF's own."""

    transitions: HostArray
    start: HostArray
    end: HostArray


class _Scheme(NamedTuple):
    continues: str  # prefixes that need an unfinished entity of their type just before
    extendable: str  # prefixes that the entity may go on from
    unfinished: str  # prefixes that it must go on from


_SCHEMES = {
    "BIO": _Scheme("I", "BI", ""),
    "BIOES": _Scheme("IE", "BI", "BI"),
    "BILOU": _Scheme("IL", "BI", "BI"),
}


def crf_constraints(tag_names: Iterable[str], *, scheme: str = "BIO") -> Constraints:
    """Masks that keep a CRF to the tag sequences that spell whole entities.

    Args:
        tag_names: The name of each of K tags, in order: "O", or a prefix and a type, as in
            "B-PER". With one type of entity, the prefix alone will do.
        scheme: "BIO", "BIOES" or "BILOU". In all three, an entity never opens with "I".

    Returns:
        `transitions` `(K, K)`, `start` `(K,)` and `end` `(K,)`, as float32 NumPy arrays of 0 and
        -inf. Add them to the scores of the same names, or give all three to `nn.CRF`.

    Example:
        >>> crf_constraints(["O", "B-PER", "I-PER"]).start
        array([  0.,   0., -inf], dtype=float32)
    """
    check_choice("crf_constraints", "scheme", scheme, _SCHEMES)
    # A mapping from name to tag would be read in the order of its keys, whatever its tags.
    if isinstance(tag_names, str | set | frozenset | Mapping) or not isinstance(
        tag_names, Iterable
    ):
        raise TypeError(
            f"crf_constraints: tag_names must list the names in order of tag, but is a "
            f"{type(tag_names).__name__}. Pass a list."
        )
    parts = [_split(name, index, scheme) for index, name in enumerate(tag_names)]
    if not parts:
        raise ValueError("crf_constraints: tag_names is empty, but needs a name for each tag.")
    prefixes, types = map(np.array, zip(*parts, strict=True))
    continues, extendable, unfinished = (
        np.isin(prefixes, list(letters)) for letters in _SCHEMES[scheme]
    )
    goes_on = extendable[:, None] & (types[:, None] == types)
    moves = np.where(continues, goes_on, ~unfinished[:, None])
    allowed = moves, ~continues, ~unfinished
    return Constraints(*(np.where(mask, 0, -np.inf).astype(np.float32) for mask in allowed))


def _split(name: str, index: int, scheme: str) -> tuple[str, str]:
    if not isinstance(name, str):
        raise TypeError(f"crf_constraints: tag_names[{index}] must be a string, but is {name!r}.")
    prefix, _, entity_type = name.partition("-")
    if name != "O" and prefix not in set(scheme) - {"O"}:
        fitting = [other for other in _SCHEMES if prefix in set(other) - {"O"}]
        remedy = f"Pass scheme={fitting[0]!r}." if fitting else "Rename it."
        raise ValueError(
            f"crf_constraints: tag_names[{index}] is {name!r}, but a {scheme} tag is 'O', or one "
            f"of {', '.join(scheme.replace('O', ''))} and a type, as in 'B-PER'. {remedy}"
        )
    return prefix, entity_type
