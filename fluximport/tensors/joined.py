"""Tensors that are made of several views, laid end to end."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import shapes
from fluximport.tensors.casts import common_dtype
from fluximport.tensors.lazy import LazyTensor, Strided, from_array
from fluximport.tensors.shapes import Shape
from fluximport.tensors.tiles import Copy
from fluximport.text import format_shape


class _Joined(LazyTensor):
    """Non-empty parts of one dtype, laid end to end along an axis."""

    __slots__ = ("_axis", "_parts")

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        self._parts = parts
        self._axis = axis
        self.shape = shapes.with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        self.dtype = parts[0].dtype

    def windows(self) -> Iterator[Strided]:
        for part in self._parts:
            yield from part.windows()

    def copies(self, out: NDArray[Any]) -> Iterator[Copy]:
        for part, start, stop in self._spans():
            yield from part.copies(out[(slice(None),) * self._axis + (slice(start, stop),)])

    def transpose(self, axes: Sequence[int]) -> LazyTensor:
        return _Joined([part.transpose(axes) for part in self._parts], list(axes).index(self._axis))

    def _narrow(self, axis: int, indices: range) -> LazyTensor:
        if axis != self._axis:
            return _Joined([part.narrow(axis, indices) for part in self._parts], self._axis)
        direction = 1 if indices.step > 0 else -1
        rising = indices[::direction]
        kept = []
        for part, start, stop in self._spans():
            before, through = (len(range(rising.start, end, rising.step)) for end in (start, stop))
            if inside := rising[before:through]:
                local = range(inside.start - start, inside.stop - start, inside.step)
                kept.append(part.narrow(axis, local[::direction]))
        return concatenate(kept[::direction], axis)

    def _reshape(self, shape: Shape) -> LazyTensor | None:
        # The seams survive if some new axis starts where the joined one does, and none cuts a row of it.
        outer = math.prod(self.shape[: self._axis])
        axis = next(a for a in range(len(shape)) if math.prod(shape[: a + 1]) > outer)
        row = self.size // shape[axis]
        if math.prod(shape[:axis]) != outer or any(part.size % row for part in self._parts):
            return None
        return _Joined([p.reshape(shapes.with_size(shape, axis, p.size // row)) for p in self._parts], axis)

    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        return _Joined([part.astype(dtype, name) for part in self._parts], self._axis)

    def _spans(self) -> Iterator[tuple[LazyTensor, int, int]]:
        start = 0
        for part in self._parts:
            yield part, start, start + part.shape[self._axis]
            start += part.shape[self._axis]


def concatenate(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors along an axis, counted from 0. Raises `ValueError` if they do not fit together."""
    dtype = common_dtype({part.dtype for part in parts})
    if dtype is None or len({shapes.with_size(part.shape, axis, 0) for part in parts}) > 1:
        kinds = dict.fromkeys(f"{part.dtype.name}{format_shape(part.shape)}" for part in parts)
        raise ValueError(f"cannot join {' and '.join(kinds)}")
    filled = [part.astype(dtype) for part in parts if part.size]
    if not filled:
        size = sum(part.shape[axis] for part in parts)
        return from_array(np.empty(shapes.with_size(parts[0].shape, axis, size), dtype))
    return filled[0] if len(filled) == 1 else _Joined(filled, axis)


def stack(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors along a new axis, counted from 0."""
    if len(found := dict.fromkeys(part.shape for part in parts)) > 1:
        raise ValueError(f"cannot stack {' and '.join(map(format_shape, found))}")
    return concatenate([part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)
