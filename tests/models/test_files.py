"""Each form in which a model is published is read, or refused by name."""

import pickle

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from nopad.io import FormatError
from nopad.models import Encoder
from tests.models.saved import WORDS, change_json, each_alone, save_model, save_modules
from tests.table import assert_same_bits

TEXTS = ["a b, c", "", "HAB 北京 [SEP] z"]


def _means(theirs, ids):
    return np.stack([states.mean(0) for states in each_alone(theirs, ids)])


def _change_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_shards_of_any_float(dtype, tmp_path):
    theirs = save_model(tmp_path).to(dtype)
    (tmp_path / "model.safetensors").unlink()
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    model = Encoder.load(tmp_path)
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    assert_allclose(model.embed(TEXTS), _means(theirs.float(), model.tokenize(TEXTS)), atol=2e-5)


def test_the_files_of_the_first_berts(tmp_path):
    save_model(tmp_path)
    expected = Encoder.load(tmp_path).embed(TEXTS)

    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    _change_weights(tmp_path, lambda weights: {old(name): it for name, it in weights.items()})
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*WORDS, ""]).encode("utf-8-sig"))
    assert_same_bits(Encoder.load(tmp_path).embed(TEXTS), expected)
    change_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert Encoder.load(tmp_path).tokenize(["a A"]).values.tolist() == [3, 5, 2, 4]


def test_a_word_list_is_not_taken_for_berts(tmp_path):
    save_model(tmp_path, "mpnet")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS), "utf-8")
    with pytest.raises(FormatError, match=r"'mpnet', whose rules are not in vocab\.txt"):
        Encoder.load(tmp_path)


def _assert_same_ids(folder, texts):
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts, truncation=True)
    assert [it.tolist() for it in Encoder.load(folder).tokenize(texts)] == expected["input_ids"]


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False, "tokenize_chinese_chars": False},
        {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"},
        {"added_tokens_decoder": {"1": {"content": "[unused]"}, "19": {"content": "zz"}}},
        {"model_max_length": 6},
    ],
    ids=str,
)
def test_settings_beside_the_tokenizers_file(settings, tmp_path):
    save_model(tmp_path)
    cut = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    change_json(tmp_path / "tokenizer.json", truncation=cut)
    change_json(tmp_path / "tokenizer_config.json", **{"model_max_length": 32} | settings)
    _assert_same_ids(tmp_path, [*TEXTS, "a [unused] zz b"])


def test_a_space_before_the_first_word(tmp_path):
    save_model(tmp_path, "roberta")
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "Ġ", "Ġa"]
    vocabulary = {word: id for id, word in enumerate(words)}
    transformers.RobertaTokenizer(vocabulary, [("Ġ", "a")]).save_pretrained(tmp_path)
    change_json(tmp_path / "tokenizer_config.json", add_prefix_space=True, model_max_length=30)
    _assert_same_ids(tmp_path, ["a a", " a", ""])
    assert Encoder.load(tmp_path).tokenize(["a"]).values.tolist() == [0, 7, 2]


def test_an_early_sentence_transformer_that_lowers_its_texts(tmp_path):
    save_model(tmp_path)
    change_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    change_json(tmp_path / "sentence_roberta_config.json", do_lower_case=True, max_seq_length=5)
    model = pickle.loads(pickle.dumps(Encoder.load(tmp_path)))
    assert model.tokenize(["A [SEP] B c"]).values.tolist() == [3, 5, 4, 6, 4]


def test_a_rerankers_prompt_and_inputs(tmp_path):
    theirs = save_model(tmp_path, head="classify")
    change_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids"])
    prompts = {"prompts": {"query": "h "}, "default_prompt_name": "query"}
    change_json(tmp_path / "config_sentence_transformers.json", **prompts)
    expected = each_alone(theirs, [[3, 12, 5, 4, 6, 4]])
    assert_allclose(Encoder.load(tmp_path).classify([("a", "b")]), expected, atol=2e-5)


def test_a_null_local_rotary_base_is_the_global_one(tmp_path):
    theirs = save_model(tmp_path, "modernbert", global_rope_theta=9.0, local_rope_theta=9.0)
    older = {"rope_parameters": None, "global_rope_theta": 9.0, "local_rope_theta": None}
    change_json(tmp_path / "config.json", **older)
    model = Encoder.load(tmp_path)
    assert_allclose(model.embed(TEXTS), _means(theirs, model.tokenize(TEXTS)), atol=2e-5)


_POOLED = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}


@pytest.mark.parametrize("mode", _POOLED)
def test_each_pooling(mode, tmp_path):
    theirs = save_model(tmp_path)
    save_modules(tmp_path, "Pooling", pooling_mode=mode)
    model = Encoder.load(tmp_path)
    expected = [*map(_POOLED[mode], each_alone(theirs, model.tokenize(TEXTS)))]
    assert_allclose(model.embed(TEXTS), expected, atol=3e-5)
    assert model.embed([]).shape == (0, 40)


