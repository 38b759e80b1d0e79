"""Running a leaf's operations on something that is not a tensor, to see what they do to its axes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.steps.arithmetic import Concat, Stack
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import LazyTensor
from fluximport.tensors.shapes import Shape
from fluximport.tensors.views import View


class _Unfollowable(Exception):
    """An operation wants the values of a stand-in."""


class AxisTracker(View):
    """It can be transposed, cut, reshaped and joined, and has no values."""

    @abstractmethod
    def transpose(self, axes: Sequence[int]) -> Self: ...

    @abstractmethod
    def take(self, axis: int, indices: NDArray[np.intp]) -> Self: ...

    @abstractmethod
    def reshape(self, shape: Sequence[int]) -> Self: ...

    @abstractmethod
    def joined(self, parts: Sequence[Self | None], sizes: Sequence[int], axis: int) -> Self:
        """The concatenation of `parts`, among which it is. None is a part that has no stand-in."""

    def narrow(self, axis: int, indices: range) -> Self:
        return self.take(axis, np.array(indices, np.intp))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _Unfollowable

    astype = whole = copies = windows = map_windows = _narrow = _reshape = _astype = _refuse


Kind = TypeVar("Kind", bound=AxisTracker)


def follow(value: Value, start: Callable[[Value], Kind | None]) -> Kind | None:
    """The stand-in for `value`, or None if it is made from no value for which `start` has one."""
    if (own := start(value)) is not None:
        return own
    parts, operation = [follow(source, start) for source in value.inputs], value.operation
    first = next((part for part in parts if part is not None), None)
    if first is None or operation is None:
        return first
    if isinstance(operation, Concat):
        axis = operation.axis % len(value.shape)
        return first.joined(parts, [source.shape[axis] for source in value.inputs], axis)
    if isinstance(operation, Stack):
        axis = operation.axis % len(value.shape)
        shape = (*first.shape[:axis], 1, *first.shape[axis:])
        return first.reshape(shape).joined([part and part.reshape(shape) for part in parts], [1] * len(parts), axis)
    try:
        result = operation.forward([part or source.tensor for part, source in zip(parts, value.inputs, strict=True)])
    except _Unfollowable:
        raise Mismatch(f"{operation!r} does more than rearrange the weight") from None
    # A bias of zeros takes only its length from the weight.
    return result if isinstance(result, type(first)) else None


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes of two shapes that hold the same elements. An axis of size 1 may be a run alone."""
    i = j = 0
    while i < len(old) or j < len(new):
        start = i, j
        if old[i : i + 1] == (1,) or new[j : j + 1] == (1,):
            i, j = i + (old[i : i + 1] == (1,)), j + (new[j : j + 1] == (1,))
        else:
            before, after, i, j = old[i], new[j], i + 1, j + 1
            while before != after:
                if before < after:
                    before, i = before * old[i], i + 1
                else:
                    after, j = after * new[j], j + 1
        yield slice(start[0], i), slice(start[1], j)


@dataclass(frozen=True, eq=False, repr=False)
class Decoded(Operation):
    """A tensor that the checkpoint worked out from the inputs. It cannot be made from others, or undone."""

    tensor: LazyTensor
    text: str

    def __repr__(self) -> str:
        return self.text

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self.tensor

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        raise Mismatch(
            f"it is the {self.text} of a weight that the template stores otherwise, and cannot be written back"
        )

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch(f"the optimizer has no moments for the {self.text} of a weight")
