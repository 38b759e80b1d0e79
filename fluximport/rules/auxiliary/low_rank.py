"""The factors of a LoRA update, while the weight that it belongs to is rearranged."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.auxiliary.tracking import AxisTracker, axis_groups
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, concatenate, constant
from fluximport.tensors.shapes import Shape, with_size

_MIXED = "the rules mix the weight's inputs with its outputs"


class LowRank(AxisTracker):
    """Stands for the update `(a * b).sum(-1)`, where the two factors broadcast against each other.

    `sides` gives, for each axis, the factor that runs along it: 0 for an input, 1 for an output, and None for an axis
    of size 1 that a reshape added.
    """

    def __init__(self, factors: Sequence[LazyTensor], sides: Sequence[int | None]) -> None:
        self.factors, self.sides = factors, tuple(sides)
        self.shape, self.dtype = tuple(map(max, *(factor.shape[:-1] for factor in factors))), factors[0].dtype

    @classmethod
    def of(cls, a: LazyTensor, b: LazyTensor, *, is_in_out: bool) -> Self:
        """From `[in, rank]` and `[rank, out]`."""
        rank = a.shape[1]
        update = cls([a.reshape((a.shape[0], 1, rank)), b.transpose((1, 0)).reshape((1, b.shape[1], rank))], (0, 1))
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
        if self.sides[axis] is None and len(indices) > 1:
            raise Mismatch("the rules repeat the weight")
        factors = [f.take(axis, indices) if side == self.sides[axis] else f for side, f in enumerate(self.factors)]
        return type(self)(factors, self.sides)

    def reshape(self, shape: Sequence[int]) -> Self:
        sides: list[int | None] = []
        for old, new in axis_groups(self.shape, tuple(shape)):
            found = {side for side, size in zip(self.sides[old], self.shape[old], strict=True) if size > 1}
            if len(found) > 1:
                raise Mismatch(_MIXED)
            sides += [next(iter(found or self.sides[old]), None)] * len(shape[new])
        factors = [
            factor.reshape((*_along(side, sides, tuple(shape)), self.rank)) for side, factor in enumerate(self.factors)
        ]
        return type(self)(factors, sides)

    def joined(self, parts: Sequence[Self | None], sizes: Sequence[int], axis: int) -> Self:
        """Each part keeps its own ranks, so the factor that runs along `axis` is block-diagonal."""
        adapted = [part for part in parts if part is not None]
        known = [{part.sides[at] for part in adapted} - {None} for at in range(self.ndim)]
        if any(len(found) > 1 for found in known):
            raise Mismatch(_MIXED)
        sides = [next(iter(found), None) for found in known]
        # Layers that are joined along an axis of size 1 are the members of a fused layer, and so outputs.
        side = sides[axis] = 1 if (given := sides[axis]) is None else given
        rank, start, blocks = sum(part.rank for part in adapted), 0, []
        for part, size in zip(parts, sizes, strict=True):
            if part is None:
                shape = (*with_size(self.factors[side].shape[:-1], axis, size), rank)
                blocks.append(constant(0, shape, self.factors[side].dtype))
            else:
                blocks.append(_padded(part.factors[side], start, rank))
                start += part.rank
        factors = [concatenate(blocks, axis), concatenate([part.factors[1 - side] for part in adapted], self.ndim)]
        return type(self)(factors[:: -1 if side else 1], sides)


def _along(side: int, sides: Sequence[int | None], shape: Shape) -> Shape:
    return tuple(size if own == side else 1 for own, size in zip(sides, shape, strict=True))


def _padded(factor: LazyTensor, start: int, rank: int) -> LazyTensor:
    """The factor at `start` among `rank` ranks, which are otherwise zero."""
    before, after = (
        constant(0, (*factor.shape[:-1], n), factor.dtype) for n in (start, rank - start - factor.shape[-1])
    )
    return concatenate([before, factor, after], factor.ndim - 1)
