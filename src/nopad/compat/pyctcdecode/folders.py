"""Adding files to a folder: all or none, and none in the place of another."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path


def check_absent(paths: Iterable[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        raise FileExistsError(
            f"save_to_dir: {path} is there already, and is neither replaced nor mixed with another "
            "decoder's files. Save to a new folder, or remove what was saved before."
        )


@contextlib.contextmanager
def adding_to(folder: Path, *, last: str) -> Iterator[Path]:
    """Give a draft folder, and then move its contents up. Until `last` is there, nothing loads."""
    is_new, draft = not folder.exists(), folder / f".draft-{uuid.uuid4().hex}"
    draft.mkdir(parents=True)
    try:
        with contextlib.ExitStack() as undo:
            yield draft
            for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
                check_absent([target := folder / path.name])
                if path.is_file():
                    target.touch(exist_ok=False)  # of two saves at once, only one gets the name
                undo.callback(path.replace(target).replace, path)
            undo.pop_all()
    finally:
        shutil.rmtree(draft)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
