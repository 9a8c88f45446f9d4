"""From texts to ids, with the publisher's tokenizer. We only shorten and frame what it gives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nopad.models.files import Files, Settings
from nopad.tensors.text import read_text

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
        self, core: "tokenizers.Tokenizer", longest: int, lowers: bool, keeps_end: bool
    ) -> None:
        core.no_padding()
        core.no_truncation()
        self.core, self.longest, self._lowers, self._keeps_end = core, longest, lowers, keeps_end
        self._frames = {1: _frame(core.encode("a")), 2: _frame(core.encode("a", "a"))}

    def room(self, texts: int) -> int:
        """How many of their own tokens that many texts may have together."""
        return self.longest - len(self._frames[texts]) + texts

    def split(self, text: str) -> "tokenizers.Encoding":
        """All of a text, without special tokens."""
        return self.core.encode(text, add_special_tokens=False)

    def __call__(self, *texts: str) -> Tokens:
        """One text or a pair, shortened to fit."""
        parts = [self.split(text.lower() if self._lowers else text).ids for text in texts]
        kept = zip(parts, _shares(list(map(len, parts)), self.room(len(parts))), strict=True)
        return self.framed(
            *(ids[len(ids) - n :] if self._keeps_end else ids[:n] for ids, n in kept)
        )

    def framed(self, *parts: Sequence[int]) -> Tokens:
        tokens = Tokens([], [])
        for piece in self._frames[len(parts)]:
            ids = [piece.id] if piece.text is None else parts[piece.text]
            tokens.ids.extend(ids)
            tokens.types.extend([piece.type] * len(ids))
        return tokens

    @property
    def opening(self) -> int:
        """How many special tokens come before a single text."""
        return [piece.text for piece in self._frames[1]].index(0)

    def stored(self) -> dict[str, Any]:
        options = {"longest": self.longest, "lowers": self._lowers, "keeps_end": self._keeps_end}
        return {"json": self.core.to_str(), "options": options}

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


def read_tokenizer(files: Files, folder: str, positions: int) -> Tokenizer | None:
    """None if the model comes without one."""
    settings = files.settings(f"{folder}/tokenizer_config.json")
    sentence = files.settings(f"{folder}/sentence_bert_config.json")
    core = _read_core(files, folder, settings)
    if core is None:
        return None
    stated = settings.get("model_max_length", int | float, settings.size("max_len", positions))
    tokenizer = Tokenizer(
        core,
        longest=int(min(sentence.size("max_seq_length", stated), positions)),
        lowers=sentence.get("do_lower_case", bool, False),
        keeps_end=settings.choice("truncation_side", ["right", "left"], "right") == "left",
    )
    if tokenizer.room(2) < 2:
        files.refuse(f"its longest input, {tokenizer.longest} tokens, leaves no room for text.")
    return tokenizer


def _read_core(files: Files, folder: str, settings: Settings) -> "tokenizers.Tokenizer | None":
    import tokenizers

    if path := files.find(f"{folder}/tokenizer.json"):
        text = read_text(path)
        try:
            core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            files.refuse(f"tokenizer.json is damaged, or too new for tokenizers ({error}).")
    elif path := files.find(f"{folder}/vocab.txt"):
        core = _word_pieces(
            read_text(path), files.settings(f"{folder}/added_tokens.json"), settings
        )
    else:
        return None
    # As in transformers, these settings overrule the tokenizer's own file.
    if isinstance(core.normalizer, tokenizers.normalizers.BertNormalizer):
        keys = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
        for name, key in (keys | {"strip_accents": "strip_accents"}).items():
            setattr(core.normalizer, name, settings.get(key, bool, getattr(core.normalizer, name)))
    return core


def _word_pieces(listing: str, added: Settings, settings: Settings) -> "tokenizers.Tokenizer":
    """The older form of BERT's tokenizer: a token on each line."""
    import tokenizers

    kinds = [f"{name}Tokenizer{fast}" for name in ("Bert", "DistilBert") for fast in ("", "Fast")]
    settings.choice("tokenizer_class", kinds, kinds[0])
    settings.choice("do_basic_tokenize", [True], True)
    settings.forbid("never_split")
    vocabulary = {token: id for id, token in enumerate(listing.removesuffix("\n").split("\n"))}
    for token in ("[CLS]", "[SEP]", "[UNK]"):
        if token not in vocabulary:
            settings.files.refuse(f"it has no tokenizer.json, and vocab.txt lacks BERT's {token}.")
    core = tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(vocabulary).to_str())
    core.add_tokens(sorted(added.values, key=lambda token: added.get(token, int)))
    return core
