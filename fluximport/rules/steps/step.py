"""Steps, which a rule applies to one tensor, and the three that only move its elements."""

import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.errors import RuleError
from fluximport.rules.calls import Call
from fluximport.rules.values import Mismatch, Operation
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape

Wanted = tuple[int | None, ...] | None
"""A shape that the model asks for, as far as it is known."""


class Step(Operation):
    """One change to a tensor, made by a function such as `transpose` or `scale`, for `layer`, `param` or `edit`.

    A step is immutable. It prints as the call that makes it, and steps that are made alike are equal. An export runs
    a rule's steps backwards.

    Steps change a view of the file, and arithmetic runs a tile at a time, so they cost no memory. A whole tensor is
    held, computed once and counted in `Plan.host_cost`, only for: `apply`; spectral norm, Flax's `WeightNorm`, and a
    weight norm that spans the first axis; a `take` of many short runs along a large tensor's first axis; and the rare
    reshape that cuts across the seam of a `concat`, or across a transposed axis unevenly.

    Examples:
        >>> steps = [fx.transpose(), fx.pad(4), fx.offset(1)]
        >>> steps
        [transpose(), pad(size=4, axis=0), offset(1.0)]
        >>> fx.import_torch_ckpt({"w": np.ones((1, 3))}, [fx.param("w", steps)])["params"]["w"].tolist()
        [[2.0], [2.0], [2.0], [1.0]]
    """

    @property
    @abstractmethod
    def call(self) -> Call:
        """The function and the arguments that make the step."""

    def __repr__(self) -> str:
        return repr(self.call)

    @property
    def moves_axes(self) -> bool:
        """False for a step that only changes values or cuts an end off, and so says nothing about a layout."""
        return True

    @property
    def moves_elements(self) -> bool:
        """Whether the step may change the order of the elements along an axis."""
        return self.moves_axes

    @property
    def needs_model(self) -> bool:
        """Whether the step may leave out sizes, for the model's leaf to give."""
        return False

    def fit(self, shape: tuple[int, ...], wanted: Wanted) -> "Step":
        """The step with the sizes that turn `shape` into `wanted`, if it left any out."""
        return self

    def wanted_before(self, wanted: tuple[int | None, ...]) -> Wanted:
        """What the input's shape must be, for the result to have the shape `wanted`."""
        return wanted

    @abstractmethod
    def do(self, tensor: LazyTensor) -> LazyTensor:
        """The step's result."""

    @abstractmethod
    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        """The input that gives `result`. Whatever `result` does not determine stays as it is in `original`."""

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self.do(inputs[0])

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        return [self.undo(result, inputs[0])]

    def mismatch(self, tensor: LazyTensor, why: str) -> Mismatch:
        return Mismatch(f"{self.summary()} does not fit the shape {format_shape(tensor.shape)}: {why}")

    def axis_of(self, tensor: LazyTensor, axis: int) -> int:
        if not -tensor.ndim <= axis < tensor.ndim:
            raise self.mismatch(tensor, f"a tensor of rank {tensor.ndim} has no axis {axis}")
        return axis % tensor.ndim


def checked_steps(steps: Sequence[Step] | Step) -> tuple[Step, ...]:
    """The steps as a tuple. One step may stand for a list of it."""
    listed = tuple(steps) if isinstance(steps, list | tuple) else (steps,)
    for step in listed:
        if not isinstance(step, Step):
            raise RuleError(f"{step!r} is not a step. Use one such as fx.transpose(), or fx.apply(function).")
    return listed


def fitted(steps: Sequence[Step], tensor: LazyTensor, wanted: Wanted) -> list[Step]:
    """The steps, with the sizes that they leave out solved so that `tensor` ends with the shape `wanted`."""
    goals = [wanted]
    for step in reversed(steps[1:]):
        goals.append(None if goals[-1] is None else step.wanted_before(goals[-1]))
    solved: list[Step] = []
    for step in steps:
        tensor = solved[-1].do(tensor) if solved else tensor
        solved.append(step.fit(tensor.shape, goals.pop()))
    return solved


