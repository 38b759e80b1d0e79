"""Carrying out copies, a tile at a time."""

import itertools
import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import shapes
from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casts import cast_into
from fluximport.tensors.copies import Copy, Readable
from fluximport.tensors.native import kernel
from fluximport.tensors.regions import RegionStorage
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import MemoryStorage, Storage

_CACHE_LINE = 64
_MOST_BUFFERS = 1024
_MOST_STAGINGS = 32
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def copy_at_once(copy: Copy) -> bool:
    """Carry out a small copy without tiling, if its window has no gaps and needs no cast. Say whether it did."""
    storage, offset, strides, stored, out, _ = copy
    if stored != out.dtype or isinstance(storage, RegionStorage):
        return False
    if strides == out.strides and out.flags.c_contiguous:
        storage.read_into(offset, [out.ravel().view(np.uint8).data])
        return True
    if not shapes.has_no_gaps(out.shape, strides, stored.itemsize):
        return False
    data = bytearray(out.nbytes)
    storage.read_into(offset, [memoryview(data)])
    out[...] = np.ndarray(out.shape, stored, data, 0, strides)
    return True


class _TileScratch(NamedTuple):
    """Scratch memory, laid out for every tile of one shape."""

    requests: list[tuple[int, list[memoryview]]]
    """Each request's offset within the tile, and the buffers that it fills."""
    values: NDArray[Any]


class TileReader:
    """Carries out copies on one thread, through scratch memory that stays warm in its cache."""

    def __init__(self) -> None:
        self._kernel = kernel.best_kernel()
        self._scratch = [np.empty(0, np.uint8), np.empty(0, np.uint8)]
        self._stagings: dict[tuple[Any, ...], _TileScratch] = {}

    def run(self, copy: Copy, resolved: Mapping[Storage, Storage]) -> None:
        """Carry out a copy that is in file order. `resolved` stands in for the storages under a computed one."""
        storage, is_transposing = copy.storage, copy.is_transposing()
        if isinstance(storage, RegionStorage):
            for tile, region in storage.tiles(copy):
                arrays = [self._read(part, resolved) for part in storage.parts_for(region)]
                self._write(tile.out, storage.values(tile, region, arrays), is_transposing, copy.name)
            return
        if not isinstance(storage, MemoryStorage) and copy.is_verbatim():
            storage.read_into(copy.offset, [copy.out.reshape(-1).view(np.uint8).data])
            return
        for index in copy.tiles():
            offset, out = copy.offset_of(index), copy.out[index]
            if isinstance(storage, MemoryStorage):
                values: NDArray[Any] = np.ndarray(out.shape, copy.stored, storage.data, offset, copy.strides)
            else:
                key = (out.shape, copy.strides, copy.stored, storage.gap_bytes, is_transposing)
                requests, values = self._stagings.get(key) or self._stage(key, copy._replace(out=out))
                for skipped, buffers in requests:
                    storage.read_into(offset + skipped, buffers)
            self._write(out, values, is_transposing, copy.name)

    def scratch(self, size: int) -> NDArray[np.uint8]:
        """At least `size` bytes, which are the caller's until the next `run`."""
        return self._reserve(0, size)

    def _read(self, tensor: Readable, resolved: Mapping[Storage, Storage]) -> NDArray[Any]:
        out = np.empty(tensor.shape, tensor.dtype)
        for copy in tensor.copies(out):
            self.run(copy._replace(storage=resolved[copy.storage]).in_file_order(), resolved)
        return out

    def _write(self, out: NDArray[Any], values: NDArray[Any], is_transposing: bool, name: str) -> None:
        if self._kernel and self._kernel.copy(out, values):
            return
        if values.dtype != out.dtype:
            # Casting is fastest on rows as they lie, so it comes before a transposition.
            cast = self._padded(1, out.shape, out.dtype) if is_transposing else out
            cast_into(cast, values, name)
            if cast is out or (self._kernel and self._kernel.copy(out, cast)):
                return
            values = cast
        # NumPy's fast strided loops serve its own dtypes only.
        bits = _UNSIGNED.get(out.itemsize, out.dtype)
        np.copyto(out.view(bits), values.view(bits))

    def _stage(self, key: tuple[Any, ...], tile: Copy) -> _TileScratch:
        shape, itemsize = tile.out.shape, tile.stored.itemsize
        # The kernel pads rows for itself.
        if not self._kernel and tile.is_transposing() and shape[0] <= _MOST_BUFFERS and tile.is_dense():
            values = self._padded(0, shape, tile.stored)
            requests = [(0, _rows(self._scratch[0], shape[0], values.strides[0], values.nbytes // shape[0]))]
        else:
            run = tile.run_axis()
            span, count = shapes.extent(shape[run:], tile.strides[run:], itemsize), math.prod(shape[:run])
            scratch = self._reserve(0, count * _pitch(span))
            strides = shapes.row_major_strides(shape[:run], _pitch(span)) + tile.strides[run:]
            values = np.ndarray(shape, tile.stored, scratch, 0, strides)
            steps = ([i * stride for i in range(size)] for size, stride in zip(shape[:run], tile.strides, strict=False))
            rows = _rows(scratch, count, _pitch(span), span)
            requests = [(sum(skips), [row]) for skips, row in zip(itertools.product(*steps), rows, strict=True)]
        if len(self._stagings) >= _MOST_STAGINGS:
            self._stagings.clear()
        self._stagings[key] = _TileScratch(requests, values)
        return self._stagings[key]

    def _padded(self, slot: int, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        row_bytes, *inner = shapes.row_major_strides(shape, dtype.itemsize)
        pitch = _pitch(row_bytes)
        return np.ndarray(shape, dtype, self._reserve(slot, shape[0] * pitch), 0, (pitch, *inner))

    def _reserve(self, slot: int, size: int) -> NDArray[np.uint8]:
        if self._scratch[slot].size < size:
            self._scratch[slot] = aligned_empty((size,), np.dtype(np.uint8))
            self._stagings.clear()
        return self._scratch[slot]


class ThreadReaders(threading.local):
    """`reader` is another one on each thread."""

    def __init__(self) -> None:
        self.reader = TileReader()


def _rows(scratch: NDArray[np.uint8], count: int, pitch: int, length: int) -> list[memoryview]:
    memory = scratch.data
    return [memory[start : start + length] for start in range(0, count * pitch, pitch)]


def _pitch(row_bytes: int) -> int:
    """An odd number of cache lines, so that a column's elements do not evict each other."""
    return (-(-row_bytes // _CACHE_LINE) | 1) * _CACHE_LINE if row_bytes > _CACHE_LINE else row_bytes
