"""One strided copy, and how to cut it into tiles that suit the storage and the processor's caches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import shapes
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import Storage

# A transposing tile takes enough source rows to write runs of this many bytes.
_TRANSPOSED_RUN = 512
LARGEST_TILE = 8 << 20
# Handing a copy of this size to another thread, by itself, costs more than doing it.
SMALL_COPY = 128 << 10


class Copy(NamedTuple):
    """Fill `out` from a strided window of the same shape. `name` is for errors."""

    storage: Storage
    offset: int
    strides: Shape
    stored: np.dtype[Any]
    out: NDArray[Any]
    name: str

    def part(self, index: tuple[slice, ...]) -> "Copy":
        return self._replace(offset=self.offset_of(index), out=self.out[index])

    def offset_of(self, index: tuple[slice, ...]) -> int:
        return self.offset + sum(part.start * stride for part, stride in zip(index, self.strides, strict=False))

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

    def is_dense(self) -> bool:
        return shapes.is_row_major(self.out.shape, self.strides, self.stored.itemsize)

    def is_verbatim(self) -> bool:
        return self.stored == self.out.dtype and self.out.flags.c_contiguous and self.is_dense()

    def is_transposing(self) -> bool:
        return self.out.ndim > 1 and abs(self.out.strides[-1]) > self.out.itemsize

    def tiles(self) -> Iterator[tuple[slice, ...]]:
        """Cut a copy that is in file order into blocks of about one request each."""
        return shapes.blocks(self.out.shape, *self.tiling())

    def tasks(self, task_bytes: int) -> Iterator["Copy"]:
        """Cut a copy that is in file order into runs of whole tiles, of at most about `task_bytes`."""
        axis, count = self.tiling()
        sizes = shapes.row_major_strides(self.out.shape, self.out.itemsize)
        if (outer := next((a for a in range(axis) if sizes[a] <= task_bytes), None)) is not None:
            axis, count = outer, 1
        return map(self.part, shapes.blocks(self.out.shape, axis, count * max(1, task_bytes // (count * sizes[axis]))))

    def tiling(self) -> tuple[int, int]:
        """The axis along which to cut, and how many of its indices make a tile."""
        budget = self.storage.block_bytes
        if self.is_transposing():
            fastest = min(range(self.out.ndim), key=lambda axis: abs(self.out.strides[axis]))
            rows = _TRANSPOSED_RUN // self.out.itemsize * self._step_bytes(fastest)
            budget = min(max(rows, budget), LARGEST_TILE)
        last = self.out.ndim - 1
        axis = next((axis for axis in range(last) if self.fetched_bytes(axis + 1) <= budget), last)
        count = max(1, budget // max(1, self._step_bytes(axis)))
        # Tiles of a multiple of 64 rows share no cache line of a transposed result.
        return axis, count - count % 64 or count

    def _step_bytes(self, axis: int) -> int:
        return self.strides[axis] if axis >= self.run_axis() else self.fetched_bytes(axis + 1)


class Readable(Protocol):
    """What the copying code needs of a lazy tensor."""

    shape: Shape
    dtype: np.dtype[Any]

    def storages(self) -> Iterator[Storage]: ...

    def copies(self, out: NDArray[Any]) -> Iterable[Copy]: ...

    def region(self, index: Sequence[slice]) -> "Readable": ...

    def slabs(self, max_bytes: int) -> Iterator["Readable"]: ...
