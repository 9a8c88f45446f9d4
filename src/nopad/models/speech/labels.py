"""What each class spells, from the files of a CTC tokenizer."""

from nopad.decoding.subwords import SILENT
from nopad.models.files import Settings

_TOKENIZERS = "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"
_SPECIAL = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>", "word_delimiter": "|"}


def read_labels(config: Settings) -> tuple[tuple[str, ...], int]:
    """The labels as `CTCDecoder` takes them, and the blank's class."""
    files, count = config.files, config.size("vocab_size")
    settings = files.settings("tokenizer_config.json")
    for each in config, settings:
        each.choice("tokenizer_class", _TOKENIZERS, _TOKENIZERS[0])
    settings.forbid("auto_map", "target_lang")
    special, tokens = _special_tokens(settings), _tokens_by_id(settings, count)
    spelt = {special[it]: "" for it in ("pad", "bos", "eos")} | {special["word_delimiter"]: " "}
    lowers = settings.get("do_lower_case", bool, False)
    listed = [tokens.get(at, special["unk"]) for at in range(count)]
    labels = tuple(spelt.get(it, it.lower() if lowers else it) for it in listed)
    if special["pad"] not in listed:
        files.refuse(f"its vocabulary lacks the pad_token {special['pad']!r}, which is the blank.")
    # Training takes the blank from config.json, and transformers decodes with the tokenizer's.
    blank = config.get("pad_token_id", int, pad := listed.index(special["pad"]))
    if not (0 <= blank < count and SILENT.fullmatch(labels[blank])):
        config.refuse("pad_token_id", f"the blank's id, which its tokenizer gives as {pad}")
    return labels, blank


def _special_tokens(settings: Settings) -> dict[str, str]:
    found = dict(_SPECIAL)
    for source in settings.files.settings("special_tokens_map.json"), settings:
        for name in found:
            token = source.get(key := f"{name}_token", str | dict, found[name])
            found[name] = token if isinstance(token, str) else source.part(key).get("content", str)
    return found


def _tokens_by_id(settings: Settings, count: int) -> dict[int, str]:
    files, tokens = settings.files, {}
    vocabulary = files.settings("vocab.json", required=True)
    for token in vocabulary.values:
        at = vocabulary.get(token, int)
        if at in tokens or not (0 <= at < count or SILENT.fullmatch(token)):
            vocabulary.refuse(token, f"ids below the model's {count} classes, each once")
        tokens[at] = token
    added = files.settings("added_tokens.json")
    later = {added.get(token, int): token for token in added.values}
    added = settings.part("added_tokens_decoder")
    later |= {int(at): added.part(at).get("content", str) for at in added.values if at.isdecimal()}
    return later | tokens
