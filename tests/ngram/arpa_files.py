"""Random back-off models as dicts, their ARPA text, and their scores by the definition."""

import contextlib
import os
import threading
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent / "samples"


def random_model(rng, order, words="abcde", per_length=60):
    """From n-gram to its weights. Most lack their context or their tail, as after pruning."""
    grams = [(word,) for word in ["<unk>", "<s>", "</s>", *words]]
    for length in range(2, order + 1):
        grams += map(tuple, rng.choice(list(words), (per_length, length)).tolist())
        grams += [("<s>", *grams[-1][1:]), (*grams[-1][1:], "</s>")]
    return {
        gram: (-rng.integers(1, 400) / 64, rng.integers(-99, 20) / 64 * (len(gram) < order))
        for gram in grams
    }


def arpa_text(model):
    sections = {}
    for gram, (probability, backoff) in model.items():
        line = f"{probability}\t{' '.join(gram)}" + (f"\t{backoff}" if backoff else "")
        sections.setdefault(len(gram), []).append(line)
    lines = ["\\data\\", *(f"ngram {n}={len(entries)}" for n, entries in sections.items())]
    for length, entries in sections.items():
        lines += ["", f"\\{length}-grams:", *entries]
    return "\n".join([*lines, "", "\\end\\", ""])


def scores_by_definition(model, words, begin=True, end=True):
    def score(gram):
        if gram in model:
            return model[gram][0]
        return model.get(gram[:-1], (0, 0))[1] + score(gram[1:])

    known = [word if (word,) in model else "<unk>" for word in words]
    text = ("<s>",) * begin + tuple(known) + ("</s>",) * end
    return [score(text[: at + 1]) for at in range(begin, len(text))]


@contextlib.contextmanager
def piped(data):
    """The path of a pipe, as from `<(xzcat lm.xz)`, whose first bytes are written one by one."""
    if not os.path.isdir("/dev/fd"):
        pytest.skip("needs a path for a pipe")
    reader, writer = os.pipe()

    def write():
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as file:
            for part in (data[:1], data[1:2], data[2:]):
                file.write(part)
                file.flush()

    (thread := threading.Thread(target=write)).start()
    try:
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
        thread.join()
