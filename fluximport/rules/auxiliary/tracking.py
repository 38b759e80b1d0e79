"""Following the axes of a weight through the operations that make a leaf of it.

Take a weight [8, 4] with one scale for each row, under rules that cut out the first two rows and transpose them:

                    the weight      its tracker holds scales of the shape
    in the file     [8, 4]          [8, 1]
    take            [2, 4]          [2, 1]
    transpose       [4, 2]          [1, 2]

A tracker has the weight's shape and the methods of a lazy tensor, so each step runs on it unchanged. It has no values,
so a step that would compute with them is refused.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.steps.arithmetic import AbsentBias, Concat, Stack
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors.shapes import Shape, with_size
from fluximport.tensors.views import View


class _NeedsValues(Exception):
    """An operation asked a tracker for the values of its weight."""


class AxisTracker(View):
    """Takes the place of a weight. It can be transposed, cut, reshaped and joined, and has no values."""

    @abstractmethod
    def transpose(self, axes: Sequence[int]) -> Self: ...

    @abstractmethod
    def take(self, axis: int, indices: NDArray[np.intp]) -> Self: ...

    @abstractmethod
    def reshape(self, shape: Sequence[int]) -> Self: ...

    @abstractmethod
    def joined(self, parts: Sequence[Self | None], sizes: Sequence[int], axis: int) -> Self:
        """The concatenation of `parts`, among which it is. None is a part that has no tracker."""

    def after_arithmetic(self, operation: Operation, shape: Shape) -> Self:
        """The tracker for a result of this shape, from an operation that does more than rearrange the weight."""
        raise Mismatch(f"{operation.summary()} does more than rearrange the weight")

    def narrow(self, axis: int, indices: range) -> Self:
        return self.take(axis, np.array(indices, np.intp))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _NeedsValues

    astype = whole = copies = windows = map_windows = _narrow = _reshape = _astype = _refuse


Tracker = TypeVar("Tracker", bound=AxisTracker)


def follow(value: Value, start: Callable[[Value], Tracker | None]) -> Tracker | None:
    """The tracker for `value`, or None if it is made from no value for which `start` has one."""
    if (own := start(value)) is not None:
        return own
    parts = [follow(source, start) for source in value.inputs]
    first = next((part for part in parts if part is not None), None)
    if first is None or value.operation is None:
        return first
    # A bias of zeros takes only its length from the weight.
    if isinstance(value.operation, AbsentBias):
        return None
    return _after(value.operation, value, parts, first)


def _after(operation: Operation, result: Value, parts: Sequence[Tracker | None], first: Tracker) -> Tracker:
    """The tracker for the result of an operation, from those for its inputs. `first` is one that is not None."""
    if isinstance(operation, Concat):
        axis = operation.axis % len(result.shape)
        return first.joined(parts, [source.shape[axis] for source in result.inputs], axis)
    if isinstance(operation, Stack):
        axis = operation.axis % len(result.shape)
        shape = with_size(result.shape, axis, 1)
        entries = [None if part is None else part.reshape(shape) for part in parts]
        return first.reshape(shape).joined(entries, [1] * len(parts), axis)
    if len(parts) == 1:
        with suppress(_NeedsValues):
            rearranged = operation.forward([first])
            if isinstance(rearranged, type(first)):
                return rearranged
    return first.after_arithmetic(operation, result.shape)


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes of two shapes that hold the same elements. An axis of size 1 may be a run alone.

    From `[6, 4]` to `[2, 3, 4]`, the runs are `[6]` with `[2, 3]`, and `[4]` with `[4]`.
    """
    old_end = new_end = 0
    while old_end < len(old) or new_end < len(new):
        old_start, new_start = old_end, new_end
        if old[old_start : old_start + 1] == (1,):
            old_end += 1
        if new[new_start : new_start + 1] == (1,):
            new_end += 1
        if (old_end, new_end) == (old_start, new_start):
            old_end, new_end = old_end + 1, new_end + 1
        while (shortfall := math.prod(new[new_start:new_end]) - math.prod(old[old_start:old_end])) != 0:
            if shortfall > 0:
                old_end += 1
            else:
                new_end += 1
            # Only shapes with no elements can fail to meet.
            if old_end > len(old) or new_end > len(new):
                raise Mismatch("the weight has no elements")
        yield slice(old_start, old_end), slice(new_start, new_end)
