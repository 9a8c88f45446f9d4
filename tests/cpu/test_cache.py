import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

from nopad.cpu import gemm, jit, vecmath
from nopad.cpu.compiler import cache, tracing, units
from nopad.cpu.compiler.digest import digest
from nopad.ops.rnn.cpu import cells, layer
from nopad.tensors import limits

KERNEL = """
import logging, pathlib, sys
import numpy as np
from nopad.cpu.jit import serial
from nopad.cpu.simd import load, sum_lanes

@serial
def total(x, at):
    return sum_lanes(load(x, at, 2)) * {factor}

sys.stderr = sys.stdout
exec(sys.argv[2])
try:
    print(total(np.ones(3), int(sys.argv[1])))
except IndexError as error:
    print(error)
"""


@pytest.fixture
def run(run_python, tmp_path):
    def run(factor=1, at=0, first="", cache=tmp_path / "cache", **variables):
        script = tmp_path / f"kernel{factor}.py"
        if not script.exists():
            script.write_text(KERNEL.format(factor=factor))
        return run_python(script, at, first, NOPAD_CACHE_DIR=cache, **variables).splitlines()

    return run


@pytest.fixture
def cold(tmp_path):
    return (
        "Cold start: compiling nopad's kernels as needed. "
        f"Later runs will load them from {tmp_path / 'cache'}."
    )


def test_a_cold_start_says_so_once_and_a_warm_one_is_silent(run, cold):
    other_version = "total(np.ones(3, np.float32), 0)"
    assert run(first=other_version) == [cold, "2.0"]
    assert run(first=other_version) == ["2.0"]


def test_the_line_can_be_silenced(run):
    assert run(first="logging.getLogger('nopad').setLevel('ERROR')") == ["2.0"]


def test_a_damaged_file_is_replaced(run, cold, tmp_path):
    run()
    (stored,) = (tmp_path / "cache").iterdir()
    whole = stored.read_bytes()
    for damaged in (b"", whole[:500] + bytes([whole[500] ^ 1]) + whole[501:], whole[:-100]):
        stored.write_bytes(damaged)
        assert cache.load(stored) is None
    assert run() == [cold, "2.0"]
    assert run() == ["2.0"]


def test_an_upgrade_is_a_miss_even_if_the_old_code_compiles_after_it(run, cold):
    upgrade = "p = pathlib.Path(__file__); p.write_text(p.read_text().replace('* 1', '* 3'))"
    assert run(first=upgrade) == [cold, "2.0"]
    assert run() == [cold, "6.0"]


@pytest.mark.parametrize("package", [cache.numba, cache.llvmlite, cache.np])
def test_an_upgraded_dependency_is_a_miss(package, monkeypatch):
    before = cache.paths_for("kernel.sources")
    monkeypatch.setattr(package, "__version__", "99")
    assert set(before).isdisjoint(cache.paths_for("kernel.sources"))


def test_nowhere_to_write_is_no_error(run, tmp_path):
    (tmp_path / "file").touch()
    line, result = run(cache=tmp_path / "file" / "cache")
    assert line.endswith("cannot be written: set NOPAD_CACHE_DIR.")
    assert result == "2.0"


def test_a_user_without_a_home_never_writes_to_the_working_folder(monkeypatch):
    monkeypatch.delenv("NOPAD_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", str)
    assert cache.directory().root  # on Windows it has no drive, so is not "absolute"


def test_four_cold_processes_at_once(run, tmp_path):
    run(cache=tmp_path / "elsewhere")  # writes the script
    with ThreadPoolExecutor(4) as launcher:
        assert [lines[-1] for lines in launcher.map(run, [1] * 4)] == ["2.0"] * 4
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert run() == ["2.0"]


