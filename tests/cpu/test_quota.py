"""A container's CPU quota, read from made-up system files."""

import functools
import math
import sys
from types import SimpleNamespace

import pytest

import nopad
from nopad.cpu.runtime import call, threads
from nopad.cpu.runtime.quota import cores_in_quota


def _v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "75000 50000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/é", {"pod/cpu.max": "300000 100000", "pod/é/cpu.max": "max 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "800000 100000", "pod/box/cpu.max": "400000 100000"}, 4),
        ("0::/a", {"b/cpu.max": "100000 100000"}, math.inf),
        ("5:cpuset:/a\n4:cpu,cpuacct:/b\n0::/", _v1("cpu/a", 1000) | _v1("cpu/b", 250_000), 3),
        ("4:cpuacct,cpu:/docker/1f", _v1("cpu", 200_000), 2),
        ("1:cpu:/", _v1("cpu", -1), math.inf),
    ],
)
def test_the_tightest_quota_counts(groups, files, cores, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n", "utf-8")
    assert cores_in_quota(tmp_path) == cores


def test_a_system_without_control_groups_has_none(tmp_path):
    assert cores_in_quota(tmp_path) == math.inf


@pytest.mark.parametrize(
    ("torchs", "variable", "chosen", "count", "borrows_torchs"),
    [
        (None, "", None, 4, False),
        (None, "8", None, 8, False),
        (None, "", 8, 8, False),
        (64, "", None, 4, False),
        (64, "", 8, 8, False),
        (4, "", None, 4, True),
        (2, "", None, 2, True),
        (8, "8", None, 8, True),
    ],
)
def test_four_cores_of_sixty_four(torchs, variable, chosen, count, borrows_torchs, monkeypatch):
    torch = torchs and SimpleNamespace(get_num_threads=lambda: torchs)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, value in {
        "cores_in_quota": lambda: 4,
        "most_by_default": functools.cache(threads.most_by_default.__wrapped__),
        "openmp": lambda: (1, 1),
        "chosen_count": chosen,
    }.items():
        monkeypatch.setattr(threads, name, value)
    monkeypatch.setattr(call, "the_pool", lambda: SimpleNamespace(address=1))
    host = call._Host()
    assert host._recruit(0) == nopad.get_num_threads() == count
    assert bool(host.state[call.PARALLEL]) == borrows_torchs
