"""What decoding and alignment return."""

from typing import NamedTuple

from nopad.decoding.subwords import readable
from nopad.decoding.vocabulary import Vocabulary
from nopad.moved import public
from nopad.ops.beam.cpu.beam import Result
from nopad.ops.beam.cpu.slots import LABEL, MASS_OF_ONE
from nopad.tensors.arrays import HostArray


@public("nopad.decoding")
class Word(NamedTuple):
    """A word of a text, and where it was said.

    Attributes:
        start: The first frame of its first label.
        end: One past the last frame of its last label.
        confidence: The mean probability of its labels, over their frames.
    """

    text: str
    start: int
    end: int
    confidence: float


@public("nopad.decoding")
class Transcript(NamedTuple):
    """A decoded text, with its words and its scores, which are natural logarithms.

    Attributes:
        score: The sum of the four below.
        acoustic_score: That of the paths that spell the text, and stayed in the beam.
        lm_score: The language model's, times `lm_weight`.
        word_score: Bonuses for words, less penalties for unknown ones.
        hotword_score: The weights of the hotwords in the text.
    """

    text: str
    words: list[Word]
    score: float
    acoustic_score: float
    lm_score: float
    word_score: float
    hotword_score: float


@public("nopad.decoding")
class AlignedText(NamedTuple):
    """A known text, with the frames of its words.

    Attributes:
        words: Empty if there is a problem.
        score: The log-probability of the path, or -inf if there is none.
        problem: Why it could not be aligned, or None.
    """

    text: str
    words: list[Word]
    score: float
    problem: str | None


def to_transcript(vocabulary: Vocabulary, result: Result) -> Transcript:
    text, scores = vocabulary.text_of(result.marks[:, LABEL]), result.scores
    return Transcript(text, words_in(vocabulary, result.marks), sum(scores), *scores)


def words_in(vocabulary: Vocabulary, marks: HostArray) -> list[Word]:
    pieces, words = vocabulary.pieces, []
    text, first, last, mass, frames = "", 0, 0, 0, 0
    for label, start, _, end, label_mass in marks.tolist():
        for at, part in enumerate(pieces[label].split(" ")):
            if at and text:
                words.append(Word(readable(text), first, last, mass / frames / MASS_OF_ONE))
                text = ""
            if part:
                if not text:
                    first, mass, frames = start, 0, 0
                text, last, mass, frames = text + part, end, mass + label_mass, frames + end - start
    if text:
        words.append(Word(readable(text), first, last, mass / frames / MASS_OF_ONE))
    return words
