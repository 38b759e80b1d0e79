"""Steps: the rearrangements that a rule applies to one tensor."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.rules.rule import call_text
from fluximport.rules.values import Misfit, Operation
from fluximport.tensors import LazyTensor, computed, concatenate, from_array, is_floating
from fluximport.text import format_shape


class Step(Operation):
    """One rearrangement of a tensor, made by a function such as `transpose` or `reshape`."""

    @abstractmethod
    def do(self, tensor: LazyTensor) -> LazyTensor: ...

    @abstractmethod
    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor: ...

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self.do(inputs[0])

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        return [self.undo(result, inputs[0])]

    def misfit(self, tensor: LazyTensor, why: str) -> Misfit:
        return Misfit(f"{self!r} does not fit the shape {format_shape(tensor.shape)}: {why}")

    def axis_of(self, tensor: LazyTensor, axis: int) -> int:
        if not -tensor.ndim <= axis < tensor.ndim:
            raise self.misfit(tensor, f"a tensor of rank {tensor.ndim} has no axis {axis}")
        return axis % tensor.ndim


def checked_steps(steps: Sequence[Step] | Step) -> tuple[Step, ...]:
    listed = tuple(steps) if isinstance(steps, list | tuple) else (steps,)
    for step in listed:
        if not isinstance(step, Step):
            raise RuleError(f"{step!r} is not a step. Use one such as fx.transpose(), or fx.apply(function).")
    return listed


def _integers(values: tuple[Any, ...]) -> tuple[int, ...]:
    """Accept both `f(1, 0)` and `f((1, 0))`, as NumPy does."""
    unpacked = values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values
    return tuple(map(operator.index, unpacked))


def constant(value: float, shape: Sequence[int], dtype: np.dtype[Any]) -> LazyTensor:
    return from_array(np.broadcast_to(np.array(value, dtype), shape))


@dataclass(frozen=True, repr=False)
class _Transpose(Step):
    axes: tuple[int, ...]

    def __repr__(self) -> str:
        return call_text("transpose", *self.axes)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        return tensor.transpose(self._order(tensor))

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return result.transpose(np.argsort(self._order(original)).tolist())

    def _order(self, tensor: LazyTensor) -> Sequence[int]:
        if not self.axes:
            return range(tensor.ndim)[::-1]
        order = [self.axis_of(tensor, axis) for axis in self.axes]
        if sorted(order) != list(range(tensor.ndim)):
            raise self.misfit(tensor, f"it must name each axis of a tensor of rank {tensor.ndim} once")
        return order


def transpose(*axes: int | Sequence[int]) -> Step:
    """Permute the axes, as `numpy.transpose` does. With none given, reverse them."""
    return _Transpose(_integers(axes))


@dataclass(frozen=True, repr=False)
class _Reshape(Step):
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return call_text("reshape", *self.shape)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        known = math.prod(size for size in self.shape if size != -1)
        shape = [tensor.size // max(known, 1) if size == -1 else size for size in self.shape]
        if math.prod(shape) != tensor.size:
            raise self.misfit(tensor, f"it has {tensor.size} elements")
        return tensor.reshape(shape)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return result.reshape(original.shape)


def reshape(*shape: int | Sequence[int]) -> Step:
    """Give the elements another shape, in row-major order. One size may be -1."""
    sizes = _integers(shape)
    if sizes.count(-1) > 1 or any(size < -1 for size in sizes):
        raise RuleError(f"reshape{sizes} is not a shape: one size may be -1, and no other is negative")
    return _Reshape(sizes)


@dataclass(frozen=True, repr=False)
class _Flip(Step):
    axes: tuple[int, ...]

    def __repr__(self) -> str:
        return call_text("flip", *self.axes)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        for axis in {self.axis_of(tensor, axis) for axis in self.axes} or range(tensor.ndim):
            tensor = tensor.narrow(axis, range(tensor.shape[axis])[::-1])
        return tensor

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return self.do(result)


def flip(*axes: int | Sequence[int]) -> Step:
    """Reverse the order of the elements along these axes. With none given, along all."""
    return _Flip(_integers(axes))


@dataclass(frozen=True, repr=False)
class _Take(Step):
    indices: slice | tuple[int, ...]
    axis: int

    def __repr__(self) -> str:
        if isinstance(self.indices, slice):
            start, stop, step = self.indices.start, self.indices.stop, self.indices.step
            shown = call_text("slice", start or (None if step else 0), stop, *([step] if step else []))
        elif len(self.indices) > 8:
            shown = f"<{len(self.indices)} indices>"
        else:
            shown = str(list(self.indices))
        return f"take({shown}, axis={self.axis})"

    def do(self, tensor: LazyTensor) -> LazyTensor:
        axis = self.axis_of(tensor, self.axis)
        return concatenate([tensor.narrow(axis, run) for run in self._runs(tensor, axis)], axis)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        axis = self.axis_of(original, self.axis)
        placed = []
        position = 0
        for run in self._runs(original, axis):
            for part in [run] if abs(run.step) == 1 else [range(i, i + 1) for i in run]:
                rows = range(position, position + len(part))[:: part.step]
                placed.append((min(part[0], part[-1]), result.narrow(axis, rows)))
                position += len(part)
        parts = []
        done = 0
        for start, rows_taken in sorted(placed, key=lambda item: item[0]):
            if start < done:
                raise Misfit(f"{self!r} takes index {start} twice, so it has no inverse")
            parts += [original.narrow(axis, range(done, start)), rows_taken]
            done = start + rows_taken.shape[axis]
        return concatenate([*parts, original.narrow(axis, range(done, original.shape[axis]))], axis)

    def _runs(self, tensor: LazyTensor, axis: int) -> list[range]:
        size = tensor.shape[axis]
        if isinstance(self.indices, slice):
            # Python would clip the bounds, and so hide a tensor that is smaller than the rule expects.
            if any(bound is not None and abs(bound) > size for bound in (self.indices.start, self.indices.stop)):
                raise self.misfit(tensor, f"axis {axis} has only {size} entries")
            runs = [range(size)[self.indices]]
        else:
            runs = []
            for index in self.indices:
                if not -size <= index < size:
                    raise self.misfit(tensor, f"axis {axis} has no index {index}")
                start = runs.pop().start if runs and runs[-1].stop == index % size else index % size
                runs.append(range(start, index % size + 1))
        if not any(runs):
            raise self.misfit(tensor, "it selects nothing")
        return runs


def take(indices: slice | Sequence[int] | NDArray[np.integer], axis: int = 0) -> Step:
    """Keep a slice of one axis, or the listed indices in that order. An export takes the rest from its template.

    >>> fx.take(slice(0, 50257), axis=0)
    take(slice(0, 50257), axis=0)
    """
    if isinstance(indices, slice):
        return _Take(indices, axis)
    listed = np.asarray(indices)
    if listed.ndim != 1 or listed.dtype.kind not in "iu":
        raise RuleError(f"take needs a slice or a list of integers, such as slice(0, 10), not {indices!r}")
    return _Take(tuple(listed.tolist()), axis)


@dataclass(frozen=True, repr=False)
class _Pad(Step):
    size: int
    axis: int
    value: float

    def __repr__(self) -> str:
        return call_text("pad", size=self.size, axis=self.axis, value=self.value or None)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        return self._padded(tensor, self.value)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        axis = self.axis_of(original, self.axis)
        return result.narrow(axis, range(original.shape[axis]))

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self._padded(inputs[0], 0)

    def _padded(self, tensor: LazyTensor, value: float) -> LazyTensor:
        axis = self.axis_of(tensor, self.axis)
        shape = list(tensor.shape)
        shape[axis] = self.size - shape[axis]
        if shape[axis] < 0:
            raise self.misfit(tensor, f"axis {axis} is already longer than {self.size}; take() shortens it")
        return concatenate([tensor, constant(value, shape, tensor.dtype)], axis)


def pad(size: int, axis: int = 0, *, value: float = 0) -> Step:
    """Extend one axis to `size` entries, by appending `value`. An export drops what was appended."""
    return _Pad(operator.index(size), axis, value)


ArrayFunction = Callable[[NDArray[Any]], Any]


class _Apply(Step):
    def __init__(self, function: ArrayFunction, inverse: ArrayFunction | None) -> None:
        self._function = function
        self._inverse = inverse
        self._results: dict[tuple[Any, ...], tuple[tuple[int, ...], np.dtype[Any]]] = {}

    def __repr__(self) -> str:
        return f"apply({getattr(self._function, '__name__', 'function')})"

    def do(self, tensor: LazyTensor) -> LazyTensor:
        kind = (tensor.shape, tensor.dtype)
        if kind not in self._results:
            sample = self._try_out(tensor)
            self._results[kind] = (sample.shape, sample.dtype)
        return computed(self._function, [tensor], *self._results[kind], name=f"the result of {self!r}")

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        if self._inverse is None:
            raise Misfit(f"{self!r} has no inverse. Give it one: fx.apply(function, inverse=...).")
        name = f"the result of the inverse of {self!r}"
        wide = np.dtype(np.float64) if is_floating(original.dtype) else original.dtype
        # Wide, so that it is the export's checked cast that narrows the values.
        return computed(self._inverse, [result], original.shape, wide, name=name)

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Misfit(
            f"optimizer moments cannot follow {self!r}, which may change the scale of the gradients. "
            "Say the same with transpose, reshape, rearrange, flip or take."
        )

    def _try_out(self, tensor: LazyTensor) -> NDArray[Any]:
        """Planning reads no data, so the result's shape and dtype come from a call on made-up values."""
        with np.errstate(all="ignore"):
            try:
                return np.asarray(self._function(np.zeros(tensor.shape, tensor.dtype)))
            except Exception:
                # Zeros cost no memory, but a matrix of them is singular.
                values = np.random.default_rng(0).random(tensor.shape, np.float32).astype(tensor.dtype)
            try:
                return np.asarray(self._function(values))
            except Exception as error:
                raise self.misfit(tensor, f"on made-up values it raised {error!r}") from error


def apply(function: ArrayFunction, inverse: ArrayFunction | None = None) -> Step:
    """Pass the whole tensor, as a NumPy array, through `function`. An export needs the `inverse`.

    Planning calls `function` on made-up values, to learn the shape and dtype of its result.
    """
    return _Apply(function, inverse)
