"""Decoding small codes through tables, as quantized weights need."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors.native import kernel


def look_up(
    codes: NDArray[np.uint8], tables: NDArray[Any], row_tiles: NDArray[np.integer], column_tiles: NDArray[np.integer]
) -> NDArray[Any]:
    """`out[i, j] = tables[row_tiles[i], column_tiles[j], codes[i, j] % n]`, where `n` is a power of two up to 256."""
    _, width, entries = tables.shape
    if codes.dtype != np.uint8 or codes.shape != (*row_tiles.shape, *column_tiles.shape) or codes.ndim != 2:
        raise ValueError(f"codes of {codes.dtype}{codes.shape} are not bytes, one for each row and column")
    if entries not in (1 << bits for bits in range(9)):
        raise ValueError(f"a table has {entries} entries, which is not a power of two up to 256")
    for tiles, count in zip((row_tiles, column_tiles), tables.shape, strict=False):
        if tiles.size and not 0 <= tiles.min() <= tiles.max() < count:
            raise IndexError(f"the tiles run from {tiles.min()} to {tiles.max()}, and there are {count} tables")
    rows, columns = row_tiles.astype(np.intp) * (width * entries), column_tiles.astype(np.intp) * entries
    native = kernel.best_kernel()
    if native and tables.itemsize in (2, 4) and width * entries < 1 << 31:
        return native.look_up(codes, tables, rows, columns)
    positions = rows[:, None] + columns
    positions += codes & (entries - 1)
    return np.asarray(tables.reshape(-1).take(positions))
