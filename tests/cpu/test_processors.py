"""What is run here, beside what the machine that stored the answers found."""

import numpy as np
import pytest

from nopad.cli.samples import FAMILIES, evaluate
from nopad.models import Encoder
from tests.models.saved import cosines, each_alone, save_model
from tests.table import assert_close

pytestmark = pytest.mark.skipif("not config.getoption('answers')", reason="`make arm` runs these")

SAMPLES = {name: sample for family in FAMILIES.values() for name, sample in family.items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_forward_kernel(name, answer):
    results = evaluate(SAMPLES[name], "float32").results
    assert_close(results, answer(lambda: results), 1e-5)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_the_encoder_in_every_precision(kind, tmp_path, answer, use_threads):
    texts = ["a b, c", "", "北京 haa g. " * 3]

    def by_transformers():
        theirs = save_model(tmp_path, kind)
        states = np.concatenate(each_alone(theirs, Encoder.load(tmp_path).tokenize(texts)))
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}, states

    files, expected = answer(by_transformers)
    (folder := tmp_path / "copy").mkdir()
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    use_threads(2)
    models = (Encoder.load(folder, precision=name) for name in ("full", "bfloat16", "int8"))
    full, bfloat16, int8 = (model(model.tokenize(texts)).values for model in models)
    np.testing.assert_allclose(full, expected, atol=3e-5)
    assert cosines(bfloat16, expected).min() > 0.999
    assert cosines(int8, expected).min() > 0.99
