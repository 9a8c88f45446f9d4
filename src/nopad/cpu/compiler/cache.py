"""The disk cache of compiled kernels.

Numba's own cache misses edits in other files, needs a writable folder and trips on a damaged file.
Here the file name is a hash of all that shapes the code, and any fault is a miss.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numba
import numpy as np

from nopad.cpu.compiler import target

_DIGEST_SIZE = hashlib.sha256().digest_size
_SUFFIX = ".kernel"
_MOST_BYTES = 256 << 20


class Compiled(NamedTuple):
    needs: list[str]  # the symbols of the routines that it calls
    assumes: list[str]  # of `target.answers`
    code: bytes


def directory() -> Path:
    if chosen := os.environ.get("NOPAD_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # A container's user may have no home. "~" then stays as it is, and must not be made here.
    home = Path("/", os.path.expanduser("~"))
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "nopad"


def is_writable() -> bool:
    try:
        _write_draft(b"").unlink()
    except OSError:
        return False
    return True


def contents() -> dict[Path, os.stat_result]:
    """The stored kernels, and nothing else that the folder may hold."""
    found = {}
    with contextlib.suppress(OSError):
        for path in directory().glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):  # another process has just evicted it
                found[path] = path.stat()
    return found


def paths_for(symbol: str) -> list[Path]:
    """Where the code of a symbol may be. New code goes in the first."""
    setting = (
        (symbol, sys.implementation.cache_tag, getattr(sys, "abiflags", ""), target.TRIPLE),
        (numba.__version__, llvmlite.__version__, np.__version__),
        (target.VECTOR_BITS, target.VECTOR_REGISTERS, target.CACHE_LINE_BYTES, target.CHECK_BOUNDS),
    )
    name = symbol.rpartition(".")[0]
    keys = [repr((setting, processor)).encode() for processor in target.USABLE_PROCESSORS]
    return [directory() / f"{name}-{hashlib.sha256(key).hexdigest()[:24]}{_SUFFIX}" for key in keys]


def load(path: Path) -> Compiled | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    if _checksum(path, payload) != digest:
        return None
    needs, assumes, code = payload.split(b"\n", 2)
    compiled = Compiled(needs.decode().split(), assumes.decode().split(), code)
    is_right_here = all(target.has(word[1:]) == (word[0] == "+") for word in compiled.assumes)
    return compiled if is_right_here else None


def save(path: Path, compiled: Compiled) -> None:
    """Write atomically, so that processes may race; with nowhere to write, do nothing."""
    payload = f"{' '.join(compiled.needs)}\n{' '.join(compiled.assumes)}\n".encode() + compiled.code
    with contextlib.suppress(OSError):
        _write_draft(_checksum(path, payload) + payload).replace(path)
        _evict()


def _write_draft(contents: bytes) -> Path:
    """One that a failure leaves behind is evicted in time, as a kernel that nobody uses."""
    # Not `tempfile`, which on Windows takes a refusal for a clash of names, and tries for hours.
    directory().mkdir(parents=True, exist_ok=True)
    draft = directory() / f"draft-{uuid.uuid4().hex}{_SUFFIX}"
    draft.write_bytes(contents)
    return draft


def _evict() -> None:
    """Keep the most recently used kernels that fit the limit. Upgrades leave dead ones behind."""
    stored, total = contents(), 0
    for path in sorted(stored, key=lambda path: -max(stored[path].st_atime, stored[path].st_mtime)):
        total += stored[path].st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()
