"""Prefix beam search of a batch, and of frames that arrive in chunks."""

from typing import Any, NamedTuple

from nopad.cpu.runtime import memory
from nopad.moved import public
from nopad.ops.beam import released
from nopad.ops.beam.cpu.beam import Result, search_batch
from nopad.ops.beam.cpu.slots import FRAME, LABEL, Pruning
from nopad.ops.beam.cpu.steps import Search
from nopad.ops.beam.cpu.stream import Stream
from nopad.ops.ctc.checks import as_scores, refuse_probabilities
from nopad.tensors.arrays import Array, HostArray, is_torch, to_host, to_torch
from nopad.tensors.checks import as_int, check_pickle_version
from nopad.tensors.ragged import Ragged, check_ragged, shape_of
from nopad.torch_bridge.forms import uncompiled

_PICKLE_VERSION = 3  # the earlier ones are in `released`


@public("nopad")
class Hypothesis(NamedTuple):
    """One result of a beam search.

    Attributes:
        labels: The label sequence.
        score: The log of the total probability of its paths that stayed in the beam.
        frames: Where each label begins, strictly rising.
    """

    labels: Array
    score: float
    frames: Array


@uncompiled
def ctc_beam_search(
    logits: Ragged, *, beam: int = 16, n_best: int = 1, blank: int = 0
) -> list[list[Hypothesis]]:
    """Search for the most probable label sequences, summing over the paths that spell each.

    Args:
        logits: `(T, C)` floats: T frames in N sequences, with a score for each of C classes.
            Each frame goes through a log-softmax, which leaves log-probabilities as they are.
        beam: How many prefixes survive each frame. Nothing else is pruned.
        n_best: How many hypotheses to return, `beam` at most.
        blank: The class that spells nothing.

    Returns:
        For each sequence, its hypotheses, best first: `.labels`, `.score` and `.frames`. Those of
        probability 0 are left out. A sequence that holds NaN gets one, with no labels and a NaN
        score.

    Example:
        >>> import numpy as np
        >>> logits = Ragged.from_list([np.log([[0.6, 0.4], [0.6, 0.4]])])
        >>> for found in ctc_beam_search(logits, n_best=2)[0]:
        ...     print(found.labels, np.exp(found.score).round(2))
        [1] 0.64
        [] 0.36
    """
    op = "ctc_beam_search"
    check_ragged(op, "logits", logits)
    scores, blank = as_scores(op, logits.values, blank)
    beam, n_best = as_widths(op, beam, n_best)
    shape, device = shape_of(op, "logits.offsets", logits), device_of(scores)
    refuse_probabilities(op, scores := to_host(scores), shape.offsets)
    found = search_batch(scores, shape, Search(blank, Pruning(beam)), n_best)
    return [to_hypotheses(results, device) for results in found]


class CTCStream:
    """`ctc_beam_search` of one sequence that arrives in chunks, with the same options and results.

    Example:
        >>> import numpy as np
        >>> stream = CTCStream(beam=4)
        >>> for label in [2, 2, 0, 1]:
        ...     stream.feed(5 * np.eye(3)[[label]])
        >>> best = stream.hypotheses()[0]
        >>> best.labels, best.frames
        (array([2, 1]), array([0, 3]))
    """

    __module__ = "nopad"

    @uncompiled
    def __init__(self, *, beam: int = 16, n_best: int = 1, blank: int = 0) -> None:
        self._beam, self._n_best = as_widths("CTCStream", beam, n_best)
        self._blank = as_int("CTCStream", "blank", blank, least=0)
        self.reset()

    @uncompiled
    def reset(self) -> None:
        """Start a new sequence."""
        self._stream = Stream(Search(self._blank, Pruning(self._beam)))
        self._device = None

    @uncompiled
    def feed(self, logits: Array) -> None:
        """Take the next `(frames, classes)` scores."""
        scores, _ = as_scores("CTCStream.feed", logits, self._blank)
        self._stream.feed("CTCStream.feed", to_host(scores))
        self._device = device_of(scores)

    @uncompiled
    def hypotheses(self) -> list[Hypothesis]:
        """The best hypotheses so far. Later frames may change any part of them."""
        return to_hypotheses(self._stream.best(self._n_best), self._device)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        options = {"beam": self._beam, "n_best": self._n_best, "blank": self._blank}
        device = None if self._device is None else str(self._device)
        return _PICKLE_VERSION, {**options, "device": device, "search": self._stream.stored()}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            state = _PICKLE_VERSION, released.migrate_ctc_stream(state)
        version, stored = state
        check_pickle_version("CTCStream", version, _PICKLE_VERSION)
        self._beam, self._n_best, self._blank = stored["beam"], stored["n_best"], stored["blank"]
        search, self._device = Search(self._blank, Pruning(self._beam)), stored["device"]
        self._stream = Stream.from_stored(search, stored["search"])


def as_widths(op: str, beam: int, n_best: int) -> tuple[int, int]:
    beam, n_best = as_int(op, "beam", beam, least=1), as_int(op, "n_best", n_best, least=1)
    memory.check_fits(8 * beam)
    if n_best > beam:
        raise ValueError(f"{op}: n_best is {n_best}, but beam is only {beam}. Widen the beam.")
    return beam, n_best


def device_of(array: Array) -> Any:
    return array.device if is_torch(array) else None


def to_hypotheses(found: list[Result], device: Any) -> list[Hypothesis]:
    def placed(array: HostArray) -> Array:
        return array.copy() if device is None else to_torch(array.copy()).to(device)

    return [
        Hypothesis(placed(marks[:, LABEL]), scores[0], placed(marks[:, FRAME]))
        for marks, scores, _ in found
    ]
