"""Cutting one strided copy into tiles that suit the storage and the processor's caches."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import shapes
from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casting import cast_into
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import MemoryStorage, Storage

_CACHE_LINE = 64
# A transposing tile takes this many source rows, so that it writes runs of whole cache lines.
_TRANSPOSED_ROWS = 256
_LARGEST_TILE = 16 << 20
_MOST_BUFFERS = 1024


class Copy(NamedTuple):
    """Fill `out` from a strided window of the same shape. `name` is for errors."""

    storage: Storage
    offset: int
    strides: Shape
    stored: np.dtype[Any]
    out: NDArray[Any]
    name: str

    def part(self, index: tuple[slice, ...]) -> "Copy":
        skipped = sum(part.start * stride for part, stride in zip(index, self.strides, strict=False))
        return self._replace(offset=self.offset + skipped, out=self.out[index])

    def in_file_order(self) -> "Copy":
        """The same copy with strides that are positive and falling, on at least one axis."""
        offset, out = self.offset, self.out
        if any(stride < 0 for stride in self.strides):
            offset += sum((size - 1) * min(s, 0) for size, s in zip(out.shape, self.strides, strict=True))
            out = out[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in self.strides)]
        order = sorted(range(out.ndim), key=lambda axis: -abs(self.strides[axis]))
        kept = [axis for axis in order if out.shape[axis] > 1]
        out = out.transpose(order).reshape([out.shape[axis] for axis in kept] or [1])
        strides = tuple(abs(self.strides[axis]) for axis in kept) or (self.stored.itemsize,)
        return self._replace(offset=offset, strides=strides, out=out)

    def run_axis(self) -> int:
        """The first axis from which on the window is dense enough to fetch in one request."""
        span = self.stored.itemsize
        for axis in reversed(range(self.out.ndim)):
            if self.out.shape[axis] > 1 and self.strides[axis] - span >= self.storage.gap_bytes:
                return axis + 1
            span += (self.out.shape[axis] - 1) * self.strides[axis]
        return 0

    def fetched_bytes(self, start: int = 0) -> int:
        """The bytes fetched for one index of the axes before `start`."""
        shape, run = self.out.shape, max(self.run_axis(), start)
        span = shapes.extent(shape[run:], self.strides[run:], self.stored.itemsize)
        return math.prod(shape[start:run]) * span

    def is_transposing(self) -> bool:
        return self.out.ndim > 1 and abs(self.out.strides[-1]) > self.out.itemsize

    def tiles(self) -> Iterator["Copy"]:
        """Cut a copy that is in file order into parts of about one request each."""
        budget = self.storage.block_bytes
        if self.is_transposing():
            fastest = min(range(self.out.ndim), key=lambda axis: abs(self.out.strides[axis]))
            rows = _TRANSPOSED_ROWS * self._step_bytes(fastest)
            budget = min(rows, _LARGEST_TILE) if rows > budget // 4 else budget
            budget = max(budget, 4 * self.storage.gap_bytes)
        if self.fetched_bytes() <= budget:
            yield self
            return
        last = self.out.ndim - 1
        axis = next((axis for axis in range(last) if self.fetched_bytes(axis + 1) <= budget), last)
        count = max(1, budget // max(1, self._step_bytes(axis)))
        yield from map(self.part, shapes.blocks(self.out.shape, axis, count))

    def _step_bytes(self, axis: int) -> int:
        return self.strides[axis] if axis >= self.run_axis() else self.fetched_bytes(axis + 1)


class TileReader:
    """Carries out tiles on one thread, through scratch memory that stays warm in its cache."""

    def __init__(self) -> None:
        self._scratch = [np.empty(0, np.uint8), np.empty(0, np.uint8)]
        self._rows: tuple[Shape, list[memoryview]] = ((), [])

    def run(self, tile: Copy) -> None:
        out = tile.out
        if isinstance(tile.storage, MemoryStorage):
            values: NDArray[Any] = np.ndarray(out.shape, tile.stored, tile.storage.data, tile.offset, tile.strides)
        elif tile.stored == out.dtype and out.flags.c_contiguous and _is_dense(tile):
            tile.storage.read_into(tile.offset, [out.reshape(-1).view(np.uint8).data])
            return
        else:
            values = self._fetch(tile)
        if values.dtype != out.dtype:
            if not tile.is_transposing():
                cast_into(out, values, tile.name)
                return
            cast = self._padded(1, out.shape, out.dtype)
            cast_into(cast, values, tile.name)
            values = cast
        # NumPy's fast strided loops serve its own dtypes only.
        bits = np.dtype(f"u{out.itemsize}") if out.itemsize in (1, 2, 4, 8) else out.dtype
        np.copyto(out.view(bits), values.view(bits))

    def _fetch(self, tile: Copy) -> NDArray[Any]:
        shape, itemsize = tile.out.shape, tile.stored.itemsize
        if tile.is_transposing() and shape[0] <= _MOST_BUFFERS and _is_dense(tile):
            values = self._padded(0, shape, tile.stored)
            tile.storage.read_into(tile.offset, self._row_buffers(values))
            return values
        run = tile.run_axis()
        span = shapes.extent(shape[run:], tile.strides[run:], itemsize)
        pitch = _pitch(span) if span > _CACHE_LINE else span
        scratch = self._reserve(0, math.prod(shape[:run]) * pitch)
        steps = [[i * stride for i in range(size)] for size, stride in zip(shape[:run], tile.strides, strict=False)]
        memory = scratch.data
        for row, skipped in enumerate(map(sum, itertools.product(*steps))):
            tile.storage.read_into(tile.offset + skipped, [memory[row * pitch : row * pitch + span]])
        strides = shapes.row_major_strides(shape[:run], pitch) + tile.strides[run:]
        return np.ndarray(shape, tile.stored, scratch, 0, strides)

    def _padded(self, slot: int, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        strides = shapes.row_major_strides(shape, dtype.itemsize)
        pitch = _pitch(strides[0]) if strides[0] > _CACHE_LINE else strides[0]
        return np.ndarray(shape, dtype, self._reserve(slot, shape[0] * pitch), 0, (pitch, *strides[1:]))

    def _row_buffers(self, values: NDArray[Any]) -> list[memoryview]:
        count, pitch, length = layout = (len(values), values.strides[0], values.nbytes // len(values))
        if self._rows[0] != layout:
            memory = self._scratch[0].data
            self._rows = (layout, [memory[row * pitch : row * pitch + length] for row in range(count)])
        return self._rows[1]

    def _reserve(self, slot: int, size: int) -> NDArray[np.uint8]:
        if self._scratch[slot].size < size:
            self._scratch[slot] = aligned_empty((size,), np.dtype(np.uint8))
            self._rows = ((), [])
        return self._scratch[slot]


def _pitch(row_bytes: int) -> int:
    """An odd number of cache lines, so that a column's elements do not evict each other."""
    return (-(-row_bytes // _CACHE_LINE) | 1) * _CACHE_LINE


def _is_dense(tile: Copy) -> bool:
    return shapes.coalesce(tile.out.shape, tile.strides)[1] in ((), (tile.stored.itemsize,))
