import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nopad
from nopad import Ragged
from nopad.cpu.runtime import memory
from nopad.decoding import CTCDecoder
from tests.decoding.reference import spoken

LETTERS = ["", "|", "a", "b"]
HOTWORDS = {"ab": 2.0, "a b": 1.5, "b": -1.0}


def _summary(stream):
    return [(str(it[0]), it.score) for it in stream.hypotheses()]


@pytest.fixture(params=["CTCStream", "DecoderStream"])
def new_stream(request, tiny_lm):
    if request.param == "CTCStream":
        return lambda: nopad.CTCStream(n_best=2)
    return lambda: CTCDecoder(LETTERS, lm=tiny_lm, n_best=2).stream(hotwords=HOTWORDS)


def test_another_thread_sees_only_whole_chunks(new_stream, rng):
    chunks, alone, shared = 3 * rng.standard_normal((8, 1500, 4)), new_stream(), new_stream()
    states = [_summary(alone)]
    for chunk in chunks:
        alone.feed(chunk)
        states.append(_summary(alone))
    with ThreadPoolExecutor(1) as pool:
        feeding = pool.submit(lambda: [shared.feed(chunk) for chunk in chunks])
        while not feeding.done():
            assert _summary(shared) in states
            assert _summary(copy.deepcopy(shared)) in states
    assert _summary(shared) == states[-1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_stream_goes_its_own_way(clone, new_stream, rng):
    (start, left, right), stream = 3 * rng.standard_normal((3, 50, 4)), new_stream()
    stream.feed(start)
    for branch, rest in (clone(stream), left), (stream, right):
        branch.feed(rest)
        (whole := new_stream()).feed(np.concatenate([start, rest]))
        assert _summary(branch) == _summary(whole)


def test_equal_streams_give_equal_bytes(new_stream, rng, monkeypatch):
    """However they were fed, and whatever their memory held before."""
    logits, pickles = 3 * rng.standard_normal((300, 4)), []
    for stale, chunks in (0, 1), (0x5052495641544521, 40):
        with monkeypatch.context() as patch:
            patch.setattr(
                memory,
                "empty",
                lambda shape, dtype, stale=stale: np.full(shape, stale).astype(dtype),
            )
            stream = new_stream()
            for chunk in np.array_split(logits, chunks):
                stream.feed(chunk)
                stream.hypotheses()
            pickles.append(pickle.dumps(stream))
    assert pickles[0] == pickles[1]


def test_a_stream_that_was_loaded_gives_the_same_bytes_again(tiny_lm, rng):
    words = ["ab", "beam", "label"]  # some are also labels, or names in the pickle
    decoder = CTCDecoder([*LETTERS, *words], lm=tiny_lm, lexicon=words)
    stream = decoder.stream(hotwords=words)
    stream.feed(rng.standard_normal((20, 7)))
    assert pickle.dumps(pickle.loads(data := pickle.dumps(stream))) == data


def test_a_stream_may_be_stored_inside_a_letter():
    labels = ["", "▁", "<0xE4>", "<0xB8>", "<0xAD>"]
    logits, stream = spoken(labels[1:], labels), CTCDecoder(labels).stream(hotwords=["中"])
    for frame in logits:
        stream = pickle.loads(pickle.dumps(stream))
        stream.feed(frame[None])
    assert (stream.hypotheses()[0].text, stream.hypotheses()[0].hotword_score) == ("中", 8)


@pytest.mark.parametrize(
    ("labels", "phrase"),
    [
        (LETTERS, "ab|a|"),
        (["", "▁a", "b", "▁b"], ["▁a", "b", "▁b"]),
        (["", "a@@", "b", "a"], ["a@@", "b", "a"]),
        (["", *"你好吗"], "你好吗"),
        (["", "<0xE4>", "<0xB8>", "<0xAD>"], ["<0xE4>", "<0xB8>", "<0xAD>"]),
    ],
    ids=["letters", "starts", "joins", "unspaced", "bytes"],
)
def test_settled_text_is_handed_over_and_forgotten(labels, phrase, rng):
    logits = spoken([*phrase] * 200, labels, 12)
    logits += rng.standard_normal(logits.shape)
    logits[1, 0] = logits[1].max() - 0.01  # a near tie, which would stay in the beam for ever
    decoder = CTCDecoder(labels)
    (whole,), stream = decoder(Ragged.from_list([logits]))[0], decoder.stream()
    text, words, sizes = "", [], []
    for chunk in np.array_split(logits, 43):
        stream.feed(chunk)
        settled, timed = stream.take_settled()
        text, words = text + settled, words + timed
        sizes.append(len(pickle.dumps(stream)))
        stream = pickle.loads(pickle.dumps(stream))
    (rest,) = stream.hypotheses()
    assert text + rest.text == whole.text
    assert len(rest.text) < 20
    assert max(sizes[20:]) < 1.5 * max(sizes[:5])
    assert rest.score == pytest.approx(whole.score, abs=0.01)
    if " " in text:
        assert [word[:3] for word in words + rest.words] == [word[:3] for word in whole.words]


def test_nothing_is_settled_in_an_empty_or_spoilt_stream():
    stream = CTCDecoder(LETTERS).stream()
    for frame in np.zeros((0, 4)), np.full((1, 4), -np.inf), np.full((1, 4), np.nan):
        stream.feed(frame)
        assert stream.take_settled() == ("", [])


@pytest.mark.parametrize(
    "labels",
    [["", "|", "b", "c", "a", "<s>"], ["", "▁a", "b", "▁ab", "bb", "a"]],
    ids=["silent", "subwords"],
)
@pytest.mark.parametrize("beam", [2, 4, 16])
def test_a_certain_path_is_kept_where_two_spellings_merge(labels, beam, rng):
    decoder = CTCDecoder(labels, beam=beam)
    for logits in 40 * np.eye(6)[rng.integers(0, 6, (200, 25))]:
        (whole,), stream, text = decoder(Ragged.from_list([logits]))[0], decoder.stream(), ""
        for chunk in np.array_split(logits, 3):
            stream.feed(chunk)
            text += stream.take_settled()[0]
        (rest,) = stream.hypotheses()
        assert [whole.score, rest.score] == pytest.approx([0, 0], abs=1e-9)
        assert text + rest.text == whole.text