def test_prompts_poolings_a_dense_layer_and_unit_length(tmp_path, rng):
    theirs = save_model(tmp_path)
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    save_modules(tmp_path, "Pooling", "Dense", "Normalize", include_prompt=False, **switches)
    tanh = "torch.nn.modules.activation.Tanh"
    change_json(tmp_path / "2_Dense/config.json", out_features=7, activation_function=tanh)
    weight, bias = rng.normal(0, 0.1, (7, 80)), rng.normal(size=7)
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors"
    )
    prompts = {"prompts": {"query": "g h ", "passage": ""}, "default_prompt_name": "query"}
    change_json(tmp_path / "config_sentence_transformers.json", **prompts)
    model = Encoder.load(tmp_path)
    for prompt, before, skipped in (None, "g h ", 3), ("passage", "", 0):
        states = each_alone(theirs, model.tokenize(before + text for text in TEXTS))
        rows = np.tanh(
            np.array([[*it[skipped], *it[skipped:].mean(0)] for it in states]) @ weight.T + bias
        )
        expected = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        assert_allclose(model.embed(TEXTS, prompt=prompt), expected, atol=2e-5)
    with pytest.raises(ValueError, match=r"this model names \['query', 'passage'\]"):
        model.embed(TEXTS, prompt="document")


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("bert", "config.json", {"model_type": "gpt2"}, "model_type to 'gpt2'"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder"),
        ("bert", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("bert", "config.json", {"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ("bert", "config.json", {"num_attention_heads": 7}, "num_attention_heads to 7"),
        ("bert", "config.json", {"num_hidden_layers": 0}, "num_hidden_layers to 0"),
        ("bert", "config.json", {"num_hidden_layers": 10**12}, "lacks the weight 'encoder.layer.3"),
        ("bert", "config.json", {"hidden_size": "40"}, "hidden_size to '40'"),
        ("bert", "config.json", {"intermediate_size": 9}, r"dense.weight has shape \(72, 40\)"),
        ("bert", "config.json", {"architectures": ["BertForTokenClassification"]}, "classifier"),
        ("bert", "sentence_bert_config.json", {"max_seq_length": 2}, "no room for text"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode to 'median'"),
        ("bert", "tokenizer.json", {"model": 1}, "tokenizer.json is damaged"),
        ("bert", "config.json", {"architectures": ["BertCrfForTokenClassification"]}, "BertCrf"),
        ("bert", "config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("bert", "adapter_config.json", {"r": 8}, "Merge the adapter"),
        ("bert", "added_tokens.json", {"new": 99}, "no place for 'new' at id 99"),
        ("bert", "tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        (
            "bert",
            "2_Normalize/config.json",
            {"module_input_name": "token_embeddings"},
            "input_name",
        ),
        ("bert", "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("bert", "sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("bert", "sentence_bert_config.json", {"tokenizer_args": {"a": 1}}, "tokenizer_args"),
        (
            "bert",
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        ("modernbert", "config.json", {"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ("modernbert", "config.json", {"layer_types": ["full_attention"]}, "layer_types"),
        (
            "modernbert",
            "config.json",
            {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}},
            "'yarn'",
        ),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(kind, file, change, message, tmp_path):
    save_model(tmp_path, kind)
    save_modules(tmp_path, "Pooling", "Normalize", pooling_mode="mean")
    change_json(tmp_path / file, **change)
    with pytest.raises(FormatError, match=message):
        Encoder.load(tmp_path)


def test_files_that_would_be_misread_are_refused(tmp_path):
    def refused(message):
        with pytest.raises(FormatError, match=message):
            Encoder.load(tmp_path)

    save_model(tmp_path)
    _change_weights(tmp_path, lambda weights: weights | {"encoder.layer.1.adapter": np.ones(1)})
    refused("'encoder.layer.1.adapter' has no place")
    _change_weights(tmp_path, lambda weights: {k: it.astype("i1") for k, it in weights.items()})
    refused("holds I8")
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    refused("damaged or incomplete")
    file.rename(tmp_path / "pytorch_model.bin")
    refused("A pickle, such as pytorch_model.bin, is never read")
    change_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../a.safetensors"})
    refused("outside its folder")
    save_modules(tmp_path, "Pooling", "LSTM")
    refused(r"sentence_transformers\.models\.LSTM")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        Encoder.load(tmp_path / "config.json")


def test_offline_a_file_that_the_cache_lacks_is_not_taken_for_absent(tmp_path, monkeypatch):
    """As transformers leaves it: with no modules.json, and no list of the model's files."""
    home, commit = tmp_path / "models--nobody--model", "a" * 40
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(commit)
    save_model(home / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="Check the name and the connection, or give a folder"):
        Encoder.load("nobody/model")
