"""The form to which every scheme reduces: `(value of the code - zero) * scale`, with a zero and a scale per tile.

A matrix of `[4, 256]` with one scale for each group of 128 inputs has tiles of `(1, 128)`, and scales of `[4, 2]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint.precision import held_dtype
from fluximport.checkpoint.quantized.packed import Packed, tiles_under
from fluximport.errors import CheckpointError
from fluximport.formats.dtypes import BYTE
from fluximport.storage.messages import about
from fluximport.tensors import LazyTensor, Region, regionwise
from fluximport.tensors.tables import look_up

Array = NDArray[Any]

# A table for each tile pays where the tile has this many times more values than the table.
_TABLE_GAIN = 8
_BUFFER_SIZE = 256


@dataclass(frozen=True)
class TiledMatrix:
    """A quantized matrix, with its axes as they are stored. The tiles at its edges may be partial."""

    codes: Packed
    tile: tuple[int, int]
    scales: LazyTensor
    zeros: LazyTensor | None = None
    levels: LazyTensor | None = None
    """The value of each code. Without levels, it is the code less `offset`."""
    offset: int = 0
    groups: LazyTensor | None = None
    """The tile of each row, where the file lists them."""
    is_reordered: bool = False
    """Whether `groups` may differ from the tiles in order."""

    def dense(self, dtype: np.dtype[Any], name: str, *, is_scaled: bool = True) -> LazyTensor:
        held = held_dtype(dtype)
        given = {"scales": self.scales if is_scaled else None, "zeros": self.zeros}
        inputs = {role: tensor for role, tensor in given.items() if tensor is not None}
        if self.is_reordered:
            inputs = {role: tensor.whole() for role, tensor in inputs.items()}
        inputs |= {role: tensor for role, tensor in [("levels", self.levels), ("groups", self.groups)] if tensor}

        def needs(region: Region) -> list[Sequence[slice]]:
            rows, columns = tiles_under(region, self.tile)
            tiles = (slice(None) if self.is_reordered else rows, columns)
            parts = {"scales": tiles, "zeros": tiles, "levels": (), "groups": region[:1]}
            return [self.codes.needs(region), *(parts[role] for role in inputs)]

        def compute(region: Region, words: Array, *arrays: Array) -> Array:
            return self._decode(region, words, held, name, **dict(zip(inputs, arrays, strict=True)))

        tensors = [self.codes.words, *inputs.values()]
        return regionwise(
            compute, tensors, self.codes.shape, dtype, needs=needs, grain=self.codes.grain, held=held, name=name
        )

    def _decode(
        self,
        region: Region,
        words: Array,
        held: np.dtype[Any],
        name: str,
        scales: Array | None = None,
        zeros: Array | None = None,
        levels: Array | None = None,
        groups: Array | None = None,
    ) -> Array:
        codes = self.codes.unpack(region, words)
        rows, columns = (_tile_of_each(part, size) for part, size in zip(region, self.tile, strict=True))
        if groups is not None:
            rows = self._checked_groups(groups, rows, region[0], name)
        values: Array
        if levels is None:
            values = codes.astype(held)
        elif scales is not None and zeros is None and _TABLE_GAIN * scales.size * levels.size <= codes.size:
            return look_up(codes.view(BYTE), levels.astype(held) * scales.astype(held)[..., None], rows, columns)
        else:
            values = look_up(codes.view(BYTE), levels.astype(held)[None, None], 0 * rows, 0 * columns)
        if zeros is not None:
            _apply(np.subtract, values, zeros.astype(held) + self.offset, rows, columns)
        elif self.offset:
            values -= self.offset
        if scales is not None:
            _apply(np.multiply, values, scales.astype(held), rows, columns)
        return values

    def _checked_groups(self, groups: Array, in_order: Array, rows: slice, name: str) -> Array:
        if not self.is_reordered:
            if not np.array_equal(groups, in_order + rows.start // self.tile[0]):
                raise self._error(f"the g_idx of {name} is out of order, but desc_act is false")
            return in_order
        if groups.min() < 0 or groups.max() >= self.scales.shape[0]:
            raise self._error(f"the g_idx of {name} names a group that has no scale")
        return groups

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(about(next(iter(self.codes.words.storages())).name, cause))


def _tile_of_each(part: slice, size: int) -> Array:
    """For each index of an axis, its tile among those that `part` touches."""
    return np.asarray(np.arange(part.start, part.stop) // size - part.start // size)


def _apply(operation: np.ufunc, values: Array, per_tile: Array, rows: Array, columns: Array) -> None:
    """Combine each value with its tile's number, in place. Equal tiles in order broadcast, and others are spread."""
    shape: list[int] = []
    for axis, tiles in enumerate((rows, columns)):
        count = per_tile.shape[axis]
        size, rest = divmod(len(tiles), count)
        if rest or not (tiles.reshape(count, size) == np.arange(count)[:, None]).all():
            per_tile, count, size = per_tile.take(tiles, axis), len(tiles), 1
        shape += [count, size]
    blocks = values.reshape(shape)
    # NumPy would copy the numbers into a long buffer first, which can take ten times as long as the arithmetic.
    # Leaving the block restores the size.
    with np.errstate():
        np.setbufsize(_BUFFER_SIZE)
        operation(blocks, per_tile[:, None, :, None], out=blocks)
