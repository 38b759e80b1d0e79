"""Rearranged views of a leaf, described by factors of its axes so that no index array is needed.

For a leaf `w` of shape [768, 512], `w.reshape(12, 64, 512).transpose(2, 0, 1)` is the view with these axes:

    (Factor(axis=1, stride=1, size=512),), (Factor(0, 64, 12),), (Factor(0, 1, 64),)
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.dataflow.graph import Shape
from fluximport.dataflow.primitives import COPIES

Array = NDArray[Any]
BROADCAST = -1
"""Stands for the leaf's axis in a factor that only repeats values."""


class Factor(NamedTuple):
    """An axis of a leaf, or part of one: the heads of a 12 * 64 axis have stride 64 and size 12."""

    axis: int
    stride: int
    size: int


Factors = tuple[Factor, ...]


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def in_leaf_order(factors: Iterable[Factor]) -> Factors:
    return tuple(sorted(factors, key=lambda factor: (factor.axis, -factor.stride)))


def flat(groups: Iterable[Factors]) -> Factors:
    return tuple(factor for group in groups for factor in group)


def inside(array: Array, box: Sequence[range]) -> Array:
    return np.asarray(array[tuple(slice(span.start, span.stop) for span in box)])


def regroup(factors: Sequence[Factor], shape: Sequence[int]) -> list[Factors] | None:
    """The factors of each axis after a reshape, or None if an axis would cut a factor unevenly."""
    if size_of(factors) != math.prod(shape) or 0 in shape:
        return None
    waiting = list(factors)[::-1]
    groups: list[Factors] = []
    for size in shape:
        group = [waiting.pop()] if size == 1 and waiting and waiting[-1].size == 1 else []
        while size > 1:
            factor = waiting.pop()
            if size % factor.size:
                if factor.size % size:
                    return None
                waiting.append(factor._replace(size=factor.size // size))
                factor = Factor(factor.axis, factor.stride * waiting[-1].size, size)
            group.append(factor)
            size //= factor.size
        groups.append(tuple(group))
    return [*groups[:-1], (*groups[-1], *waiting[::-1])] if groups else []


@dataclass(frozen=True)
class View:
    """A box of a leaf, rearranged."""

    leaf: int
    box: tuple[range, ...]
    axes: tuple[Factors, ...]
    flipped: frozenset[int] = frozenset()
    scans: tuple[tuple[int, int], ...] = ()
    """Each axis of the leaf that a scan runs along, with the number of that scan."""

    @classmethod
    def whole(cls, leaf: int, shape: Shape) -> "View":
        return cls(leaf, tuple(map(range, shape)), tuple((Factor(axis, 1, n),) for axis, n in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    def after(self, primitive: str, params: Mapping[str, Any], shape: Shape) -> "View | None":
        """The result of a primitive with one operand, or None if it does more than rearrange."""
        axes: Sequence[Factors] | None = None
        if primitive in COPIES:
            axes = self.axes
        elif primitive == "transpose":
            axes = [self.axes[axis] for axis in params["permutation"]]
        elif primitive == "squeeze":
            axes = [factors for axis, factors in enumerate(self.axes) if axis not in params["dimensions"]]
        elif primitive == "reshape" and params.get("dimensions") is None:
            axes = regroup(flat(self.axes), shape)
        elif primitive == "broadcast_in_dim":
            kept = dict(zip(params["broadcast_dimensions"], self.axes, strict=True))
            axes = [
                kept[axis] if axis in kept and size_of(kept[axis]) == size else (Factor(BROADCAST, 1, size),)
                for axis, size in enumerate(shape)
            ]
        elif primitive == "slice" and set(params["strides"] or [1]) == {1}:
            return self.cut(params["start_indices"], shape)
        elif primitive == "rev" and None not in (turned := {self.leaf_axis(a) for a in params["dimensions"]}):
            return replace(self, flipped=self.flipped ^ {axis for axis in turned if axis is not None})
        return None if axes is None else replace(self, axes=tuple(axes))

    def cut(self, starts: Sequence[int], shape: Shape) -> "View | None":
        box, axes = list(self.box), list(self.axes)
        for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
            if size != size_of(axes[axis]):
                if (along := self.leaf_axis(axis)) is None or along in self.flipped:
                    return None
                box[along] = box[along][start : start + size]
                axes[axis] = (Factor(along, 1, size),)
        return replace(self, box=tuple(box), axes=tuple(axes))

    def step_of_scan(self, index: int, scan: int) -> "View | None":
        along = self.leaf_axis(0)
        view = self.cut([index] + [0] * (len(self.axes) - 1), (1, *self.shape[1:]))
        if along is None or view is None:
            return None
        return replace(view, axes=view.axes[1:], scans=(*self.scans, (along, scan)))

    def of(self, array: Array, box: Sequence[range]) -> Array:
        """This view's values, from those of a box of the leaf that holds it."""
        ours = [range(a.start - b.start, a.stop - b.start) for a, b in zip(self.box, box, strict=True)]
        array = np.flip(inside(array, ours), tuple(self.flipped))
        factors = [factor for factor in flat(self.axes) if factor.size > 1]
        stored = in_leaf_order(factor for factor in factors if factor.axis != BROADCAST)
        array = np.reshape(array, [factor.size for factor in stored])
        array = array.transpose([stored.index(factor) for factor in factors if factor.axis != BROADCAST])
        if len(stored) < len(factors):
            added = tuple(at for at, factor in enumerate(factors) if factor.axis == BROADCAST)
            array = np.broadcast_to(np.expand_dims(array, added), [factor.size for factor in factors])
        return array.reshape(self.shape)

    def leaf_axis(self, axis: int) -> int | None:
        """The axis of the leaf, if this axis of the view is all of it and no more."""
        factors = [factor for factor in self.axes[axis] if factor.size > 1] or self.axes[axis]
        if len(factors) != 1 or factors[0].axis == BROADCAST or factors[0].size != len(self.box[factors[0].axis]):
            return None
        return factors[0].axis


def joined_views(views: Sequence[View], axis: int) -> View | None:
    """The concatenation of views along an axis, if they are neighbours in one leaf, as a weight's shards are."""
    whole, along = views[0], views[0].leaf_axis(axis)
    if along is None or along in whole.flipped:
        return None

    def spanning(span: range) -> View:
        box = (*whole.box[:along], span, *whole.box[along + 1 :])
        axes = (*whole.axes[:axis], (Factor(along, 1, len(span)),), *whole.axes[axis + 1 :])
        return replace(whole, box=box, axes=axes)

    start, stop = whole.box[along].start, whole.box[along].stop
    for view in views[1:]:
        if view != spanning(range(stop, stop + view.shape[axis])):
            return None
        stop += view.shape[axis]
    return spanning(range(start, stop))
