"""Values that are computed a region at a time, from regions of other tensors.

Their storage stands for a row-major array that never exists. Every view of it is therefore an ordinary strided
window, and a tile of a window is read by computing the smallest region that holds the tile.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.tensors import shapes
from fluximport.tensors.casts import checked_cast
from fluximport.tensors.copies import LARGEST_TILE, Copy, Readable
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import Storage
from fluximport.text import format_shape, printable

Region = tuple[slice, ...]

# A transposing tile takes at least this many rows, so that it writes whole cache lines.
_TRANSPOSED_ROWS = 64
# Each input costs a tile some time in Python, so several inputs get larger tiles: these for one thread and for all.
_LARGE_TILE = 4 << 20
_ALL_LARGE_TILES = 16 << 20


class RegionStorage(Storage):
    """See `regionwise`, which describes the arguments."""

    def __init__(
        self,
        name: str,
        shape: Shape,
        dtype: np.dtype[Any],
        inputs: Sequence[Readable],
        needs: Callable[[Region], Sequence[Sequence[slice]]],
        function: Callable[..., Any],
        grain: Shape | None = None,
    ) -> None:
        self.name = name
        self.size = math.prod(shape) * dtype.itemsize
        self.inputs = inputs
        self._shape, self._dtype = shape, dtype
        self._strides = shapes.row_major_strides(shape, dtype.itemsize)
        self._needs, self._function = needs, function
        self._grain = tuple(map(min, grain, shape)) if grain else (1,) * len(shape)
        below = [storage for tensor in inputs for storage in tensor.storages()]
        self.problem = next((storage.problem for storage in below if storage.problem), None)
        if below:
            slowest = max(below, key=lambda storage: storage.gap_bytes)
            self.gap_bytes, self.block_bytes, self.readers = slowest.gap_bytes, slowest.block_bytes, slowest.readers

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        raise TypeError(f"{self.name} is computed by region, and cannot be read by range")

    def region_of(self, copy: Copy) -> Region:
        """The smallest region of whole grains that holds a copy, which is in file order."""
        first = self._index(copy.offset)
        last = list(first)
        for size, stride in zip(copy.out.shape, copy.strides, strict=True):
            for axis, step in enumerate(self._index(stride)):
                last[axis] += (size - 1) * step
        for axis in range(len(last) - 1, 0, -1):
            # A window that runs past the end of an axis goes on at its start, one index further on the axis before.
            if carry := last[axis] // self._shape[axis]:
                last[axis - 1] += carry
                first[axis], last[axis] = 0, self._shape[axis] - 1
        return tuple(
            slice(start - start % grain, min(end - end % grain + grain, size))
            for start, end, grain, size in zip(first, last, self._grain, self._shape, strict=True)
        )

    def tile_bytes(self, copy: Copy, *, is_transposing: bool) -> int:
        """The most that is computed at once for a copy."""
        rows = min(_TRANSPOSED_ROWS * copy.strides[-2], LARGEST_TILE) if is_transposing and copy.out.ndim > 1 else 0
        large = min(_LARGE_TILE, _ALL_LARGE_TILES // self.readers) if len(self.inputs) > 1 else 0
        return max(self.block_bytes, large, rows, 2 * math.prod(self._grain) * self._dtype.itemsize)

    def tiles(self, copy: Copy, max_bytes: int = 0) -> Iterator[tuple[Copy, Region]]:
        """Halve a copy until each part's region is one tile, or at most `max_bytes`."""
        limit = max(max_bytes, self.tile_bytes(copy, is_transposing=copy.is_transposing())) // self._dtype.itemsize
        waiting = [(copy, self.region_of(copy))]
        while waiting:
            part, region = waiting.pop()
            if _size(region) <= limit:
                yield part, region
            else:
                waiting += reversed(self._halves(part, _size(region)))

    def parts_for(self, region: Region) -> list[Readable]:
        return [tensor.region(index) for tensor, index in zip(self.inputs, self._needs(region), strict=True)]

    def values(self, tile: Copy, region: Region, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Compute `region` from the arrays of its parts, and pick out the tile."""
        try:
            with np.errstate(all="ignore", over="raise"):
                block = checked_cast(self._function(region, *arrays), self._dtype, self.name)
        except FloatingPointError as error:
            raise RuleError(f"{printable(self.name)} overflows while it is computed") from error
        shape = tuple(part.stop - part.start for part in region)
        if block.shape != shape:
            raise RuleError(f"part of {self.name} has the shape {format_shape(block.shape)}, not {format_shape(shape)}")
        steps = shapes.row_major_strides(shape, block.itemsize)
        corner = [index - part.start for index, part in zip(self._index(tile.offset), region, strict=True)]
        offset, *strides = (sum(map(operator.mul, at, steps)) for at in (corner, *map(self._index, tile.strides)))
        return np.ndarray(tile.out.shape, self._dtype, block.reshape(-1).view(np.uint8), offset, strides)

    def _halves(self, copy: Copy, size: int) -> list[tuple[Copy, Region]]:
        """Cut the outermost axis on which the halves share little, or else the one on which they share least."""
        options = []
        for axis, length in enumerate(copy.out.shape):
            if length > 1:
                # Cuts at powers of two fall on the edges of grains and of cache lines.
                cut = 1 << ((length - 1).bit_length() - 1)
                parts = [copy.part((slice(0, None),) * axis + (half,)) for half in (slice(0, cut), slice(cut, None))]
                halves = [(part, self.region_of(part)) for part in parts]
                options.append((sum(_size(region) for _, region in halves), halves))
                if options[-1][0] < 1.5 * size:
                    return halves
        return min(options, key=operator.itemgetter(0))[1]

    def _index(self, offset: int) -> list[int]:
        index = []
        for stride in self._strides:
            position, offset = divmod(offset, stride)
            index.append(position)
        return index


def _size(region: Region) -> int:
    return math.prod(int(part.stop - part.start) for part in region)
