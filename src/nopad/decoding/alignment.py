"""Word times for known transcripts.

The search is `ctc_align`'s, on scores with two changes. A separator between words may also stand
wherever a blank may, as it does when decoding. A class is added for the wildcard.
Where labels can spell a text in several ways, a search among those comes first.
"""

import math

import numpy as np

from nopad.decoding.results import AlignedText, Word
from nopad.decoding.spellings import LABEL, SOURCE, TARGET, graph_of, likeliest_path
from nopad.decoding.vocabulary import Vocabulary
from nopad.ops.ctc.cpu.viterbi import align_where_possible
from nopad.tensors.arrays import HostArray
from nopad.tensors.ragged import Ragged, shape_of
from nopad.tensors.shape import Shape

# The wildcard scores a little under a frame's best class, so it takes no frame that the text fits.
# In a pause it is nearly as good as the blank, or words would stray to shorten it.
_COST_IN_SPEECH, _COST_IN_A_PAUSE = math.log(2), 1e-3


def align_texts(
    vocabulary: Vocabulary, logits: HostArray, shape: Shape, texts: list[list[str]], wildcard: str
) -> list[AlignedText]:
    scores = _extended(vocabulary, logits)
    each = zip(texts, np.split(scores, shape.offsets[1:-1]), strict=False)
    spelt = [_spell(vocabulary, words, wildcard, frames) for words, frames in each]
    labels = [label for own, _, _ in spelt for label in own]
    cuts = Ragged.from_lengths(np.array(labels, np.int64), [len(own) for own, _, _ in spelt])
    label_shape = shape_of("align", "labels", cuts)
    (path, _, spans, _), problems = align_where_possible(
        scores, shape, cuts.values, label_shape, vocabulary.blank
    )
    aligned = []
    for i, (words, (_, extents, problem)) in enumerate(zip(texts, spelt, strict=True)):
        frames = np.arange(shape.offsets[i], shape.offsets[i + 1])
        if not (problem := problem or problems.get(i)):
            on_path = scores[frames, path[frames]].astype(np.float64)
            problem = "its scores hold NaN or +inf" if np.isnan(on_path).any() else None
        if problem:
            aligned.append(AlignedText(" ".join(words), [], -math.inf, problem))
            continue
        own, in_label = spans[label_shape.offsets[i] :], path[frames] != vocabulary.blank
        timed = []
        for word, (first, last) in zip(words, extents, strict=True):
            start, end = int(own[first, 0]), int(own[last, 1])
            confidence = np.exp(on_path[start:end][in_label[start:end]]).mean()
            timed.append(Word(word, start, end, float(confidence)))
        aligned.append(AlignedText(" ".join(words), timed, float(on_path.sum()), None))
    return aligned


def _spell(
    vocabulary: Vocabulary, words: list[str], wildcard: str, scores: HostArray
) -> tuple[list[int], list[tuple[int, int]], str | None]:
    """The labels, each word's first and last among them, and any problem."""
    graph = graph_of(vocabulary, words, wildcard)
    if graph.unspelt is not None:
        word = words[graph.unspelt]
        return [], [], f"{word!r} cannot be spelt: {vocabulary.why_unspelt(word)}"
    edges = likeliest_path(graph, scores, vocabulary.blank)
    firsts = np.searchsorted(edges[:, TARGET] // 2, graph.offsets[:-1], "right")
    lasts = np.searchsorted(edges[:, SOURCE] // 2, graph.offsets[1:]) - 1
    return edges[:, LABEL].tolist(), [*zip(firsts.tolist(), lasts.tolist(), strict=True)], None


def _extended(vocabulary: Vocabulary, logits: HostArray) -> HostArray:
    scores = np.empty((len(logits), logits.shape[1] + 1), logits.dtype)
    own, pause = scores[:, :-1], scores[:, vocabulary.blank]
    with np.errstate(invalid="ignore"):
        top = logits.max(1, keepdims=True)
        np.subtract(logits, np.where(top == -np.inf, 0, top), out=own)
        own -= np.log(np.maximum(np.exp(own).sum(1, keepdims=True), 1))
    for label, piece in enumerate(vocabulary.pieces):
        if not piece.strip():
            np.maximum(pause, own[:, label], out=pause)
    scores[:, -1] = np.maximum(own.max(1) - _COST_IN_SPEECH, pause - _COST_IN_A_PAUSE)
    return scores
