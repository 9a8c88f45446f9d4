"""Three CTC decoders with the same parameters. Each builder returns a call that gives the texts.

The peers run on a pool of processes. pyctcdecode pins NumPy below 2, so no extra can hold it.
"""

import logging
import math
import multiprocessing
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import dropwhile, groupby, takewhile

import numpy as np
from scipy.special import log_softmax

from nopad import get_num_threads
from nopad.compat.pyctcdecode import Alphabet, build_ctcdecoder
from nopad.tensors.text import read_lines

ALPHA, BETA, UNKNOWN_OFFSET = 0.3, 1.0, -3.0
_THRESHOLD = 10.0  # pyctcdecode's default, on the distance from the best hypothesis
_inherited = {}


@dataclass
class Search:
    labels: list[str]
    logits: list[np.ndarray]
    beam: int
    arpa: str | None = None
    hotwords: list[str] | None = None
    tokens: int = 4  # that flashlight tries in a frame: more cost it time, and fewer cost it words


def _decode_batch(build, make_pool, search):
    decoder = build(search.labels, search.arpa, None, ALPHA, BETA, UNKNOWN_OFFSET)
    options = {"beam_width": search.beam, "hotwords": search.hotwords}
    return partial(decoder.decode_batch, make_pool(), search.logits, **options)


def _pool(**inherited):
    """Its processes find `inherited` in `_inherited`, though it cannot be pickled."""
    context = multiprocessing.get_context("fork")
    return context.Pool(get_num_threads(), _inherited.update, [inherited])


def ours(search):
    return _decode_batch(build_ctcdecoder, lambda: None, search)


def pyctcdecode(search):
    logging.getLogger("pyctcdecode").setLevel(logging.ERROR)
    import pyctcdecode

    return _decode_batch(pyctcdecode.build_ctcdecoder, _pool, search)


def flashlight(search):
    """With a model, it finds only that model's words. Its processes hold the scores already."""
    from flashlight.lib.text import decoder as text

    labels = Alphabet.build_alphabet(search.labels).labels
    blank, space = labels.index(""), labels.index(" ")
    options = partial(
        text.LexiconDecoderOptions if search.arpa else text.LexiconFreeDecoderOptions,
        beam_size=search.beam,
        beam_size_token=search.tokens,
        beam_threshold=_THRESHOLD,
        lm_weight=ALPHA * math.log(10),
        sil_score=0,
        log_add=False,
        criterion_type=text.CriterionType.CTC,
    )
    if search.arpa:
        words, model, trie = _lexicon(search.arpa, labels)
        settings = options(word_score=BETA, unk_score=-math.inf)
        decoder = text.LexiconDecoder(settings, trie, model, space, blank, 0, [], False)
    else:
        decoder = text.LexiconFreeDecoder(options(), text.ZeroLM(), space, blank, [])
    # Only a space ends a word.
    last = np.where(np.arange(len(search.logits[0][0])) == space, np.float32(0), np.float32(-100))
    scores = [log_softmax(np.vstack([each, last]), axis=1) for each in search.logits]

    def decode(at):
        decoder.decode_begin()
        decoder.decode_step(scores[at].ctypes.data, *scores[at].shape)
        decoder.decode_end()
        best = decoder.get_best_hypothesis(0)
        if search.arpa:
            return " ".join(words[word] for word in best.words if word >= 0)
        return " ".join("".join(labels[token] for token, _ in groupby(best.tokens)).split())

    return partial(_pool(decode=decode).map, _decode_inherited, range(len(scores)))


def _decode_inherited(at):
    return _inherited["decode"](at)


def _lexicon(arpa, labels):
    """The model's words that the labels can spell, after `<unk>`; the model; and their trie."""
    from flashlight.lib.text.decoder import KenLM, SmearingMode, Trie
    from flashlight.lib.text.dictionary import Dictionary

    _, *unigrams = takewhile(bool, dropwhile("\\1-grams:".__ne__, read_lines(arpa)))
    listed = (line.split()[1] for line in unigrams)
    words = ["<unk>", *filter(set(labels).issuperset, listed)]
    model, trie = KenLM(arpa, Dictionary(words)), Trie(len(labels), labels.index(" "))
    start = model.start(False)
    for number, word in enumerate(words[1:], 1):
        trie.insert([*map(labels.index, f"{word} ")], number, model.score(start, number)[1])
    trie.smear(SmearingMode.MAX)
    return words, model, trie


def peers(search):
    """By name, the call of each peer that is installed and can make this search."""
    builders = []
    if find_spec("pyctcdecode") and (find_spec("kenlm") or not search.arpa):
        builders.append(pyctcdecode)
    if find_spec("flashlight") and not search.hotwords:
        builders.append(flashlight)
    return {build.__name__: build(search) for build in builders}
