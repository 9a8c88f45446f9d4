"""Words with times, as a SubRip file."""

import html
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nopad.models import TimedWord

_CUE_LETTERS, _CUE_SECONDS, _CUE_PAUSE = 42, 6.0, 0.8


def cut_into_cues(words: Iterable["TimedWord"]) -> Iterator[list["TimedWord"]]:
    cue: list[TimedWord] = []
    for word in words:
        if cue and (
            len(" ".join(it.text for it in [*cue, word])) > _CUE_LETTERS
            or word.end - cue[0].start > _CUE_SECONDS
            or word.start - cue[-1].end > _CUE_PAUSE
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def to_subrip(words: Iterable["TimedWord"]) -> str:
    return "".join(
        f"{number}\n{_clock(cue[0].start)} --> {_clock(cue[-1].end)}\n"
        f"{_as_text(' '.join(word.text for word in cue))}\n\n"
        for number, cue in enumerate(cut_into_cues(words), 1)
    )


def _clock(time: float) -> str:
    seconds, thousandths = divmod(round(1000 * time), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{thousandths:03}"


def _as_text(text: str) -> str:
    """Players take both <...> and {...} for markup."""
    return html.escape(text, quote=False).replace("{", "&#123;")
