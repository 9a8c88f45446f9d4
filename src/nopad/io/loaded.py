"""What the readers return."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from nopad.tensors.arrays import HostArray
from nopad.tensors.ragged import Ragged
from nopad.tensors.sparse.row_sparse import RowSparse

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Loaded: TypeAlias = "HostArray | Ragged | RowSparse | csr_array"


class BesideGraph(dict[str, Loaded]):
    """Arrays that remember their `path`, since a graph lies beside it and gives them meaning."""

    __module__ = "nopad.io"

    def __init__(self, arrays: Mapping[str, Loaded], path: Path | str) -> None:
        super().__init__(arrays)
        self.path = Path(path)

    def copy(self) -> "BesideGraph":
        """A shallow copy, with the same graph."""
        return BesideGraph(self, self.path)

    def __reduce__(self) -> tuple[object, ...]:
        return BesideGraph, (dict(self), str(self.path))
