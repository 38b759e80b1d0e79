"""The path of a LoRA update through the rules, for import and for export.

An update `a @ b` has one factor along the weight's inputs and one along its outputs. Whatever the rules do to the
weight's inputs is done to `a`, and whatever they do to its outputs is done to `b`. An import follows the adapter's
factors in that way. An export follows factors that hold the numbers 1, 2, 3 and so on, and reads off where each input
and each output of the kernel came from. For a weight with 4 outputs, under rules that take the last two and pad:

    the numbers in `b`, in the file     1 2 3 4
    the same, at the kernel             3 4 0

So the first column of the trained `b` belongs to the weight's third output, and the last column to none.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.auxiliary.tracking import AxisTracker, axis_groups, follow
from fluximport.rules.steps.affine import Offset
from fluximport.rules.steps.resize import Pad
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import LazyTensor, concatenate, constant, from_array
from fluximport.tensors.shapes import Shape, with_size

_INPUT, _OUTPUT = 0, 1
_MIXED = "the rules mix the weight's inputs with its outputs"


class LowRank(AxisTracker):
    """Tracks the update `(a * b).sum(-1)`, where the two factors broadcast against each other.

    `sides` gives, for each axis, the factor that runs along it: `_INPUT` for `a`, `_OUTPUT` for `b`, and None for an
    axis of size 1 that a reshape added.
    """

    def __init__(self, factors: Sequence[LazyTensor], sides: Sequence[int | None]) -> None:
        self.factors = factors
        self.sides = tuple(sides)
        a, b = factors
        self.shape = tuple(map(max, a.shape[:-1], b.shape[:-1]))
        self.dtype = a.dtype

    @classmethod
    def of(cls, a: LazyTensor, b: LazyTensor, *, is_in_out: bool) -> Self:
        """The update of a matrix, from `[in, rank]` and `[rank, out]`."""
        inputs, rank = a.shape
        factors = [a.reshape((inputs, 1, rank)), b.transpose((1, 0)).reshape((1, b.shape[1], rank))]
        update = cls(factors, (_INPUT, _OUTPUT))
        return update if is_in_out else update.transpose((1, 0))

    @property
    def rank(self) -> int:
        return self.factors[0].shape[-1]

    def matrices(self, rank: int) -> tuple[LazyTensor, LazyTensor]:
        """`[in, rank]` and `[rank, out]`, with zeros up to `rank`."""
        a, b = (_padded(factor, 0, rank).reshape((factor.size // self.rank, rank)) for factor in self.factors)
        return a, b.transpose((1, 0))

    def transpose(self, axes: Sequence[int]) -> Self:
        factors = [factor.transpose((*axes, self.ndim)) for factor in self.factors]
        return type(self)(factors, [self.sides[axis] for axis in axes])

    def take(self, axis: int, indices: NDArray[np.intp]) -> Self:
        side = self.sides[axis]
        if side is None:
            if len(indices) > 1:
                raise Mismatch("the rules repeat the weight")
            return self
        factors = list(self.factors)
        factors[side] = factors[side].take(axis, indices)
        return type(self)(factors, self.sides)

    def reshape(self, shape: Sequence[int]) -> Self:
        sides: list[int | None] = []
        for old, new in axis_groups(self.shape, tuple(shape)):
            found = {side for side, size in zip(self.sides[old], self.shape[old], strict=True) if size > 1}
            if len(found) > 1:
                raise Mismatch(_MIXED)
            sides += [next(iter(found or self.sides[old]), None)] * len(shape[new])
        factors = []
        for side, factor in enumerate(self.factors):
            sizes = [size if own == side else 1 for own, size in zip(sides, shape, strict=True)]
            factors.append(factor.reshape((*sizes, self.rank)))
        return type(self)(factors, sides)

    def joined(self, parts: Sequence[Self | None], sizes: Sequence[int], axis: int) -> Self:
        """Each part keeps its own ranks, so the factor that runs along `axis` is block-diagonal."""
        adapted = [part for part in parts if part is not None]
        sides = [_common_side(adapted, each) for each in range(self.ndim)]
        side = sides[axis]
        if side is None:
            # Layers that are joined along an axis of size 1 are the members of a fused layer, and so outputs.
            side = sides[axis] = _OUTPUT

        rank = sum(part.rank for part in adapted)
        blocks = []
        start = 0
        for part, size in zip(parts, sizes, strict=True):
            if part is None:
                shape = (*with_size(self.factors[side].shape[:-1], axis, size), rank)
                blocks.append(constant(0, shape, self.factors[side].dtype))
            else:
                blocks.append(_padded(part.factors[side], start, rank))
                start += part.rank
        along = concatenate(blocks, axis)
        across = concatenate([part.factors[1 - side] for part in adapted], self.ndim)
        return type(self)([along, across] if side == _INPUT else [across, along], sides)

    def after_arithmetic(self, operation: Operation, shape: Shape) -> Self:
        """An offset and padding are the same with or without the update, so they belong to the base."""
        if isinstance(operation, Offset):
            return self
        if isinstance(operation, Pad):
            axis = operation.axis % self.ndim
            added = shape[axis] - self.shape[axis]
            return self.joined([self, None], [self.shape[axis], added], axis) if added else self
        return super().after_arithmetic(operation, shape)


def _common_side(parts: Sequence[LowRank], axis: int) -> int | None:
    sides = {part.sides[axis] for part in parts} - {None}
    if len(sides) > 1:
        raise Mismatch(_MIXED)
    return sides.pop() if sides else None


def _padded(factor: LazyTensor, start: int, rank: int) -> LazyTensor:
    """The factor at `start` among `rank` ranks, which are otherwise zero."""
    before = constant(0, (*factor.shape[:-1], start), factor.dtype)
    after = constant(0, (*factor.shape[:-1], rank - start - factor.shape[-1]), factor.dtype)
    return concatenate([before, factor, after], factor.ndim - 1)


class KernelMatrix(NamedTuple):
    """One layer's kernel, seen as a matrix."""

    value: Value
    inputs: int
    outputs: int
    is_outputs_first: bool


