"""The disk cache of compiled kernels.

Numba's own cache misses edits in other files, needs a writable folder and trips on a damaged file.
Here the file name is a hash of all that shapes the code, and any fault is a miss.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from nopad.cpu import target

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (nopad[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("NOPAD_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "nopad"


def path_for(module: str, name: str, signature: tuple[Any, ...]) -> Path:
    """Where the code of the function `name` of `module` is kept, for these argument types."""
    setting = (
        (sys.implementation.cache_tag, sys.platform),
        (numba.__version__, llvmlite.__version__, np.__version__),
        (target.CPU_NAME, target.CPU_FEATURES, target.VECTOR_BITS, target.CHECK_BOUNDS),
        (_source_digest(module), [str(kind) for kind in signature]),
    )
    return (
        directory() / f"{module}.{name}-{hashlib.sha256(repr(setting).encode()).hexdigest()[:24]}"
    )


def load(path: Path) -> CompileResult | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    if _checksum(path, payload) != digest:
        return None
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def save(path: Path, compiled: CompileResult) -> None:
    """Write atomically, so that processes may race; with nowhere to write, do nothing."""
    payload = dumps(compiled._reduce())
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(_checksum(path, payload) + payload)
            draft.replace(path)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


@functools.cache
def _source_digest(module: str) -> str:
    """Hash a module, and all that it imports from this package, directly or not."""
    sources: dict[Path, str] = {}
    pending = [Path(sys.modules[module].__file__ or "")]
    while pending:
        path = pending.pop()
        if path in sources or not path.is_file():
            continue
        sources[path] = path.read_text(encoding="utf-8")
        for origin, names in _IMPORT.findall(sources[path]):
            folder = _SOURCE_ROOT.joinpath(*origin.split("."))
            pending.append(folder.with_suffix(".py"))
            if folder.is_dir():
                pending += [folder / f"{name}.py" for name in re.findall(r"\w+", names)]
    return hashlib.sha256("".join(sorted(sources.values())).encode()).hexdigest()
