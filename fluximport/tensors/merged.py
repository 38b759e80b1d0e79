"""Views whose axes each run through several axes of another, as a transpose followed by a reshape leaves."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import shapes
from fluximport.tensors.joined import concatenate
from fluximport.tensors.lazy import LazyTensor, Strided
from fluximport.tensors.shapes import Shape
from fluximport.tensors.tiles import Copy


class Merged(LazyTensor):
    """Neighbouring axes read as one, where no single stride can step through them."""

    __slots__ = ("_counts", "_inner")

    def __init__(self, inner: LazyTensor, counts: Shape) -> None:
        self._inner = inner
        self._counts = counts
        self.shape = tuple(math.prod(inner.shape[a] for a in self._group(i)) for i in range(len(counts)))
        self.dtype = inner.dtype

    def windows(self) -> Iterator[Strided]:
        return self._inner.windows()

    def copies(self, out: NDArray[Any]) -> Iterator[Copy]:
        # Splitting axes never makes NumPy copy.
        return self._inner.copies(out.reshape(self._inner.shape))

    def transpose(self, axes: Sequence[int]) -> LazyTensor:
        inner = self._inner.transpose([a for axis in axes for a in self._group(axis)])
        return Merged(inner, tuple(self._counts[axis] for axis in axes))

    def _narrow(self, axis: int, indices: range) -> LazyTensor:
        group = self._group(axis)
        factors = self._inner.shape[group.start : group.stop]
        if len(group) == 1:
            return self._crop(axis, [indices])
        if indices.step < 0:
            flipped = self._crop(axis, [range(size)[::-1] for size in factors])
            last = self.shape[axis] - 1
            return flipped.narrow(axis, range(last - indices.start, last - indices.stop, -indices.step))
        if indices.step > 1 and len(indices) > 1:
            return self.whole().narrow(axis, indices)
        boxes = shapes.boxes(factors, indices.start, indices[-1] + 1)
        return concatenate([self._crop(axis, box) for box in boxes], axis)

    def _reshape(self, shape: Shape) -> LazyTensor | None:
        return self._inner.reshape(shape)

    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        return Merged(self._inner.astype(dtype, name), self._counts)

    def _group(self, axis: int) -> range:
        start = sum(self._counts[:axis])
        return range(start, start + self._counts[axis])

    def _crop(self, axis: int, box: Sequence[range]) -> LazyTensor:
        inner = self._inner
        for inner_axis, indices in zip(self._group(axis), box, strict=True):
            inner = inner.narrow(inner_axis, indices)
        return Merged(inner, self._counts)