class KernelBlock(NamedTuple):
    """A part of a kernel that comes from one weight.

    For each input and each output of the kernel, it has the number of the weight's, from 1, or 0 outside the block.
    """

    inputs: NDArray[np.int32]
    outputs: NDArray[np.int32]


class WeightInKernel(NamedTuple):
    """Where the rules put one weight of the checkpoint."""

    blocks: list[KernelBlock]
    inputs: int
    outputs: int
    is_in_out: bool


def locate_weight(kernel: KernelMatrix, name: str, shape: Shape) -> WeightInKernel:
    """Find the weight of this name and shape in a kernel that is made from it."""
    rows, columns = shape[0], math.prod(shape[1:])
    # No file says which way round a weight is. The way that brings its inputs to the kernel's inputs is right.
    for is_in_out, inputs, outputs in ((False, columns, rows), (True, rows, columns)):
        numbered = LowRank.of(_numbers((inputs, 1)), _numbers((1, outputs)), is_in_out=is_in_out)
        blocks = _blocks(kernel, name, numbered.reshape(shape))
        if blocks is not None:
            return WeightInKernel(blocks, inputs, outputs, is_in_out)
    raise Mismatch(_MIXED)


def _numbers(shape: Shape) -> LazyTensor:
    return from_array(np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape))


def _blocks(kernel: KernelMatrix, name: str, numbered: LowRank) -> list[KernelBlock] | None:
    """Follow a weight's numbers to the kernel. None if its inputs do not end as the kernel's inputs."""
    found = follow(kernel.value, lambda value: numbered if value.name == name and not value.inputs else None)
    if found is None:
        return []
    if kernel.is_outputs_first:
        matrix = found.reshape((kernel.outputs, kernel.inputs)).transpose((1, 0))
    else:
        matrix = found.reshape((kernel.inputs, kernel.outputs))
    a, b = matrix.factors
    if a.shape[:2] != (kernel.inputs, 1) or b.shape[:2] != (1, kernel.outputs):
        return None
    # A weight whose parts were joined again has one rank for each part.
    return [KernelBlock(*pair) for pair in zip(a.read()[:, 0].T, b.read()[0].T, strict=True)]
