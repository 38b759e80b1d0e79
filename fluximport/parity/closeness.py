"""How far apart two arrays are, and how to line them up first."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fluximport.errors import FluxImportError
from fluximport.parity.recording import Array
from fluximport.tensors import is_floating, widened

_RTOL = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# A masked logit, equal on both sides, must not set the scale for the others.
_MASKED = 1e8


def default_rtol(*dtypes: np.dtype[Any]) -> float:
    """The tolerance of the coarsest dtype. Integers have none."""
    inexact = [dtype for dtype in dtypes if is_floating(dtype) or dtype.kind == "c"]
    return max((_RTOL.get(dtype.name) or 2 * float(ml_dtypes.finfo(dtype).eps) for dtype in inexact), default=0.0)


def rounding_of(*dtypes: np.dtype[Any]) -> float:
    """What the rounding of a single operation stays below."""
    return default_rtol(*dtypes) / 100


def check_tolerances(**tolerances: float | None) -> None:
    for name, value in tolerances.items():
        if value is not None and not 0 <= value < math.inf:
            raise FluxImportError(f"{name} must be a finite number, zero or more, not {value}")


class Error(NamedTuple):
    """The largest difference, and the largest magnitude in the first array. NaN in either array makes it NaN."""

    absolute: float
    scale: float

    @property
    def relative(self) -> float:
        return self.absolute / self.scale if self.scale else self.absolute and self.absolute * math.inf

    @property
    def rank(self) -> float:
        """For choosing the smallest error, which NaN never is."""
        return math.inf if math.isnan(self.absolute) else min(self.relative, 1e300)

    def is_within(self, rtol: float, atol: float = 0.0) -> bool:
        return self.absolute <= atol + rtol * self.scale

    def problem(self, rtol: float, atol: float) -> str:
        return "" if self.is_within(rtol, atol) else "NaN" if math.isnan(self.absolute) else "differs"

    def tolerance(self, rtol: float, atol: float) -> float:
        """The largest relative error that passes."""
        return rtol + (atol / self.scale if self.scale else 0)


def error_between(a: Array, b: Array) -> Error:
    """For arrays of one shape. Infinities agree where they are equal."""
    with np.errstate(all="ignore"):
        x, y = widened(a), widened(b)
        is_equal, size = x == y, np.abs(x)
        absolute = float(np.max(np.abs(x - y), where=~is_equal, initial=0))
        scale = float(np.max(size, where=np.isfinite(size) & ~(is_equal & (size >= _MASKED)), initial=0))
    if a.dtype.kind in "iu" and b.dtype.kind in "iu" and not np.array_equal(a, b):
        absolute = max(absolute, 1.0)  # float64 cannot tell large integers apart
    return Error(absolute, scale)


@dataclass(frozen=True, eq=False)
class Match:
    """Two arrays, with the first rearranged into the shape of the second."""

    a: Array
    b: Array
    error: Error


def is_reordered(match: Match | None) -> bool:
    """Whether the arrays differ, but only in the order of their values."""
    if match is None or not match.error.rank > 0.05:
        return False
    a, b = (np.sort(widened(array), axis=None) for array in (match.a, match.b))
    return error_between(a, b).is_within(default_rtol(match.a.dtype, match.b.dtype))


def line_up(a: Array, b: Array, *, channels_first: bool = False, broadcast: bool = False) -> Match | None:
    """The closest of the usual arrangements, or None if the shapes allow none.

    Shapes cannot decide this, as channels and pixels may be equally many. Values can: a wrong layer does not
    give the right numbers in another order.
    """
    best = None
    for arranged, other in _arrangements(a, b, channels_first, broadcast):
        error = error_between(arranged, other)
        if best is None or error.rank < best.error.rank / 2:
            best = Match(arranged, other, error)
        if best.error.rank < 1e-6:
            break
    return best


def _arrangements(a: Array, b: Array, channels_first: bool, broadcast: bool) -> Iterator[tuple[Array, Array]]:
    views = [a]
    if a.ndim >= 3:
        # Channels last, without a batch too; batch before time; time before heads; and channels first.
        views.insert(0 if channels_first else 1, np.moveaxis(a, 1, -1))
        views += [np.moveaxis(a, 0, -1), a.swapaxes(0, 1)]
        views += [a.swapaxes(1, 2), np.moveaxis(a, -1, 1)] if a.ndim > 3 else []
    elif channels_first:
        views.insert(0, a.T)
    for view in sorted(views, key=lambda view: view.shape != b.shape):
        if view.shape == b.shape or _regroups(view.shape, b.shape):
            yield view.reshape(b.shape), b
    if broadcast and a.size != b.size and min(a.ndim, b.ndim) >= 2:
        # Positions are embedded once for the whole batch on one side only.
        small, large = sorted((a, b), key=np.size)
        if small.shape in (large.shape[1:], (1, *large.shape[1:])):
            yield np.broadcast_to(a, large.shape), np.broadcast_to(b, large.shape)


def _regroups(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether splitting and merging axes turns one shape into the other, as with heads or patches."""
    if math.prod(a) != math.prod(b) or 0 in a:
        return False
    bounds = sorted({*itertools.accumulate(a, operator.mul), *itertools.accumulate(b, operator.mul)})
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(bounds))
