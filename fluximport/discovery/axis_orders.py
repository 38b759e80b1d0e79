"""The orders in which a source may store a weight's axes, and the parts of those axes.

A model that rotates neighbouring features of 4 heads of 8 divides its 32 outputs as (4, 4, 2). PyTorch may store them
in that order, which assumes nothing, or as (4, 2, 4), which assumes that a 2 and a 4 swap. The keys then need the same
assumption as the queries, and the search pays for it once.
"""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence

from fluximport.dataflow.factors import Factor, Factors, flat, in_leaf_order, regroup, size_of
from fluximport.dataflow.graph import Shape

Assumptions = frozenset[Hashable]
NO_ASSUMPTIONS: Assumptions = frozenset()

_MOST_FACTORS = 5
_MOST_SWAPS = 3


def feature_orders(factors: Factors, features: Shape, head: int = 0) -> Iterator[tuple[Assumptions, Factors]]:
    """The orders that a source may keep features in. `features` is how the model divides them."""
    parts = longer_than_one(flat(regroup(factors, features) or [factors]))
    heads = _spans_of_a_head(parts, head)
    for order in _permutations(len(parts)):
        swaps = _swaps(parts, order)
        if len(swaps) > _MOST_SWAPS:
            continue
        assumptions: set[Hashable] = set(swaps)
        # PyTorch keeps the features of a head together and innermost, however it pairs them for rotation.
        if heads and not any(set(order[-len(span) :]) == span for span in heads):
            assumptions.add(order)
        yield frozenset(assumptions), _with_units([parts[at] for at in order], factors)


def longer_than_one(factors: Iterable[Factor]) -> list[Factor]:
    return [factor for factor in factors if factor.size > 1]


def _permutations(count: int) -> Iterable[tuple[int, ...]]:
    return itertools.permutations(range(count)) if count <= _MOST_FACTORS else [tuple(range(count))]


def _spans_of_a_head(parts: Sequence[Factor], head: int) -> list[set[int]]:
    """The positions of each run of parts that ends an axis and has the size of a head."""
    found = []
    for start, stop in itertools.combinations(range(len(parts) + 1), 2):
        first, last = parts[start], parts[stop - 1]
        if size_of(parts[start:stop]) == head and last.stride == 1 and first.axis == last.axis:
            found.append(set(range(start, stop)))
    return found


def _swaps(parts: Sequence[Factor], order: Sequence[int]) -> list[tuple[int, int]]:
    """The sizes of each two blocks that an order reverses. Parts that stay side by side are one block."""
    blocks: list[list[int]] = []
    for position in order:
        if blocks and position == blocks[-1][-1] + 1:
            blocks[-1].append(position)
        else:
            blocks.append([position])
    swaps = []
    for earlier, later in itertools.combinations(blocks, 2):
        if earlier[0] > later[0]:
            swaps.append((size_of(parts[at] for at in later), size_of(parts[at] for at in earlier)))
    return swaps


def orders_for_shape(factors: Factors, shape: Shape, *, is_transposed: bool) -> Iterator[tuple[Assumptions, Factors]]:
    """The orders of a weight's axes that give a source's shape, for a weight whose use says nothing of them.

    With `is_transposed`, the likeliest order of two axes is the reverse of the weight's.
    """
    axes = longer_than_one(factors)
    if is_transposed and len(axes) == 2:
        axes.reverse()
    for rank, order in enumerate(_fitting_orders(axes, shape)):
        assumptions = frozenset({("axes", *map(axes.index, order))}) if rank else NO_ASSUMPTIONS
        yield assumptions, _with_units_in_place(order, factors, shape)


def _fitting_orders(axes: Sequence[Factor], shape: Shape) -> list[Factors]:
    """The orders that are the shape, or else that merge into it, or else the given one if it splits into it."""
    orders = [tuple(axes[at] for at in order) for order in _permutations(len(axes))]
    sizes = [size for size in shape if size > 1]
    if exact := [order for order in orders if [factor.size for factor in order] == sizes]:
        return exact
    if merged := [order for order in orders if leading_sizes(sizes) <= leading_sizes(f.size for f in order)]:
        return merged
    return orders[:1] if regroup(orders[0], shape) else []


def leading_sizes(sizes: Iterable[int]) -> set[int]:
    """The size of each run of leading axes, the empty run included."""
    return set(itertools.accumulate(sizes, operator.mul, initial=1))


def _with_units(order: list[Factor], factors: Factors) -> Factors:
    """Put back the axes of size one. No values can place them, so a single head goes before its features."""
    for unit in (factor for factor in factors if factor.size == 1):
        axes = [factor.axis for factor in longer_than_one(order)]
        following = min((axis for axis in axes if axis > unit.axis), default=max(axes, default=None))
        position = next((at for at, factor in enumerate(order) if factor.axis == following), len(order))
        order.insert(position, unit)
    return tuple(order)


def _with_units_in_place(order: Factors, factors: Factors, shape: Shape) -> Factors:
    """Put back the axes of size one where the source has its own, if it has as many."""
    if order == in_leaf_order(order):
        return factors
    units, rest = [factor for factor in factors if factor.size == 1], list(order)
    if len(shape) != len(factors) or shape.count(1) != len(units):
        return _with_units(rest, factors)
    return tuple(units.pop(0) if size == 1 else rest.pop(0) for size in shape)
