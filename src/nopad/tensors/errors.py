"""The errors that every layer raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class FormatError(ValueError):
    """A file is damaged, or holds something that is not read. The message gives file and cause."""

    __module__ = "nopad.io"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put the file's name before the cause of any refusal, which readers then need not know."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from None
