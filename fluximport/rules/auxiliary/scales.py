"""The scales of a quantized weight, while the rules rearrange its codes.

Codes [4, 6] in tiles of [2, 3] have scales [2, 2]. A rule that keeps the columns 0 to 3 cuts through a tile:

    the scale of each column, before    0 0 0 1 1 1
    after                               0 0 0 1

No tile but one of length 1 divides both runs, so the result has tiles [2, 1], and the scales 0, 0, 0 and 1.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.auxiliary.tracking import AxisTracker, axis_groups
from fluximport.rules.steps.arithmetic import Concat
from fluximport.rules.steps.resize import take
from fluximport.rules.steps.step import reshape, transpose
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors.shapes import Shape, with_size
from fluximport.text import format_shape


class TiledScales(AxisTracker):
    """Tracks codes of `shape`. Each scale covers one `tile` of them.

    Where an operation cuts through tiles, they become smaller and their scales repeat. Tiles divide their axis, so
    that the shapes alone give their size, unless the file itself has a partial one at the end.
    """

    def __init__(self, shape: Shape, tile: Sequence[int], value: Value) -> None:
        self.shape = shape
        self.dtype = value.tensor.dtype
        self.value = value
        self.tile = tuple(map(min, tile, shape))

    def transpose(self, axes: Sequence[int]) -> Self:
        shape, tile = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.tile))
        return type(self)(shape, tile, self.value.then(transpose(axes)))

    def take(self, axis: int, indices: NDArray[np.intp]) -> Self:
        return self._with_axis(axis, indices // self.tile[axis], self.value, [self])

    def reshape(self, shape: Sequence[int]) -> Self:
        shape = tuple(shape)
        groups = list(axis_groups(self.shape, shape))
        # The scales get one axis for each group, so that a `take` can reorder and repeat them within it.
        value = _reshaped(self.value, tuple(math.prod(self.value.shape[old]) for old, _ in groups))
        tile: list[int] = []
        for axis, (old, new) in enumerate(groups):
            if self.shape[old] == shape[new]:
                tile += self.tile[old]
                continue
            numbers = self._scale_numbers(old).reshape(shape[new])
            steps = [math.gcd(_longest_step(numbers, inner), size) for inner, size in enumerate(numbers.shape)]
            first_of_each_tile = numbers[tuple(slice(None, None, step) for step in steps)]
            value = _taken(value, np.ravel(first_of_each_tile), axis)
            tile += steps
        counts = tuple(math.ceil(size / step) for size, step in zip(shape, tile, strict=True))
        return type(self)(shape, tile, _reshaped(value, counts))

    def _scale_numbers(self, axes: slice) -> NDArray[Any]:
        """For each code along these axes, the number of its scale among those along the same axes."""
        counts = self.value.shape[axes]
        numbers = np.arange(math.prod(counts)).reshape(counts)
        for axis, (size, step) in enumerate(zip(self.shape[axes], self.tile[axes], strict=True)):
            numbers = numbers.take(np.arange(size) // step, axis)
        return numbers

    def joined(self, parts: Sequence[Self | None], sizes: Sequence[int], axis: int) -> Self:
        kept = [part for part in parts if part is not None]
        if len(kept) < len(parts):
            raise Mismatch("it is joined with a weight that does not stay quantized")
        for other in set(range(self.ndim)) - {axis}:
            if len(steps := {part.tile[other] for part in kept}) > 1:
                kept = [part._refined(other, math.gcd(*steps, self.shape[other])) for part in kept]
        starts = np.cumsum([0, *(part.value.shape[axis] for part in kept)])
        numbers = [start + np.arange(p.shape[axis]) // p.tile[axis] for start, p in zip(starts, kept, strict=False)]
        value = Value.of(Concat(axis), [part.value for part in kept])
        return kept[0]._with_axis(axis, np.concatenate(numbers), value, kept)

    def fitted(self, wanted: Shape) -> Value:
        """The scales in the shape of the model's leaf, which may lack their axes of size 1, or have smaller tiles."""
        found, scales = self.value.shape, self
        if len(wanted) != self.ndim and [n for n in wanted if n > 1] == [n for n in found if n > 1]:
            return _reshaped(self.value, wanted)
        for axis, count in enumerate(wanted if len(wanted) == self.ndim else ()):
            step, rest = divmod(self.shape[axis], max(count, 1))
            if count != found[axis] and not rest and self.tile[axis] % step == 0:
                scales = scales._refined(axis, step)
        if scales.value.shape != wanted:
            raise Mismatch(
                f"its scales are {format_shape(found)}, one for each {format_shape(self.tile)} codes, and the "
                f"model's leaf for them is {format_shape(wanted)}"
            )
        return scales.value

    def _refined(self, axis: int, step: int) -> Self:
        value = _taken(self.value, np.arange(0, self.shape[axis], step) // self.tile[axis], axis)
        return type(self)(self.shape, with_size(self.tile, axis, step), value)

    def _with_axis(self, axis: int, numbers: NDArray[Any], value: Value, sources: Sequence[Self]) -> Self:
        """`numbers` says which of the scales along `axis` of `value` each index of the new axis has."""
        step = _longest_step(numbers, 0)
        if not any(source.tile[axis] == step and source.shape[axis] % step for source in sources):
            step = math.gcd(step, len(numbers))
        shape, tile = with_size(self.shape, axis, len(numbers)), with_size(self.tile, axis, step)
        return type(self)(shape, tile, _taken(value, numbers[::step], axis))


def _longest_step(numbers: NDArray[Any], axis: int) -> int:
    """The longest tile along `axis` within which no number changes."""
    changes = np.diff(numbers, axis=axis).any(tuple(other for other in range(numbers.ndim) if other != axis))
    return int(np.gcd.reduce(np.flatnonzero(changes) + 1)) or numbers.shape[axis]


def _taken(value: Value, indices: NDArray[Any], axis: int) -> Value:
    if (np.diff(indices) != 1).any():
        return value.then(take(indices, axis))
    is_all = len(indices) == value.shape[axis]
    return value if is_all else value.then(take(slice(int(indices[0]), int(indices[-1]) + 1), axis))


def _reshaped(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else value.then(reshape(shape))
