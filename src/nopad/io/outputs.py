"""The file that a command writes: whole or absent, and in no other's place unless forced."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_output(path: Path, *, overwrite: bool, source: Path | None = None) -> None:
    """Raise now, before any work, if the file could not be written."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write {path.name} in.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file to write.")
    if source and path.exists() and path.samefile(source):
        raise ValueError(f"{path} is the input. Choose another output file.")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} exists. Choose another output file, or pass --force.")


@contextmanager
def drafting(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Give a file to write, which becomes `path` only once it is complete."""
    with tempfile.TemporaryDirectory(prefix=".nopad-", dir=path.parent) as folder:
        (draft := Path(folder, path.name)).touch()
        usual_mode = draft.stat().st_mode  # safetensors makes files that only their owner can read
        yield draft
        draft.chmod(usual_mode)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite:
            try:
                os.link(draft, path)  # unlike a rename, this spares a file that appeared meanwhile
                return
            except OSError:  # that happened, or the file system has no links
                check_output(path, overwrite=False)
        draft.replace(path)
