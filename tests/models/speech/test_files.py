import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nopad import Ragged
from nopad.io import FormatError
from nopad.models import Recognizer
from tests.models.saved import change_json
from tests.models.speech.saved import noise, save_model, scores_alone


def test_both_spellings_of_the_weight_norm_are_read(speech, folder):
    spellings = [("weight_g", "weight_v"), [f"parametrizations.weight.original{i}" for i in "01"]]
    weights, x = load_file(folder / "model.safetensors"), Ragged.from_list(noise(300))
    stem = "wav2vec2.encoder.pos_conv_embed.conv."
    pair = [weights.pop(stem + it) for names in spellings for it in names if stem + it in weights]
    for names in spellings:
        own = {stem + name: array for name, array in zip(names, pair, strict=True)}
        save_file(weights | own, folder / "model.safetensors")
        np.testing.assert_array_equal(Recognizer.load(folder)(x).values, speech(x).values)


def test_the_older_preprocessor_file_is_followed(tmp_path):
    theirs, (waveform,) = (
        save_model(tmp_path, feat_extract_norm="layer", conv_bias=True),
        noise(300),
    )
    (tmp_path / "processor_config.json").unlink(missing_ok=True)
    change_json(tmp_path / "preprocessor_config.json", do_normalize=False, sampling_rate=8000)
    model, expected = Recognizer.load(tmp_path), scores_alone(theirs, waveform, do_normalize=False)
    assert model.rate == 8000
    np.testing.assert_allclose(model(Ragged.from_list([waveform])).values, expected, atol=2e-5)


def test_labels_follow_the_tokenizer(folder):
    (folder / "vocab.json").write_text(json.dumps({"A": 0, "_": 1, "|": 2, "?": 3, "#": 4}))
    (folder / "added_tokens.json").write_text(json.dumps({"<s>": 5, "</s>": 77}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"unk_token": {"content": "?"}}))
    settings = {"pad_token": "#", "word_delimiter_token": "_", "do_lower_case": True}
    settings["added_tokens_decoder"] = {"7": {"content": "CH"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    change_json(folder / "config.json", pad_token_id=4)
    model = Recognizer.load(folder)
    assert (model.labels, model.blank) == (("a", " ", "|", "?", "", "", "?", "ch", "?", "?"), 4)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "model_type", "wavlm"),
        ("config.json", "architectures", ["Wav2Vec2ForPreTraining"]),
        ("config.json", "add_adapter", True),
        ("config.json", "adapter_attn_dim", 16),
        ("config.json", "conv_pos_batch_norm", True),
        ("config.json", "conv_stride", [5, 2, 0, 1]),
        ("config.json", "conv_kernel", [10, 3]),
        ("config.json", "feat_extract_activation", "mish"),
        ("config.json", "num_conv_pos_embedding_groups", 7),
        ("config.json", "pad_token_id", 6),
        ("processor_config.json", "feature_extractor", {"feature_size": 80}),
        ("tokenizer_config.json", "tokenizer_class", "Wav2Vec2PhonemeCTCTokenizer"),
        ("vocab.json", "F", 10),
        ("vocab.json", "F", 5),
        ("vocab.json", "eng", {"a": 0}),
    ],
)
def test_a_setting_that_would_be_misread_is_refused_by_name(file, key, value, folder):
    (folder / "model.safetensors").unlink()  # no weight is fetched first
    change_json(folder / file, **{key: value})
    with pytest.raises(FormatError, match=f"{file} sets") as error:
        Recognizer.load(folder)
    assert key in str(error.value)


def test_a_weight_with_no_place_is_refused(folder):
    change_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(FormatError, match=r"encoder\.layers\.1\..* has no place"):
        Recognizer.load(folder)
