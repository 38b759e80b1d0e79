"""Small integers that are packed into words along one axis.

The first value has the lowest bits, so the byte 0x21 holds the 4-bit values 1 and 2, in that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.formats.dtypes import BYTE, unpack_bits
from fluximport.tensors import LazyTensor, Region, regionwise


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


@dataclass(frozen=True)
class Packed:
    """A tensor of `shape`, packed along its last axis or the one before. The last word may be partly used."""

    words: LazyTensor
    bits: int
    shape: tuple[int, ...]
    axis: int = -1
    order: Sequence[int] | None = None
    """Where each value lies, counted from the lowest bits, in a pattern that repeats. Only for the last axis."""

    @property
    def grain(self) -> tuple[int, ...]:
        """The values in one word. `needs` and `unpack` take regions that start at multiples of this."""
        grain = [1] * len(self.shape)
        grain[self.axis] = 8 * self.words.dtype.itemsize // self.bits
        return tuple(grain)

    def needs(self, region: Region) -> Region:
        return tiles_under(region, self.grain)

    def unpack(self, region: Region, words: NDArray[Any]) -> NDArray[Any]:
        if self.bits == 8 * words.itemsize:
            return words
        values: NDArray[Any]
        if self.axis == -2:
            shifts = np.arange(0, 8 * words.itemsize, self.bits, dtype=words.dtype)
            # Codes as wide as their words would double a tile's scratch, which malloc then returns after every tile.
            values = np.empty((*words.shape[:-1], len(shifts), words.shape[-1]), BYTE)
            np.right_shift(words[..., None, :], shifts[:, None], out=values, casting="unsafe")
            values &= (1 << self.bits) - 1
            values = values.reshape(*words.shape[:-2], -1, words.shape[-1])
        else:
            values = words.view(BYTE)
            if self.bits == 4:
                values = _nibbles(values)
            elif self.bits != 8:
                values = unpack_bits(values, self.bits)
            if self.order is not None:
                values = values.reshape(-1, len(self.order)).take(self.order, 1)
            values = values.reshape(*words.shape[:-1], -1)
        return values[tuple(slice(part.stop - part.start) for part in region)]

    def unpacked(self) -> LazyTensor:
        return regionwise(
            self.unpack, [self.words], self.shape, BYTE, needs=lambda region: [self.needs(region)], grain=self.grain
        )

    def at(self, index: int) -> "Packed":
        """One index of the leading axis."""
        return replace(self, words=at(self.words, index), shape=self.shape[1:])


def at(tensor: LazyTensor, index: int) -> LazyTensor:
    return tensor.narrow(0, range(index, index + 1)).reshape(tensor.shape[1:])


def tiles_under(region: Region, tile: Sequence[int]) -> Region:
    """The tiles that a region touches."""
    return tuple(slice(p.start // size, count_tiles(p.stop, size)) for p, size in zip(region, tile, strict=True))


def _nibbles(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Split each byte into two 4-bit values. It is much faster than `unpack_bits`, as its loops are contiguous."""
    pairs = data.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(BYTE)