def test_a_full_cache_drops_the_kernels_unused_for_longest_and_nothing_else(run, tmp_path):
    folder = tmp_path / "cache"
    folder.mkdir()
    for name, last_read in [("old.kernel", 1), ("used.kernel", 2), ("notes.txt", 0)]:
        with open(folder / name, "wb") as file:
            file.truncate(cache._MOST_BYTES // 2)
        os.utime(folder / name, (last_read, 0))
    run()
    left = {path.name.partition("-")[0] for path in folder.iterdir()}
    assert left == {"used.kernel", "notes.txt", "__main__.total"}


def test_ctrl_c_within_llvm_arrives_once_the_kernel_is_ready(run):
    interrupt = """if True:
        import signal
        from nopad.cpu.compiler import linker
        signal.signal(signal.SIGINT, signal.default_int_handler)
        link = linker.load
        def press(*args):
            address = link(*args)
            signal.raise_signal(signal.SIGINT)
            return address
        linker.load = press
        try:
            total(np.ones(3), 0)
        except KeyboardInterrupt:
            print("interrupted")
    """
    for _ in ("compiling", "loading"):
        assert run(first=interrupt)[-2:] == ["interrupted", "2.0"]


def test_the_debug_switch_catches_a_vector_load_out_of_bounds(run):
    assert "bounds" in run(at=2, NOPAD_CHECK_BOUNDS=1)[-1]


def _key():
    return digest(layer._forward, cells._lstm, package="nopad")


@pytest.mark.parametrize(
    ("owner", "name", "edited"),
    [
        (gemm, "_STRIP_BYTES", 1),
        (vecmath, "_polynomial", lambda x, coefficients: x),
        (cells, "_keep", lambda p, gates: None),
        (tracing.Value, "__neg__", lambda value: value),
    ],
)
def test_the_key_covers_all_that_a_kernel_reaches(owner, name, edited, monkeypatch):
    before = _key()
    monkeypatch.setattr(owner, name, edited)
    assert _key() != before


def _key_of(source, then=""):
    scope = {"__name__": "user", "np": np}
    exec(f"import dataclasses, enum, functools, types\n{source}\n{then}", scope)
    return digest(scope["kernel"], package="user")


READ = "\nkernel = lambda x: factor * x"


@pytest.mark.parametrize(
    ("source", "one", "other"),
    [
        ("factor = %s", "2", "3"),
        ("factor = [%s]", "2", "3"),
        ("factor = '%s'", "add nsw", "sub nsw"),
        ("factor = %s", "'1'", "1"),
        ("factor = np.%s", "float32(2)", "float32(3)"),
        ("factor = np.dtype('%s')", "f4", "i4"),
        ("factor = np.%s", "add", "multiply"),
        ("factor = np.zeros(4, '%s')", "f4", "i4"),
        ("factor = np.zeros(%s)", "(2, 3)", "(3, 2)"),
        ("a, b = [1], [2]; factor = %s, a, b", "a", "b"),
        ("factor = (lambda n: lambda: n)(%s)", "2", "3"),
        ("factor = types.SimpleNamespace(n=%s)", "2", "3"),
        ("class C: _n = %s\nfactor = C", "2", "3"),
        ("class C: pass\nfactor = C(); factor.n = %s", "2", "3"),
        ("class C: __slots__ = 'n'\nfactor = C(); factor.n = %s", "2", "3"),
        ("class C:\n def get(self): return self.n\nc = C(); c.n = %s; factor = c.get", "2", "3"),
        ("class C(enum.Enum): N = %s\nfactor = C.N", "2", "3"),
        ("import %s as factor", "math", "cmath"),
    ],
)
def test_the_key_covers_every_kind_of_constant(source, one, other):
    assert _key_of(source % one + READ) == _key_of(source % one + READ)
    assert _key_of(source % one + READ) != _key_of(source % other + READ)


def test_a_cached_kernel_follows_a_constant_in_lower_case(run):
    for value in (2, 3):
        assert run(factor="scale", first=f"scale = {value}")[-1] == str(2.0 * value)


def test_the_key_ignores_docstrings_and_cached_results():
    assert _key_of("def kernel(): 'One way.'") == _key_of("def kernel(): 'Another way.'")
    source = f"class C:\n @functools.cached_property\n def n(self): return 2\nfactor = C(){READ}"
    assert _key_of(source) == _key_of(source, "factor.n")


def test_no_key_changes_as_kernels_are_compiled_and_run():
    def keys():
        return [
            digest(each, package="nopad") for each in (units.Unit, units.Routine, layer._forward)
        ]

    before = keys()
    new = jit.serial(lambda x: x + 1)
    new.build((numba.int64,))
    del units.units[new.name]
    assert keys() == before


def test_the_key_ignores_messages_comments_and_checks(run, tmp_path, monkeypatch):
    run()
    script = tmp_path / "kernel1.py"
    check = "def check(x):\n    raise ValueError('a new message')\n\n# A comment.\n@serial"
    script.write_text(script.read_text().replace("@serial", check))
    assert run() == ["2.0"]
    before = _key()
    monkeypatch.setattr(limits.check_fits, "__code__", (lambda size: None).__code__)
    assert _key() == before


def test_code_that_assumed_other_instructions_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("NOPAD_CACHE_DIR", str(tmp_path))
    for assumed, is_usable in ("-no-such-feature", True), ("+no-such-feature", False):
        cache.save(path := tmp_path / "some.kernel", cache.Compiled([], [assumed], b"\ncode"))
        assert (cache.load(path) is not None) == is_usable


def test_a_refusal_to_write_is_taken_at_once(tmp_path, monkeypatch):
    """On Windows, `tempfile` would try again for hours."""
    tries = []

    def refuse(path, *args, **options):
        tries.append(path)
        raise PermissionError

    monkeypatch.setenv("NOPAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "open", refuse)
    assert not cache.is_writable()
    cache.save(tmp_path / "some.kernel", cache.Compiled([], [], b""))
    assert len(tries) == 2


def test_the_architecture_is_that_of_the_process(run_python):
    other_host = "import platform; platform.machine = lambda: 'ARM64'"
    code = (
        f"{other_host}; from nopad.cpu.compiler import target; print(target.IS_X86, target.IS_ARM)"
    )
    assert run_python("-c", code).split() == [
        str(cache.target.IS_X86),
        str(cache.target.IS_ARM),
    ]
