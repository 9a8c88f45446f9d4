import pytest

from nopad.cli import main
from nopad.cpu.compiler import target

x86_only = pytest.mark.skipif(not target.IS_X86, reason="the processors named here are x86")

# What is loaded is compared, not what is compiled, since other tests fill the cache on disk too.
WARM_THEN_USE = """
import numpy as np, torch, nopad
from nopad import Ragged, nn
from nopad.cli import main
from nopad.cpu.compiler import cross
from nopad.cpu.runtime import call
from tests import table

assert main(["warm"]) == 0
warmed = set(cross.versions_in_use())

call._NANOSECONDS_PER_THREAD = 0
call._idle.clear()
nopad.set_num_threads(torch.get_num_threads() + 1)
for dtype in ("float32", "float64", "float16"):
    for operator in table.operators():
        args = operator.sample(np.random.default_rng(0), table.LENGTHS["mixed"])
        if operator.takes_numpy:
            operator.call(*table.as_numpy(args, dtype))
        result = operator.call(*(args := table.as_torch(args, dtype)))
        if operator.differentiable:
            table.gradients(result, args)

ids = Ragged.from_lengths(torch.arange(40) % 5, [30, 0, 10])
for sparse in (False, True):
    y, _ = nn.GRU(8, 5, 2)(nn.Embedding(5, 8, padding_idx=0, sparse=sparse)(ids))
    nn.CRF(5)(y, ids).backward()
for precision in ("full", "bfloat16", "int8"):
    for module in (nn.LSTM(8, 5, proj_size=2), nn.GRU(8, 5), nn.RNN(8, 5)):
        module.freeze(precision=precision).step(np.ones((2, 8), "float32"))
stream = nopad.CTCStream()
stream.feed(np.random.default_rng(0).random((3000, 5), "float32"))
lm = nopad.decoding.NgramModel.load("tests/ngram/samples/trie.bin")
build = nopad.compat.pyctcdecode.build_ctcdecoder
decoder = build(["", " ", "A"], "tests/ngram/samples/small.arpa")
decoder.decode_beams(np.zeros((9, 3), "float16"), hotwords=["A"])
nopad.decoding.CTCDecoder(["", " ", "A"], lm=lm, lexicon=["A"]).stream().feed(np.zeros((9, 3)))
print("unwarmed:", sorted(map(str, set(cross.versions_in_use()) - warmed)))
"""

WARM_ONE_SAMPLE = """
import sys
sys.modules["torch"] = None
import nopad
from nopad.cli import main, samples

samples.DTYPES = ["float32"]
samples.FAMILIES = {"take": {"take": lambda make: nopad.take(make.floats(7), make.ids())}}
sys.exit(main(["warm", "--cpu", sys.argv[1]]))
"""

USE = """
import sys, numpy as np, nopad
sys.stderr = sys.stdout
print(nopad.take(np.arange(5, dtype="float32"), [4, 2]))
"""


def test_after_warm_real_use_needs_no_other_kernel(run_python):
    assert run_python("-c", WARM_THEN_USE).splitlines()[-1] == "unwarmed: []"


@x86_only
def test_another_processor_finds_its_kernels(run_python, tmp_path):
    name = {128: "nehalem", 256: "haswell", 512: "icelake-server"}[target.VECTOR_BITS]
    printed = run_python("-c", WARM_ONE_SAMPLE, name, NOPAD_CACHE_DIR=tmp_path)
    assert "forward only, since torch is absent" in printed
    # A machine of the same width, but with another name, and so with no kernels of its own.
    assert run_python("-c", USE, NOPAD_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="core2") == "[4. 2.]\n"


@x86_only
def test_code_for_a_wider_processor_is_compiled_but_never_loaded(run_python, tmp_path):
    printed = run_python("-c", WARM_ONE_SAMPLE, "znver4", NOPAD_CACHE_DIR=tmp_path)
    count = int(printed.splitlines()[-1].split()[0])
    assert len(list(tmp_path.iterdir())) == 2 * count
    without_avx = {"NUMBA_ENABLE_AVX": 0, "NUMBA_CPU_NAME": "core2", "NOPAD_VECTOR_BITS": 512}
    assert "compiling" in run_python("-c", USE, NOPAD_CACHE_DIR=tmp_path, **without_avx)


@pytest.mark.skipif("+amx-tile" not in target.CPU_FEATURES, reason="needs AMX")
def test_what_only_this_processor_calls_is_not_compiled_for_another(run_python, tmp_path):
    linear = "nopad.FrozenLinear(make.floats(3, 5), precision='bfloat16')(make.floats(9, 5))"
    code = WARM_ONE_SAMPLE.replace("nopad.take(make.floats(7), make.ids())", linear)
    assert "x86-64-v2" in run_python("-c", code, "nehalem", NOPAD_CACHE_DIR=tmp_path)


@x86_only
@pytest.mark.parametrize(
    ("name", "bits"), [("sandybridge", 128), ("znver3", 256), ("skylake-avx512", 512)]
)
def test_the_width_of_a_named_processor(name, bits):
    assert target.vector_bits_of(name) == bits


def test_an_unknown_processor_is_refused(capsys):
    assert main(["warm", "--cpu", "pentium9"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "'pentium9' is not a known" in line


def test_an_unwritable_cache_is_refused(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NOPAD_CACHE_DIR", str(tmp_path / "file"))
    assert main(["warm"]) == 1
    assert "cannot be written" in capsys.readouterr().err
