import re

import pytest
import torch

import nopad
from nopad.cli import check, main, samples
from nopad.cpu.compiler import target
from nopad.gpu import routing
from tests.gpu.interpreter import faster_interpreter  # noqa: F401


def test_info(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("NOPAD_CACHE_DIR", str(tmp_path))
    (tmp_path / "one.kernel").write_bytes(bytes(1 << 19))
    assert main(["info"]) == 0
    facts = dict(re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    assert facts["nopad"] == nopad.__version__
    assert torch.__version__.startswith(facts["torch"])
    assert facts["vector width"] == f"{target.VECTOR_BITS} bits"
    assert facts["threads"] == str(nopad.get_num_threads())
    assert facts["cache"] == f"{tmp_path} (1 kernels, 0.5 MiB)"
    assert facts["GPU"].startswith("none") != torch.cuda.is_available()


def test_check_without_a_gpu_says_so(capsys, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["info", "--check"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "there is no GPU" in line


@pytest.mark.usefixtures("faster_interpreter")
def test_check_passes(capsys, monkeypatch):
    if not torch.cuda.is_available():  # the interpreter is slow, and tests/gpu has both dtypes
        monkeypatch.setattr(samples, "_LENGTHS", lengths := (2, 0, 1))
        monkeypatch.setattr(samples.Inputs.ids, "__defaults__", (0, lengths))
        monkeypatch.setattr(check, "_LIMITS", {"float64": check._LIMITS["float64"]})
    status, printed = main(["info", "--check"]), capsys.readouterr().out
    assert status == 0, printed
    assert "All agree." in printed


def test_the_samples_name_every_operator():
    names = " ".join(name for family in samples.FAMILIES.values() for name in family)
    named = set(re.findall(r"\w+", names))
    no_kernels = {"Ragged", "RowSparse", "crf_constraints", "rank_table"}
    no_kernels |= {"Alignment", "Constraints", "Hypothesis", "RankTable", "ScoredPath"}
    assert set(nopad.__all__) - named == no_kernels | {"get_num_threads", "set_num_threads"}


def _crash(x):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda x: x + 1e-7, "TOO LARGE"),
        (lambda x: x * torch.nan, "TOO LARGE"),
        (lambda x: 2 * x - x.detach(), "TOO LARGE"),  # only the gradient is wrong
        (lambda x: x[:1], "TOO LARGE"),
        (_crash, "no such kernel"),
    ],
)
def test_check_finds_a_fault(fault, verdict, capsys, monkeypatch):
    def faulty(make):
        x = make.floats(3)
        return fault(x) if routing.on_gpu(x) else x

    pytest.importorskip("triton")
    calls = {"faulty": faulty, "sound": lambda make: -make.floats(3)}
    monkeypatch.setattr(samples, "FAMILIES", {"family": calls})
    assert main(["info", "--check"]) == 1
    *_, faulty_row, sound_row, summary = capsys.readouterr().out.splitlines()
    assert faulty_row.endswith(verdict)
    assert sound_row.split() == ["sound"] + ["0.0e+00"] * 4
    assert summary.startswith("Failed: faulty.")
