"""Comparing two activations token by token, whatever the order of their tokens and the layout of their features."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fluximport.dataflow.factors import Factors, flat, regroup, size_of
from fluximport.discovery.segments import Segment, indices_of, place_columns, place_parts
from fluximport.parity.recording import Array

_MOST_ROWS = 192
_ROWS_TO_PLACE_COLUMNS = 4


class Rows:
    """A matrix with a row for each token or pixel. Rows of zeros, as from padding or routing, are no evidence."""

    def __init__(self, array: Array) -> None:
        sizes = np.abs(array)
        sums = sizes.sum(1)
        self.kept = np.flatnonzero(sums)
        self.values = array if len(self.kept) == len(array) else array[self.kept]
        self.summary = np.stack([sums, sizes.max(1)], 1)[self.kept]
        self.is_usable = bool(len(self.kept)) and bool(np.isfinite(self.summary).all())

    @cached_property
    def sorted(self) -> Array:
        return np.sort(self.values, axis=1)


@dataclass(frozen=True, eq=False)
class RowMatch:
    """Which rows of a JAX value are which of PyTorch's, and how PyTorch orders the features."""

    rows: Array
    expected: Array
    inputs: Factors
    error: float
    segments: tuple[Segment, ...] = ()
    columns: Array | None = None
    """The features that PyTorch has too, if JAX pads them. `inputs` then has PyTorch's sizes."""
    padded_length: int = 0
    """Set if JAX pads each part of one axis, such as each head, to this length. `inputs` then keeps JAX's size."""

    def error_of(self, array: Array) -> float:
        array = array[self.rows]
        return row_error(array if self.columns is None else array[:, self.columns], self.expected)


def row_error(ours: Array, theirs: Array) -> float:
    """The root mean square of the rows' relative errors, so that one large token does not hide the others."""
    lengths = np.einsum("ij,ij->i", theirs, theirs, dtype=np.float64)
    difference = ours - theirs
    errors = np.einsum("ij,ij->i", difference, difference, dtype=np.float64)
    floor = 0.01 * float(lengths.mean()) or 1.0
    error = math.sqrt(float((errors / np.maximum(lengths, floor)).mean()))
    return error if math.isfinite(error) else math.inf


def may_match(ours: Rows, theirs: Rows, tolerance: float) -> bool:
    small, large = sorted((ours, theirs), key=lambda rows: len(rows.kept))
    last = small.summary[-1]
    return bool((np.abs(large.summary - last) <= 10 * tolerance * last).all(1).any())


def match_rows(
    ours: Rows, theirs: Rows, inputs: Factors, tolerance: float, *, reorder: bool, parts: Sequence[int] = ()
) -> RowMatch | None:
    """Find each row of the shorter matrix in the longer. With `reorder`, the features may be in another order.

    `parts` are the sizes of the values that ours is a concatenation of.
    """
    a, b = _pairs(ours.values, theirs.values, tolerance)
    if (error := row_error(ours.values[a], theirs.values[b])) <= tolerance:
        return RowMatch(ours.kept[a], theirs.values[b], inputs, error)
    if not reorder:
        return None
    a, b = _pairs(ours.sorted, theirs.sorted, tolerance)
    if row_error(ours.sorted[a], theirs.sorted[b]) > tolerance:
        return None
    some, wanted = ours.values[a[-4:]], theirs.values[b[-4:]]
    for sizes, order, factors in _orders(inputs):
        moved = some.reshape(-1, *sizes).transpose(0, *(axis + 1 for axis in order)).reshape(wanted.shape)
        if row_error(moved, wanted) <= 3 * tolerance:
            expected = theirs.values[b].reshape(-1, *(sizes[axis] for axis in order))
            expected = expected.transpose(0, *(np.argsort(order) + 1)).reshape(len(b), -1)
            if (error := row_error(ours.values[a], expected)) <= tolerance:
                return RowMatch(ours.kept[a], expected, factors, error)
    if len(inputs) == 1:
        for segments in _listed_orders(ours.values[a], theirs.values[b], parts):
            expected = theirs.values[b][:, indices_of(segments)]
            if (error := row_error(ours.values[a], expected)) <= tolerance:
                return RowMatch(ours.kept[a], expected, inputs, error, segments)
    return None


def _listed_orders(ours: Array, theirs: Array, parts: Sequence[int]) -> Iterator[tuple[Segment, ...]]:
    """Whole parts come first, since they also place the features that this input leaves at zero."""
    if parts:
        yield place_parts(ours, theirs, parts)
    # Among the features of a row or two, nearly any value has a close one by chance.
    if len(ours) >= _ROWS_TO_PLACE_COLUMNS and (segments := place_columns(ours, theirs)):
        yield segments


def _pairs(ours: Array, theirs: Array, tolerance: float) -> tuple[Array, Array]:
    count = min(len(ours), len(theirs))
    some = np.arange(count) if count <= _MOST_ROWS else np.linspace(0, count - 1, _MOST_ROWS).astype(int)
    if len(ours) == len(theirs) and row_error(ours[some], theirs[some]) <= tolerance:
        return some, some
    small, large = (ours, theirs) if len(ours) <= len(theirs) else (theirs, ours)
    large = large.astype(np.float64)
    nearest = (np.einsum("ij,ij->i", large, large) - 2 * small[some] @ large.T).argmin(1)
    return (some, nearest) if small is ours else (nearest, some)


def _orders(inputs: Factors) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], Factors]]:
    """Each way to write the features as a product of sizes and to transpose those, the plainest first."""
    count = size_of(inputs)
    divisors = [size for size in range(2, count) if count % size == 0]
    shapes = [tuple(factor.size for factor in inputs if factor.size > 1), *((a, count // a) for a in divisors)]
    shapes += [(a, b, count // (a * b)) for a in divisors for b in divisors if count % (a * b) == 0 and a * b < count]
    for sizes in dict.fromkeys(shapes):
        if 1 < len(sizes) < 5 and (groups := regroup(inputs, sizes)):
            for order in itertools.islice(itertools.permutations(range(len(sizes))), 1, None):
                yield sizes, order, flat(groups[axis] for axis in order)
