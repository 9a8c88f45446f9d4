"""Tile shapes for kernels that run down the rows of a matrix."""

_WIDTHS = (1, 8, 32, 128)  # few, as each is compiled separately
_ELEMENTS = 1024  # 8 for each thread of 4 warps
_TALLEST = 128


def tile_for(width: int) -> tuple[int, int]:
    """The rows and the columns of a tile, for a matrix with `width` columns."""
    columns = next((size for size in _WIDTHS if size >= width), _WIDTHS[-1])
    return min(_ELEMENTS // columns, _TALLEST), columns
