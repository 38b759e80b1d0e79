"""The scales of a quantized weight, while its codes are rearranged."""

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
    """Stands for codes of `shape`. Each scale covers one `tile` of them.

    Where an operation cuts through tiles, they become smaller and their scales repeat. Tiles divide their axis, so
    that the shapes alone give their size, unless the file itself has a partial one at the end.
    """

    def __init__(self, shape: Shape, tile: Sequence[int], value: Value) -> None:
        self.shape, self.dtype, self.value = shape, value.tensor.dtype, value
        self.tile = tuple(map(min, tile, shape))

    def transpose(self, axes: Sequence[int]) -> Self:
        shape, tile = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.tile))
        return type(self)(shape, tile, self.value.then(transpose(axes)))

    def take(self, axis: int, indices: NDArray[np.intp]) -> Self:
        return self._with_axis(axis, indices // self.tile[axis], self.value, [self])

    def reshape(self, shape: Sequence[int]) -> Self:
        shape, groups = tuple(shape), list(axis_groups(self.shape, tuple(shape)))
        value = _reshaped(self.value, tuple(math.prod(self.value.shape[old]) for old, _ in groups))
        tile: list[int] = []
        for axis, (old, new) in enumerate(groups):
            if self.shape[old] == shape[new]:
                tile += self.tile[old]
                continue
            numbers = np.arange(value.shape[axis]).reshape(self.value.shape[old])
            for inner, (size, step) in enumerate(zip(self.shape[old], self.tile[old], strict=True)):
                numbers = numbers.take(np.arange(size) // step, inner)
            numbers = numbers.reshape(shape[new])
            steps = [math.gcd(_longest_step(numbers, inner), size) for inner, size in enumerate(numbers.shape)]
            value = _taken(value, np.ravel(numbers[tuple(slice(None, None, step) for step in steps)]), axis)
            tile += steps
        counts = tuple(-(-size // step) for size, step in zip(shape, tile, strict=True))
        return type(self)(shape, tile, _reshaped(value, counts))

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
