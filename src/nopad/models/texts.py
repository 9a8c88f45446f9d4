"""From texts to ids, with the publisher's tokenizer. We only shorten and frame what it gives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import tokenizers


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class _Piece(NamedTuple):
    """Of a frame: a special token, or the place of the first or second text."""

    text: int | None
    id: int
    type: int


class Tokenizer:
    def __init__(
        self, core: "tokenizers.Tokenizer", longest: int, keeps_end: bool, has_types: bool
    ) -> None:
        core.no_padding()
        core.no_truncation()
        self._core, self.longest = core, longest
        self._keeps_end, self._has_types = keeps_end, has_types
        self._frames = {1: _frame(core.encode("a")), 2: _frame(core.encode("a", "a"))}

    def room(self, texts: int) -> int:
        """How many of their own tokens that many texts may have together."""
        return self.longest - len(self._frames[texts]) + texts

    def split(self, text: str) -> "tokenizers.Encoding":
        """All of a text, without special tokens."""
        return self._core.encode(text, add_special_tokens=False)

    def __call__(self, *texts: str) -> Tokens:
        """One text or a pair, shortened to fit."""
        parts = [self.split(text).ids for text in texts]
        kept = zip(parts, _shares(list(map(len, parts)), self.room(len(parts))), strict=True)
        return self.framed(
            *(ids[len(ids) - n :] if self._keeps_end else ids[:n] for ids, n in kept)
        )

    def framed(self, *parts: Sequence[int]) -> Tokens:
        tokens = Tokens([], [])
        for piece in self._frames[len(parts)]:
            ids = [piece.id] if piece.text is None else parts[piece.text]
            tokens.ids.extend(ids)
            tokens.types.extend([piece.type if self._has_types else 0] * len(ids))
        return tokens

    @property
    def opening(self) -> int:
        """How many special tokens come before a single text."""
        return [piece.text for piece in self._frames[1]].index(0)

    def stored(self) -> dict[str, Any]:
        options = {
            "longest": self.longest,
            "keeps_end": self._keeps_end,
            "has_types": self._has_types,
        }
        return {"json": self._core.to_str(), "options": options}

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> "Tokenizer":
        import tokenizers

        return cls(tokenizers.Tokenizer.from_str(stored["json"]), **stored["options"])


def _frame(example: "tokenizers.Encoding") -> list[_Piece]:
    pieces: list[_Piece] = []
    for piece in map(_Piece, example.sequence_ids, example.ids, example.type_ids):
        if piece.text is None or not pieces or piece.text != pieces[-1].text:
            pieces.append(piece)
    return pieces


def _shares(lengths: list[int], room: int) -> list[int]:
    """Of a pair, the longer text loses tokens first."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