def _integers(values: tuple[Any, ...]) -> tuple[int, ...]:
    """Accept both `f(1, 0)` and `f((1, 0))`, as NumPy does."""
    unpacked = values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values
    return tuple(map(operator.index, unpacked))


@dataclass(frozen=True, repr=False)
class _Transpose(Step):
    axes: tuple[int, ...]

    @property
    def call(self) -> Call:
        return Call.of("transpose", *self.axes)

    @property
    def moves_elements(self) -> bool:
        return False

    def do(self, tensor: LazyTensor) -> LazyTensor:
        return tensor.transpose(self._order(tensor))

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return result.transpose(np.argsort(self._order(original)).tolist())

    def wanted_before(self, wanted: tuple[int | None, ...]) -> Wanted:
        if not self.axes:
            return wanted[::-1]
        sizes = {axis % len(self.axes): size for axis, size in zip(self.axes, wanted, strict=False)}
        return tuple(sizes.get(axis) for axis in range(len(self.axes)))

    def _order(self, tensor: LazyTensor) -> Sequence[int]:
        if not self.axes:
            return range(tensor.ndim)[::-1]
        order = [self.axis_of(tensor, axis) for axis in self.axes]
        if sorted(order) != list(range(tensor.ndim)):
            raise self.mismatch(tensor, f"it must name each axis of a tensor of rank {tensor.ndim} once")
        return order


def transpose(*axes: int | Sequence[int]) -> Step:
    """Permute the axes, as `numpy.transpose` does.

    Args:
        *axes: The old axis for each new one. With none given, the axes are reversed.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.ones((2, 3, 4))}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.transpose(0, 2, 1)])])["params"]["w"].shape
        (2, 4, 3)
    """
    return _Transpose(_integers(axes))


@dataclass(frozen=True, repr=False)
class _Reshape(Step):
    shape: tuple[int, ...]

    @property
    def call(self) -> Call:
        return Call.of("reshape", *self.shape)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        known = math.prod(size for size in self.shape if size != -1)
        shape = [tensor.size // max(known, 1) if size == -1 else size for size in self.shape]
        if math.prod(shape) != tensor.size:
            raise self.mismatch(tensor, f"it has {tensor.size} elements")
        return tensor.reshape(shape)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return result.reshape(original.shape)

    def wanted_before(self, wanted: tuple[int | None, ...]) -> Wanted:
        return None


def reshape(*shape: int | Sequence[int]) -> Step:
    """Give the elements another shape, in row-major order.

    Args:
        *shape: The new sizes. One may be -1, for whatever is left. With none given, the result is a scalar.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.arange(4.0)}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.reshape(2, -1)])])["params"]["w"].tolist()
        [[0.0, 1.0], [2.0, 3.0]]
    """
    sizes = _integers(shape)
    if sizes.count(-1) > 1 or any(size < -1 for size in sizes):
        raise RuleError(f"reshape{sizes} is not a shape: one size may be -1, and no other is negative")
    return _Reshape(sizes)


@dataclass(frozen=True, repr=False)
class _Flip(Step):
    axes: tuple[int, ...]

    @property
    def call(self) -> Call:
        return Call.of("flip", *self.axes)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        for axis in {self.axis_of(tensor, axis) for axis in self.axes} or range(tensor.ndim):
            tensor = tensor.narrow(axis, range(tensor.shape[axis])[::-1])
        return tensor

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return self.do(result)


def flip(*axes: int | Sequence[int]) -> Step:
    """Reverse the order of the elements along some axes.

    Args:
        *axes: The axes. With none given, all are reversed.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.array([[0.0, 1.0], [2.0, 3.0]])}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.flip(1)])])["params"]["w"].tolist()
        [[1.0, 0.0], [3.0, 2.0]]
    """
    return _Flip(_integers(axes))
