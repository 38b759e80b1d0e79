"""Rearranged parts of a leaf, described by a box and by factors of its axes, so that no index array is needed.

For a leaf `w` of shape [4, 768, 512], `w[2].reshape(12, 64, 512).transpose(2, 0, 1)` is this view:

    box     range(2, 3), range(768), range(512)
    axes    (Factor(axis=2, stride=1, size=512),), (Factor(1, 64, 12),), (Factor(1, 1, 64),)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.dataflow.factors import NO_AXIS, Factor, Labels, flat, follow, in_leaf_order, regroup, size_of
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.links import Link

Array = NDArray[Any]


def inside(array: Array, box: Sequence[range]) -> Array:
    return np.asarray(array[tuple(slice(span.start, span.stop) for span in box)])


@dataclass(frozen=True)
class LeafView:
    """A box of a leaf, rearranged."""

    leaf: int
    box: tuple[range, ...]
    axes: Labels
    flipped: frozenset[int] = frozenset()
    """The leaf's axes that the view has in reverse."""
    scans: tuple[tuple[int, int], ...] = ()
    """Each axis of the leaf that a scan runs along, with the number of that scan."""

    @classmethod
    def whole(cls, leaf: int, shape: Shape) -> "LeafView":
        return cls(leaf, tuple(map(range, shape)), tuple((Factor(axis, 1, size),) for axis, size in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    def leaf_axis(self, axis: int) -> int | None:
        """The axis of the leaf, if this axis of the view is all of it and no more."""
        factors = [factor for factor in self.axes[axis] if factor.size > 1] or self.axes[axis]
        if len(factors) != 1 or factors[0].axis == NO_AXIS or factors[0].size != len(self.box[factors[0].axis]):
            return None
        return factors[0].axis

    def after(self, link: Link) -> "LeafView | None":
        """The target of a link that only moves elements, or None if no box of the leaf describes that."""
        if link.axes is None:
            axes = regroup(flat(self.axes), link.target_shape)
            return None if axes is None else replace(self, axes=tuple(axes))
        if link.steps:
            return None
        box, flipped = list(self.box), self.flipped
        for axis, size in enumerate(link.source_shape):
            is_cut = link.size_after(axis) < size
            if not is_cut and axis not in link.flipped:
                continue
            along = self.leaf_axis(axis)
            if along is None or (is_cut and along in flipped):
                return None
            if is_cut:
                start = -link.shifts.get(axis, 0)
                box[along] = box[along][start : start + link.size_after(axis)]
            else:
                flipped ^= {along}
        return replace(self, box=tuple(box), axes=follow(self.axes, link), flipped=flipped)

    def in_scan(self, along: int | None, scan: int) -> "LeafView | None":
        """This view as an entry of a scan along an axis of the leaf. With no such axis, there is no view."""
        return None if along is None else replace(self, scans=(*self.scans, (along, scan)))

    def of(self, array: Array, box: Sequence[range]) -> Array:
        """This view's values, from those of a box of the leaf that holds it."""
        ours = [range(own.start - held.start, own.stop - held.start) for own, held in zip(self.box, box, strict=True)]
        array = np.flip(inside(array, ours), tuple(self.flipped))
        factors = [factor for factor in flat(self.axes) if factor.size > 1]
        from_leaf = [factor for factor in factors if factor.axis != NO_AXIS]
        stored = in_leaf_order(from_leaf)
        array = np.reshape(array, [factor.size for factor in stored]).transpose(list(map(stored.index, from_leaf)))
        if len(from_leaf) < len(factors):
            array = _repeated(array, factors)
        return array.reshape(self.shape)


def _repeated(array: Array, factors: Sequence[Factor]) -> Array:
    """An array with an axis for each factor, from one that lacks those which only repeat values."""
    added = tuple(place for place, factor in enumerate(factors) if factor.axis == NO_AXIS)
    return np.broadcast_to(np.expand_dims(array, added), [factor.size for factor in factors])


def joined_views(views: Sequence[LeafView], axis: int) -> LeafView | None:
    """The concatenation of views along an axis, if they are neighbours in one leaf, as a weight's shards are."""
    first, along = views[0], views[0].leaf_axis(axis)
    if along is None or along in first.flipped:
        return None

    def spanning(span: range) -> LeafView:
        box = (*first.box[:along], span, *first.box[along + 1 :])
        axes = (*first.axes[:axis], (Factor(along, 1, len(span)),), *first.axes[axis + 1 :])
        return replace(first, box=box, axes=axes)

    start, stop = first.box[along].start, first.box[along].stop
    for view in views[1:]:
        if view != spanning(range(stop, stop + view.shape[axis])):
            return None
        stop += view.shape[axis]
    return spanning(range(start, stop))
