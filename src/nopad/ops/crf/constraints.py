"""The moves that a scheme of entity tags allows."""

from typing import NamedTuple

from nopad.moved import public
from nopad.tensors.arrays import HostArray


@public("nopad")
class Constraints(NamedTuple):
    """Scores of 0 for what is allowed and -inf for what is not, to add to a CRF's own."""

    transitions: HostArray
    start: HostArray
    end: HostArray


class _Scheme(NamedTuple):
    continues: str  # prefixes that need an unfinished entity of their type just before
    extendable: str  # prefixes that the entity may go on from
    unfinished: str  # prefixes that it must go on from


SCHEMES = {
    "BIO": _Scheme("I", "BI", ""),
    "BIOES": _Scheme("IE", "BI", "BI"),
    "BILOU": _Scheme("IL", "BI", "BI"),
}


def split_tag(name: str, index: int, scheme: str) -> tuple[str, str]:
    if not isinstance(name, str):
        raise TypeError(f"crf_constraints: tag_names[{index}] must be a string, but is {name!r}.")
    prefix, _, entity_type = name.partition("-")
    if name != "O" and prefix not in set(scheme) - {"O"}:
        fitting = [other for other in SCHEMES if prefix in set(other) - {"O"}]
        remedy = f"Pass scheme={fitting[0]!r}." if fitting else "Rename it."
        raise ValueError(
            f"crf_constraints: tag_names[{index}] is {name!r}, but a {scheme} tag is 'O', or one "
            f"of {', '.join(scheme.replace('O', ''))} and a type, as in 'B-PER'. {remedy}"
        )
    return prefix, entity_type
