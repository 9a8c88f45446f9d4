"""Small random speech models, saved by transformers as their publishers would."""

import json

import numpy as np
import torch
import transformers

TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]
HOP, REACH = 20, 40
_SIZES = {
    "hidden_size": 40,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 72,
    "conv_dim": [50, 70, 48, 44],
    "conv_kernel": [10, 3, 3, 1],
    "conv_stride": [5, 2, 2, 1],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}


def save_model(folder, kind="wav2vec2", *, rate=1000, **settings):
    """Return the model of transformers. At this rate, it has the usual 50 frames a second."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(TOKENS), **_SIZES | settings)
    model = transformers.AutoModelForCTC.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({it: at for at, it in enumerate(TOKENS)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    features = transformers.Wav2Vec2FeatureExtractor(sampling_rate=rate)
    transformers.Wav2Vec2Processor(features, tokenizer).save_pretrained(folder)
    return model


def scores_alone(model, waveform, *, do_normalize=True):
    features = transformers.Wav2Vec2FeatureExtractor(do_normalize=do_normalize)
    inputs = features(waveform, sampling_rate=16_000, return_tensors="pt")
    return model(**inputs).logits[0].numpy(force=True)


def noise(*lengths):
    """Each waveform has a loudness and an offset of its own."""
    rng = np.random.default_rng(0)
    return [
        rng.normal(rng.uniform(-0.1, 0.1), rng.uniform(0.01, 0.2), n).astype("f4") for n in lengths
    ]
