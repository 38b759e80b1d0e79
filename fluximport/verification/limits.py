"""How far apart two outputs are, and how far they may be. Nothing changes these limits."""

import math

import numpy as np

from fluximport.parity.recording import Array
from fluximport.tensors import is_floating

LIMIT = 1e-4
"""The largest relative error of a right port. Rounding in float32 leaves about a tenth of it in a deep model."""

LIMIT_WITH_ROUNDED_CONSTANTS = 3e-3
"""The same where a model holds a constant that was rounded to 16 bits before it ran, which no widening can undo.

For the JAX model's constants, an error above `LIMIT` must also be no more than their rounding can cause.
"""

LIMIT_WITH_OTHER_SETTINGS = 2e-5
"""The same where the programs state different settings, so that anything above rounding is their effect."""

# A row or a column is judged alone if it has this many elements, against at least this share of the whole's size.
_SHORTEST_LINE = 16
_SMALLEST_SHARE = 0.1
# Masks are filled with -1e4 or less. Below -1e8 it no longer matters which fill each side chose.
_SMALLEST_FILL = 9e3
_ANY_FILL = -1e8


def is_inexact(array: Array) -> bool:
    return is_floating(array.dtype) or array.dtype.kind == "c"


def relative_error(ours: Array, theirs: Array) -> float:
    """The error of an array, relative to PyTorch's of the same shape. It is infinite if either holds a NaN.

    It is the largest of three, so that a fault in one token or one class does not drown in all the others:
    the norm of the difference over the norm of `theirs`, the same for each row and each column, and the largest
    difference over the largest element.
    """
    if not theirs.size:
        return 0.0
    dtype = np.result_type(np.float32, *(array.dtype for array in (ours, theirs) if array.dtype.itemsize > 2))
    width = next((size for size in theirs.shape[::-1] if size > 1), 1)
    ours, theirs = (array.astype(dtype, copy=False).reshape(-1, width) for array in (ours, theirs))
    with np.errstate(all="ignore"):
        differences, sizes = np.abs(ours - theirs), np.abs(theirs)
        # Masked entries must be masked on both sides, and must not set the scale for the others.
        is_masked = (ours == theirs) & (sizes > _SMALLEST_FILL)
        is_masked |= (ours.real < _ANY_FILL) & (theirs.real < _ANY_FILL)
        if not is_masked.all():
            differences[is_masked] = sizes[is_masked] = 0
    largest_difference, largest = float(differences.max()), float(sizes.max())
    if largest_difference == 0:
        return 0.0
    if not math.isfinite(largest_difference) or largest == 0:
        return math.inf
    return max(largest_difference / largest, _error_of_norms(differences / largest, sizes / largest))


def _error_of_norms(differences: Array, sizes: Array) -> float:
    """The worst ratio of root mean squares, among the whole matrix and its rows and columns."""
    with np.errstate(over="ignore"):
        differences, sizes = np.square(differences), np.square(sizes)
    whole = sizes.mean(dtype=np.float64)
    ratios = [differences.mean(dtype=np.float64) / whole]
    for axis in (0, 1):
        if sizes.shape[axis] >= _SHORTEST_LINE:
            scales = np.maximum(sizes.mean(axis), whole * _SMALLEST_SHARE**2)
            ratios.append((differences.mean(axis) / scales).max())
    return math.sqrt(max(ratios))
