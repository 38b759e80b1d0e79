"""Labels that say what each axis of an array is made of, and how they move along a link.

The label of an axis is a row of factors, slowest first. Each factor is an axis, or part of one, of whatever is being
followed. For a leaf `w` of shape [768, 512]:

    w                          (Factor(axis=0, stride=1, size=768),), (Factor(1, 1, 512),)
    w.reshape(12, 64, 512)     (Factor(0, 64, 12),), (Factor(0, 1, 64),), (Factor(1, 1, 512),)
    ...transpose(1, 0, 2)      (Factor(0, 1, 64),), (Factor(0, 64, 12),), (Factor(1, 1, 512),)
    ...reshape(768, 512)       (Factor(0, 1, 64), Factor(0, 64, 12)), (Factor(1, 1, 512),)
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fluximport.dataflow.graph import Shape
from fluximport.dataflow.links import Link

NO_AXIS = -1
"""The `axis` of a factor that only repeats values, or of which nothing is known."""


class Factor(NamedTuple):
    """An axis, or part of one: the heads of an axis of 12 * 64 features have stride 64 and size 12."""

    axis: int
    stride: int
    size: int


Factors = tuple[Factor, ...]
Labels = tuple[Factors, ...]
"""The factors of each axis of an array."""


def labelled(shape: Shape, names: Mapping[int, int]) -> Labels:
    """Labels with one factor for each axis. `names` has the factor's `axis` for those that are to be followed."""
    return tuple((Factor(names.get(axis, NO_AXIS), 1, size),) for axis, size in enumerate(shape))


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def flat(labels: Iterable[Factors]) -> Factors:
    return tuple(factor for label in labels for factor in label)


def in_leaf_order(factors: Iterable[Factor]) -> Factors:
    return tuple(sorted(factors, key=lambda factor: (factor.axis, -factor.stride)))


def axes_in(factors: Iterable[Factor]) -> list[int]:
    """The `axis` of each factor that has one, and that has more than one entry."""
    return [factor.axis for factor in factors if factor.axis != NO_AXIS and factor.size > 1]


def sole_axis(label: Factors) -> int | None:
    """The axis that a label is made of, if it has just one factor of more than one entry."""
    long = [factor for factor in label if factor.size > 1]
    return long[0].axis if len(long) == 1 and long[0].axis != NO_AXIS else None


def follow(labels: Labels, link: Link) -> Labels:
    """The labels of a link's target, given those of its source."""
    if link.axes is None:
        return _reshaped(flat(labels), link.target_shape)
    result = list(labelled(link.target_shape, {}))
    for axis, place in link.axes.items():
        if link.keeps_whole(axis):
            result[place] = labels[axis]
        elif (factor := _as_one_factor(labels[axis])) is not None:
            # A part of an axis, or a longer version of it, still runs along that axis.
            result[place] = (Factor(factor.axis, factor.stride * link.steps.get(axis, 1), link.size_after(axis)),)
    return tuple(result)


def follow_loosely(labels: Labels, link: Link) -> Labels:
    """`follow`, for a caller that only asks which axes lie where.

    Neighbouring parts of one axis become one factor, whatever their order. A repeat, as in upsampling, lengthens the
    factor before it. Factors of one entry are dropped.
    """
    return tuple(map(_simplified, follow(labels, link)))


def regroup(factors: Sequence[Factor], shape: Sequence[int]) -> list[Factors] | None:
    """The factors of each axis after a reshape, or None if an axis would cut a factor unevenly."""
    if size_of(factors) != math.prod(shape) or 0 in shape:
        return None
    labels = _reshaped(factors, shape)
    return list(labels) if _known_size(flat(labels)) == _known_size(factors) else None


def _known_size(factors: Iterable[Factor]) -> int:
    return size_of(factor for factor in factors if factor.axis != NO_AXIS)


def _reshaped(factors: Sequence[Factor], shape: Sequence[int]) -> Labels:
    """Deal the factors out to the axes of a shape with as many elements."""
    if 0 in shape:
        return labelled(tuple(shape), {})
    waiting = list(reversed(factors))
    labels = [_take(waiting, size) for size in shape]
    if labels:
        labels[-1] += tuple(reversed(waiting))  # These have one entry each.
    return tuple(labels)


def _take(waiting: list[Factor], size: int) -> Factors:
    """Take the factors for an axis of this size from the end of a list."""
    if size == 1:
        return (waiting.pop(),) if waiting and waiting[-1].size == 1 else ()
    taken = []
    while size > 1:
        factor = waiting.pop()
        if size % factor.size == 0:
            taken.append(factor)
            size //= factor.size
        elif factor.size % size == 0:
            inner = factor.size // size
            waiting += [factor._replace(size=inner), Factor(factor.axis, factor.stride * inner, size)]
        else:
            # The axis ends unevenly inside this factor, so nothing is known of it or of the next.
            waiting.append(Factor(NO_AXIS, 1, factor.size * waiting.pop().size))
    return tuple(taken)


def _as_one_factor(label: Factors) -> Factor | None:
    """The label as one factor, if it runs evenly along one axis."""
    long = [factor for factor in label if factor.size > 1]
    if not long:
        return None
    for outer, inner in itertools.pairwise(long):
        if outer.axis != inner.axis or outer.stride != inner.stride * inner.size:
            return None
    return long[-1]._replace(size=size_of(long))


def _simplified(label: Factors) -> Factors:
    result: list[Factor] = []
    for factor in label:
        if result and factor.axis in (result[-1].axis, NO_AXIS):
            result[-1] = Factor(result[-1].axis, 1, result[-1].size * factor.size)
        elif factor.size > 1:
            result.append(Factor(factor.axis, 1, factor.size))
    return tuple(result)
