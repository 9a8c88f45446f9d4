"""A tokenizer from its files, with the settings that transformers lays over them."""

from typing import TYPE_CHECKING

from nopad.models.files import Files, Settings
from nopad.models.texts import Tokenizer
from nopad.tensors.text import read_text

if TYPE_CHECKING:
    import tokenizers

# Classes of transformers, in lower case and without "Tokenizer" and "Fast".
_AS_SAVED = "pretrained", "tokenizersbackend"  # they take tokenizer.json as it is
_IN_PYTHON = "bertjapanese", "bertweet", "phobert"  # no file holds all of their rules
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_tokenizer(
    files: Files, folder: str, sentence: Settings, positions: int
) -> Tokenizer | None:
    """None if the model comes without one. `sentence` is from sentence-transformers."""
    from tokenizers import normalizers

    settings = files.settings(f"{folder}/tokenizer_config.json")
    core = _read_core(files, folder, settings)
    if core is None:
        return None
    if sentence.get("do_lower_case", bool, False):
        later = [] if core.normalizer is None else [core.normalizer]
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    stated = settings.get("model_max_length", int | float, settings.size("max_len", positions))
    side = core.truncation["direction"] if core.truncation else "right"
    tokenizer = Tokenizer(
        core,
        longest=int(min(sentence.size("max_seq_length", stated), positions)),
        keeps_end=settings.choice("truncation_side", ["right", "left"], side) == "left",
        has_types="token_type_ids" in settings.get("model_input_names", list, ["token_type_ids"]),
    )
    if tokenizer.room(2) < 2:
        files.refuse(f"its longest input, {tokenizer.longest} tokens, leaves no room for text.")
    return tokenizer


def _read_core(files: Files, folder: str, settings: Settings) -> "tokenizers.Tokenizer | None":
    import tokenizers

    whole = files.find(f"{folder}/tokenizer.json")
    if not (path := whole or files.find(f"{folder}/vocab.txt")):
        return None
    settings.forbid("auto_map", "split_special_tokens")
    config = files.settings(f"{folder}/config.json")
    named = config.get("tokenizer_class", str, config.get("model_type", str))
    named = settings.get("tokenizer_class", str, named)
    kind, text = named.removesuffix("Fast").removesuffix("Tokenizer").lower(), read_text(path)
    if kind in _IN_PYTHON or not (whole or kind in ("bert", "distilbert")):
        files.refuse(f"its tokenizer is that of {named!r}, whose rules are not in {path.name}.")
    if whole:
        try:
            core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            files.refuse(f"tokenizer.json is damaged, or too new for tokenizers ({error}).")
    else:
        core = _word_pieces(text, settings)
    if kind not in _AS_SAVED:
        _overrule(core, settings)
    _add_tokens(core, files.settings(f"{folder}/added_tokens.json"), settings)
    return core


def _word_pieces(listing: str, settings: Settings) -> "tokenizers.Tokenizer":
    """The older form of BERT's tokenizer: a token on each line."""
    import tokenizers

    settings.choice("do_basic_tokenize", [True], True)
    settings.forbid("never_split")
    vocabulary = {token: id for id, token in enumerate(listing.removesuffix("\n").split("\n"))}
    for token in ("[CLS]", "[SEP]", "[UNK]"):
        if token not in vocabulary:
            settings.files.refuse(f"it has no tokenizer.json, and vocab.txt lacks BERT's {token}.")
    return tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(vocabulary).to_str())


def _overrule(core: "tokenizers.Tokenizer", settings: Settings) -> None:
    from tokenizers import normalizers, pre_tokenizers

    if isinstance(core.normalizer, normalizers.BertNormalizer):
        keys = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
        for name, key in (keys | {"strip_accents": "strip_accents"}).items():
            setattr(core.normalizer, name, settings.get(key, bool, getattr(core.normalizer, name)))
    if isinstance(splitter := core.pre_tokenizer, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = settings.get(
            "add_prefix_space", bool, splitter.add_prefix_space
        )


def _add_tokens(core: "tokenizers.Tokenizer", older: Settings, settings: Settings) -> None:
    """Those that are listed only beside the tokenizer's own file."""
    from tokenizers import AddedToken

    tokens = {older.get(text, int): AddedToken(text) for text in older.values}
    listed = settings.part("added_tokens_decoder")
    for key in filter(str.isdecimal, listed.values):
        token = listed.part(key)
        options = {it: token.get(it, bool) for it in _TOKEN_OPTIONS if it in token.values}
        tokens[int(key)] = AddedToken(token.get("content", str), **options)
    known = {it.content for it in core.get_added_tokens_decoder().values()}
    missing = {id: tokens[id] for id in sorted(tokens) if tokens[id].content not in known}
    core.add_tokens(list(missing.values()))
    for id, added in missing.items():
        if core.token_to_id(added.content) != id:
            settings.files.refuse(f"its vocabulary has no place for {added.content!r} at id {id}.")
