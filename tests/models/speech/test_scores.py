import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import nopad
from nopad import Ragged
from nopad.models import Recognizer
from tests.models.speech.saved import HOP, REACH, noise, save_model, scores_alone

LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
LONG_REACH = {
    "conv_dim": [8] * 7,
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
    "conv_stride": [5] + [2] * 6,
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", LARGE),
        ("wav2vec2", LONG_REACH | {"conv_bias": True, "layer_norm_eps": 0.01}),
        ("hubert", {"feat_proj_layer_norm": False, "num_conv_pos_embeddings": 7}),
        ("hubert", LARGE | {"feat_extract_activation": "relu", "hidden_act": "silu"}),
    ],
)
def test_each_waveform_gets_the_scores_that_transformers_gives_it_alone(kind, settings, tmp_path):
    theirs, waveforms = save_model(tmp_path, kind, **settings), noise(400, 8123, 977)
    expected = [scores_alone(theirs, waveform) for waveform in waveforms]
    for precision, error in ("full", 1e-5), ("bfloat16", 0.02), ("int8", 0.05):
        found = Recognizer.load(tmp_path, precision=precision)(Ragged.from_list(waveforms))
        assert found.lengths.tolist() == [*map(len, expected)]
        wanted = np.concatenate(expected)
        assert np.linalg.norm(found.values - wanted) < error * np.linalg.norm(wanted)
        assert abs(found.values - wanted).max() < 5 * error * abs(wanted).max()


def test_the_published_model_gives_the_scores_of_transformers():
    name, time = "facebook/wav2vec2-base-960h", np.arange(9000) / 16_000
    waveform = (0.2 * np.sin(900 * time + 2000 * time**2) + noise(9000)[0]).astype(np.float32)
    expected = scores_alone(transformers.AutoModelForCTC.from_pretrained(name), waveform)
    model = Recognizer.load(name)
    assert (model.rate, model.frame_seconds, model.blank) == (16_000, 0.02, 0)
    np.testing.assert_allclose(model(Ragged.from_list([waveform])).values, expected, atol=2e-3)


@pytest.mark.parametrize("precision", ["full", "bfloat16", "int8"])
def test_bits_are_the_same_in_any_batch_or_thread_and_from_a_pickle(precision, folder):
    model = Recognizer.load(folder, precision=precision)
    waveforms = noise(0, REACH, 17_000, REACH - 1, 300, 16_000, REACH + HOP, 0)
    waveforms[4][7] = np.nan
    together = model(Ragged.from_list(waveforms))
    assert together.lengths.tolist() == [0, 1, 849, 0, 14, 799, 2, 0]
    assert [np.isnan(it).any() for it in together] == [at == 4 for at in range(8)]
    folder.rename(folder.with_name("gone"))
    copy, threads = pickle.loads(pickle.dumps(model)), nopad.get_num_threads()
    nopad.set_num_threads(3)
    try:
        with ThreadPoolExecutor(2) as pool:
            alone = list(pool.map(lambda it: copy(Ragged.from_list([it])).values, waveforms))
    finally:
        nopad.set_num_threads(threads)
    np.testing.assert_array_equal(np.concatenate(alone), together.values)
    assert copy.transcribe(waveforms[2:3]) == model.transcribe(waveforms[2:3])


def test_tensors_and_outer_levels_come_back(speech):
    flat = Ragged.from_list(noise(100, 200, 60))
    nested = speech(Ragged(torch.tensor(flat.values).double(), [0, 2, 3], flat.offsets))
    assert [it.tolist() for it in nested.lod] == [[0, 2, 3], [0, 4, 13, 15]]
    assert torch.equal(nested.values, torch.tensor(speech(flat).values))


def test_silence_and_an_empty_batch_have_scores(speech):
    assert np.isfinite(speech(Ragged.from_list([np.zeros(500)])).values).all()
    assert speech(Ragged(np.zeros(0), [0])).values.shape == (0, len(speech.labels))


def test_samples_that_would_be_misheard_are_refused(speech):
    with pytest.raises(TypeError, match=r"int16.*32768"):
        speech(Ragged.from_list([np.zeros(99, np.int16)]))
    with pytest.raises(ValueError, match=r"\(99, 2\).*one channel"):
        speech(Ragged.from_list([np.zeros((99, 2))]))
