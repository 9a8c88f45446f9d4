"""The states and logits of each architecture, beside those of transformers."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from nopad import Ragged
from nopad.models import Encoder, encoder
from nopad.models.architectures import ACTIVATIONS, ARCHITECTURES
from tests.models.saved import WORDS, cosines, each_alone, save_model
from tests.table import assert_same_bits


def _ids(rng, lengths):
    """The id of RoBERTa's padding is among them, which its positions skip."""
    return Ragged.from_lengths(rng.integers(0, len(WORDS), sum(lengths)), lengths)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_states(kind, rng, tmp_path):
    theirs, ids = save_model(tmp_path, kind, positions=302), _ids(rng, [5, 1, 300, 17])
    expected = np.concatenate(each_alone(theirs, ids))
    assert_allclose(Encoder.load(tmp_path)(ids).values, expected, atol=3e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(("bert", {"hidden_act": name}) for name in ACTIVATIONS),
        ("bert", {"hidden_size": 64, "intermediate_size": 5, "layer_norm_eps": 0.1}),
        ("bert", {"hidden_size": 21, "num_attention_heads": 3, "num_hidden_layers": 1}),
        ("roberta", {"pad_token_id": 0}),
        ("mpnet", {"pad_token_id": 0}),
        ("distilbert", {"layer_norm_eps": 0.1}),
        ("distilbert", {"sinusoidal_pos_embds": True, "activation": "relu"}),
        ("modernbert", dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias"], True)),
        ("modernbert", {"global_attn_every_n_layers": 2, "local_rope_theta": 5.0}),
    ],
    ids=str,
)
def test_options(kind, settings, rng, tmp_path):
    theirs, ids = save_model(tmp_path, kind, **settings), _ids(rng, [20, 3])
    expected = np.concatenate(each_alone(theirs, ids))
    assert_allclose(Encoder.load(tmp_path)(ids).values, expected, atol=3e-5)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logits_of_texts_and_of_tokens(kind, tmp_path):
    texts = ["a b, c", "", "北京 haa g"]
    theirs = save_model(tmp_path, kind, "classify", classifier_pooling="mean", num_labels=3)
    model = Encoder.load(tmp_path)
    ids = model.tokenize(texts)
    assert model.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    assert_allclose(model.classify(texts), each_alone(theirs, ids), atol=3e-5)

    theirs = save_model(tmp_path, kind, "tag", id2label={0: "B-X", 1: "B-Y"})
    chances = torch.tensor(each_alone(theirs, ids)[0][1:-1]).softmax(1).max(1)
    spans = Encoder.load(tmp_path).tag(texts)[0]
    assert [span.label for span in spans] == ["XY"[best] for best in chances.indices]
    assert_allclose([span.score for span in spans], chances.values, atol=1e-5)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.parametrize(("precision", "least"), [("full", 1), ("bfloat16", 0.999), ("int8", 0.99)])
def test_the_same_bits_however_it_is_run(
    kind, precision, least, rng, tmp_path, use_threads, monkeypatch
):
    save_model(tmp_path, kind)
    model, ids = Encoder.load(tmp_path, precision=precision), _ids(rng, [0, 30, 1, 7, 0, 22] * 6)
    use_threads(1)
    states = model(ids)
    assert cosines(states.values, Encoder.load(tmp_path)(ids).values).min() > least - 1e-6
    use_threads(3)
    parts = [slice(None), slice(1), slice(1, 2), slice(2, 3), slice(3, 9), slice(0)]
    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(
            list(pool.map(model, [ids[it] for it in parts])), [states[it] for it in parts]
        )
    stored = pickle.dumps(model)
    assert b"nopad.models." not in stored
    monkeypatch.setattr(encoder, "_TOKENS_PER_THREAD", 5)
    assert_same_bits(pickle.loads(stored)(ids), states)


def test_token_types_and_tensors(rng, tmp_path):
    theirs, ids = save_model(tmp_path), _ids(rng, [6, 3])
    types = ids.with_values(ids.values % 2)
    states = Encoder.load(tmp_path)(ids.to("cpu"), token_types=types)
    assert_allclose(
        states.values.numpy(), np.concatenate(each_alone(theirs, ids, types)), atol=3e-5
    )


@pytest.mark.parametrize(
    ("ids", "types", "error", "message"),
    [
        ([[1, 99]], None, IndexError, r"ids.values\[1\] is 99"),
        ([[-1]], None, IndexError, r"ids.values\[0\] is -1"),
        ([[1.0]], None, TypeError, "must hold integers"),
        ([[[1, 2]]], None, ValueError, "ids.values has shape"),
        ([[1], [1] * 33], None, ValueError, "sequence 1 of ids has 33 tokens.*at most 32"),
        ([[1, 2]], [[0, 2]], IndexError, r"token_types.values\[1\] is 2"),
        ([[1, 2]], [[0], [0]], ValueError, "the same lengths"),
    ],
)
def test_bad_ids_are_named(ids, types, error, message, tmp_path):
    save_model(tmp_path)
    ids, types = (it and Ragged.from_list([*map(np.array, it)]) for it in (ids, types))
    with pytest.raises(error, match=message):
        Encoder.load(tmp_path)(ids, token_types=types)


def test_ctrl_c_stops_it(rng, tmp_path, polls, use_threads):
    save_model(tmp_path)
    use_threads(1)
    model, ids = Encoder.load(tmp_path), _ids(rng, [30] * 9)
    states = model(ids)
    polls.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        model(ids)
    assert_same_bits(model(ids), states)


def test_minilm_as_published():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A man plays guitar.", "", "Naïve 北京 :)", "It rains. " * 100, "Thanks,", "12/31/99"]
    feed = transformers.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=256)
    theirs = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    means = np.stack([states.mean(0) for states in each_alone(theirs, feed["input_ids"])])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert_allclose(Encoder.load(name).embed(texts), expected, atol=2e-6)
    assert cosines(Encoder.load(name, precision="int8").embed(texts), expected).min() > 0.995
