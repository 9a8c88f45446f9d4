"""Small random models, saved by transformers as their publishers would."""

import json

import numpy as np
import torch
import transformers
from tokenizers import BertWordPieceTokenizer

WORDS = ["[PAD]", "[unused]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh,.", "##a", "##b", "北", "京"]
_SIZES = {"hidden_size": 40, "num_attention_heads": 4, "num_hidden_layers": 3}
_OWN = {
    "distilbert": {"hidden_dim": 72},
    "modernbert": {"intermediate_size": 72, "local_attention": 8, "pad_token_id": 0}
    | dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 3),
}
HEADS = {
    None: transformers.AutoModel,
    "classify": transformers.AutoModelForSequenceClassification,
    "tag": transformers.AutoModelForTokenClassification,
}


def save_model(folder, kind="bert", head=None, *, positions=32, **settings):
    """Return the model of transformers. No bias is 0 in it, and no gain 1."""
    settings = _SIZES | _OWN.get(kind, {"intermediate_size": 72}) | settings
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(WORDS), max_position_embeddings=positions, **settings
    )
    model = HEADS[head].from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    core = BertWordPieceTokenizer({word: id for id, word in enumerate(WORDS)})
    core.enable_padding(length=9)  # as in published files, where neither is meant
    core.enable_truncation(9)
    core.save(str(folder / "tokenizer.json"))
    return model


def each_alone(model, ids, types=None):
    """The first output of transformers for each sequence."""
    feeds = [{"input_ids": torch.tensor(it)[None]} for it in ids]
    for feed, own in zip(feeds, () if types is None else types, strict=False):
        feed["token_type_ids"] = torch.tensor(own)[None]
    return [model(**feed)[0][0].numpy() for feed in feeds]


def change_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def save_modules(folder, *names, **pooling):
    """The files of sentence-transformers, for the modules after the transformer."""
    paths = ["", *(f"{number}_{name}" for number, name in enumerate(names, 1))]
    kinds = (f"sentence_transformers.models.{name}" for name in ("Transformer", *names))
    listed = [{"path": path, "type": kind} for path, kind in zip(paths, kinds, strict=True)]
    (folder / "modules.json").write_text(json.dumps(listed))
    change_json(folder / "1_Pooling/config.json", **pooling)


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
