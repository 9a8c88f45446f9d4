"""The public CRF operators.

A path gives each row of a sequence a tag. Its score adds up `start` of its first tag, the emission
of each tag, `transitions[i, j]` for each move from i to j, and `end` of its last tag. Its
probability is `exp(score) / Z`, where Z sums over all paths (Lafferty et al., 2001).
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nopad.moved import public
from nopad.ops.crf.constraints import SCHEMES, Constraints, split_tag
from nopad.ops.crf.cpu.chain import Batch
from nopad.ops.crf.cpu.search import nbest
from nopad.ops.crf.definitions import DECODE, LOSS, MARGINALS
from nopad.ops.prepared import prepared
from nopad.tensors.arrays import Array, ArrayLike, ArrayT, full, like, like_or_on_host, to_host
from nopad.tensors.checks import as_floats, as_int, as_integers, check_choice, check_shape
from nopad.tensors.ragged import Ragged, check_ragged, shape_of, with_result
from nopad.torch_bridge.forms import uncompiled

_Scores = ArrayLike | None


@public("nopad")
class ScoredPath(NamedTuple):
    """One result of `crf_nbest`."""

    tags: Array
    score: float  # the log of its probability


def crf_loss(
    emissions: Ragged[ArrayT],
    tags: Ragged,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    *,
    unknown_tag: int | None = None,
) -> ArrayT:
    """The negative log-likelihood of each sequence's tags: `log Z - score(tags)`.

    Args:
        emissions: `(N, K)` scores of K tags, for N rows in B sequences. Any score, here or below,
            may be -inf, which forbids what it scores.
        tags: N integers in `[0, K)`, in the same sequences.
        transitions: `(K, K)`: entry `[i, j]` scores a move from tag i to tag j.
        start, end: `(K,)` scores of the first and the last tag; zeros by default.
        unknown_tag: The value in `tags`, such as -1, that marks a row with no label. The
            likelihood then sums over all tags at those rows.

    Returns:
        `(B,)` losses, differentiable in all four kinds of score. An empty sequence has loss 0.
        Forbidden tags have loss inf and gradient 0.

    Raises:
        IndexError: If a tag is outside `[0, K)`, and is not `unknown_tag`.

    Example:
        >>> import numpy as np
        >>> emissions = Ragged.from_lengths(np.zeros((2, 2)), [2])
        >>> np.exp(-crf_loss(emissions, emissions.with_values([1, 0]), np.log([[1, 2], [3, 4]])))
        array([0.3])
    """
    return _loss(emissions, tags, transitions, start, end, unknown_tag)


@prepared(LOSS)
def _loss(
    emissions: Ragged,
    tags: Ragged,
    transitions: _Scores,
    start: _Scores,
    end: _Scores,
    unknown_tag: int | None,
) -> tuple[object, ...]:
    op = "crf_loss"
    scores = _as_scores(op, emissions, transitions, start, end)
    check_ragged(op, "tags", tags)
    labels = as_integers(op, "tags", tags.values)
    check_shape(op, "tags.values", labels, scores[0].shape[0])
    if unknown_tag is not None:
        unknown_tag = as_int(op, "unknown_tag", unknown_tag)
        if not -(2**63) <= unknown_tag < 2**63:
            raise ValueError(f"{op}: unknown_tag must fit int64, but is {unknown_tag}.")
    return *scores, emissions, like_or_on_host(labels, scores[0]), tags, unknown_tag


def crf_decode(
    emissions: Ragged[ArrayT],
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Ragged[ArrayT]:
    """The best path of each sequence. The arguments are those of `crf_loss`.

    Returns:
        N int64 tags, sharing the offsets of `emissions`. Ties go to the lowest tag, from the last
        row backwards. A sequence with a NaN score gets tags that are valid, but arbitrary.

    Raises:
        ValueError: If a sequence has no allowed path.

    Example:
        >>> import numpy as np
        >>> emissions = Ragged.from_lengths(np.array([[2.0, 0], [0, 1], [0, 1]]), [2, 1])
        >>> crf_decode(emissions, [[0, -np.inf], [0, 0]]).to_list()
        [array([0, 0]), array([1])]
    """
    return with_result(emissions, _decode(emissions, transitions, start, end))


@prepared(DECODE)
def _decode(
    emissions: Ragged, transitions: _Scores, start: _Scores, end: _Scores
) -> tuple[object, ...]:
    return *_as_scores("crf_decode", emissions, transitions, start, end), emissions


def crf_marginals(
    emissions: Ragged[ArrayT],
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Ragged[ArrayT]:
    """The probability of each tag at each row. The arguments are those of `crf_loss`.

    Returns:
        `(N, K)` differentiable probabilities, sharing the offsets of `emissions`.

    Raises:
        ValueError: If a sequence has no allowed path.

    Example:
        >>> import numpy as np
        >>> emissions = Ragged.from_lengths(np.zeros((2, 2)), [2])
        >>> crf_marginals(emissions, np.log([[1, 2], [3, 4]])).values
        array([[0.3, 0.7],
               [0.4, 0.6]])
    """
    return with_result(emissions, _marginals(emissions, transitions, start, end))


@prepared(MARGINALS)
def _marginals(
    emissions: Ragged, transitions: _Scores, start: _Scores, end: _Scores
) -> tuple[object, ...]:
    return *_as_scores("crf_marginals", emissions, transitions, start, end), emissions


@uncompiled
def crf_nbest(
    emissions: Ragged,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    *,
    n_best: int = 1,
) -> list[list[ScoredPath]]:
    """The `n_best` most probable paths of each sequence. The arguments are those of `crf_loss`.

    Returns:
        For each sequence, its paths from the best down; fewer than `n_best` if fewer are allowed.
        The first is that of `crf_decode`. Each has `.tags`, and `.score`, the log of its
        probability, as a Python float. For a score with a gradient, pass the tags to `crf_loss`.

    Raises:
        ValueError: If a sequence has no allowed path.

    Example:
        >>> import numpy as np
        >>> emissions = Ragged.from_lengths(np.zeros((2, 2)), [2])
        >>> [paths] = crf_nbest(emissions, np.log([[1, 2], [3, 4]]), n_best=2)
        >>> [(path.tags.tolist(), f"{np.exp(path.score):.1f}") for path in paths]
        [([1, 1], '0.4'), ([1, 0], '0.3')]
    """
    scores = _as_scores("crf_nbest", emissions, transitions, start, end)
    n_best = as_int("crf_nbest", "n_best", n_best, least=1)
    emitted, moves, first, last = map(to_host, scores)
    shape = shape_of("crf_nbest", "emissions.offsets", emissions)
    batch = Batch(emitted, moves, first, last, shape.offsets)
    tags, log_probabilities, found = nbest(batch, shape.longest, n_best)
    tags = like(tags, scores[0])
    return [
        [ScoredPath(tags[rank, low:high], score) for rank, score in enumerate(row[:count].tolist())]
        for (low, high), row, count in zip(
            pairwise(shape.offsets.tolist()), log_probabilities, found, strict=True
        )
    ]


def _as_scores(op: str, emissions: Ragged, transitions: Any, start: Any, end: Any) -> list[Any]:
    """Return emissions, transitions, start and end, as every back end takes them."""
    check_ragged(op, "emissions", emissions)
    if transitions is None:
        raise TypeError(f"{op}: transitions is None. For tags that are independent, pass zeros.")
    values, transitions, start, end = as_floats(
        op, emissions=emissions.values, transitions=transitions, start=start, end=end
    )
    check_shape(op, "emissions.values", values, "rows", "tags")
    size = values.shape[1]
    if size == 0:
        raise ValueError(f"{op}: emissions.values has no columns, but needs one for each tag.")
    start = full((size,), 0, values) if start is None else start
    end = full((size,), 0, values) if end is None else end
    check_shape(op, "transitions", transitions, size, size)
    check_shape(op, "start", start, size)
    check_shape(op, "end", end, size)
    return [values, transitions, start, end]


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
    check_choice("crf_constraints", "scheme", scheme, SCHEMES)
    # A mapping from name to tag would be read in the order of its keys, whatever its tags.
    is_misread = isinstance(tag_names, str | set | frozenset | Mapping)
    if is_misread or not isinstance(tag_names, Iterable):
        raise TypeError(
            f"crf_constraints: tag_names must list the names in order of tag, but is a "
            f"{type(tag_names).__name__}. Pass a list."
        )
    parts = [split_tag(name, index, scheme) for index, name in enumerate(tag_names)]
    if not parts:
        raise ValueError("crf_constraints: tag_names is empty, but needs a name for each tag.")
    prefixes, types = map(np.array, zip(*parts, strict=True))
    continues, extendable, unfinished = (
        np.isin(prefixes, list(letters)) for letters in SCHEMES[scheme]
    )
    goes_on = extendable[:, None] & (types[:, None] == types)
    moves = np.where(continues, goes_on, ~unfinished[:, None])
    allowed = moves, ~continues, ~unfinished
    return Constraints(*(np.where(mask, 0, -np.inf).astype(np.float32) for mask in allowed))
