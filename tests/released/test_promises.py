"""What any release stored still opens, and what the newest one documented still works."""

import inspect
import json
import pkgutil
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from nopad.cli import main
from tests.released import stored

HERE = Path(__file__).parent
RELEASES = [path.parent for path in sorted(HERE.glob("*/expected.*"))]
(NEWEST,) = (path.parent for path in HERE.glob("*/documented.json"))
DOCUMENTED = json.loads((NEWEST / "documented.json").read_text("utf-8"))
COMMANDS = {name[2:]: flags for name, flags in DOCUMENTED.items() if name.startswith("$ ")}

# Names and programs that no longer work as documented. Each has an upgrade step in the changelog.
BROKEN_ON_PURPOSE = set()


def _parameters(value):
    """By name: the position if it may be passed so, and the default's repr if it has one."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # a property, or an exception class
        return {}
    found = [p for p in found if not p.kind.name.startswith("VAR_") and p.name != "self"]
    return {
        p.name: (
            None if p.kind is p.KEYWORD_ONLY else at,
            None if p.default is p.empty else repr(p.default),
        )
        for at, p in enumerate(found)
    }


def _breaks(required, shown, new):
    """How a documented call could fail to fit the parameters `new`."""
    if sum(default is None for _, default in new.values()) > required:
        yield "it requires more arguments"
    for name, (at, default) in shown.items():
        if name not in new or at not in (None, new[name][0]):
            yield f"{name} is gone, or has moved"
        elif default not in (None, new[name][1]):
            yield f"{name} has another default"


def test_documented_calls_still_fit():
    assert [
        f"{name}: {fault}"
        for name, old in DOCUMENTED.items()
        if not name.startswith("$ ") and name not in BROKEN_ON_PURPOSE
        for fault in _breaks(*old, _parameters(pkgutil.resolve_name(name)))
    ] == []


@pytest.mark.parametrize(
    ("changed", "faults"),
    [
        (lambda x, y=1, z=3, *, mode=2, more=4: 0, []),
        (lambda x, *, y=1, mode=2: 0, ["y is gone, or has moved"]),
        (lambda x, y=1: 0, ["mode is gone, or has moved"]),
        (lambda x, y=0, *, mode=2: 0, ["y has another default"]),
        (lambda x, y=1, *, mode=2, more: 0, ["it requires more arguments"]),
    ],
)
def test_a_changed_signature_is_noticed(changed, faults):
    shown = _parameters(lambda x, y=1, *, mode=2: 0)
    assert list(_breaks(1, shown, _parameters(changed))) == faults


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(re.findall(r"--\w+", capsys.readouterr().out)) >= set(COMMANDS[command])


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_stored_objects_give_the_same_results(release):
    (file,) = release.glob("expected.*")
    expected = dict(np.load(file)) if file.suffix == ".npz" else json.loads(file.read_text("utf-8"))
    got = dict(leaf for path in sorted(release.iterdir()) for leaf in stored.results(path))

    def is_kept(name):
        slack = 0.02 if re.search("int8|bfloat16", name) else 1e-5  # processors round differently
        return name in got and stored.same(got[name], expected[name], slack)

    assert [name for name in expected if not is_kept(name)] == []


@pytest.mark.parametrize(
    "name", sorted({path.name for path in NEWEST.glob("program_*.py")} - BROKEN_ON_PURPOSE)
)
def test_the_released_manual_still_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(NEWEST / name), run_name="__main__")  # it holds its own assertions
