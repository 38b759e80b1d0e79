"""Casts that refuse to overflow."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.text import printable


def _finfo(dtype: np.dtype[Any]) -> Any:
    # Importing ml_dtypes takes longer than listing a checkpoint does.
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


@cache
def is_floating(dtype: np.dtype[Any]) -> bool:
    """True for real floating types, those of ml_dtypes included."""
    if dtype.kind in "biucOSU":
        return False
    try:
        _finfo(dtype)
    except ValueError:
        return False
    return True


@cache
def is_lossless(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if source.newbyteorder("=") == target:
        return True
    if is_floating(source) and is_floating(target):
        narrow, wide = _finfo(source.newbyteorder("=")), _finfo(target)
        return bool(wide.nmant >= narrow.nmant and wide.nexp >= narrow.nexp and wide.bits > narrow.bits)
    return source.kind in "biu" and target.kind in "biu" and bool(np.can_cast(source, target))


def widest_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(widest_dtype(array.dtype))


def common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any] | None:
    """The narrowest of `dtypes`, or float32, that holds all of them exactly."""
    for candidate in (*dtypes, np.dtype(np.float32)):
        if all(is_lossless(dtype, candidate) for dtype in dtypes):
            return candidate
    return None


def checked_cast(values: Any, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """`values` as a row-major array of `dtype`, copied only if need be."""
    array = np.asarray(values)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    out = np.empty(array.shape, dtype)
    cast_into(out, array, name)
    return out


def cast_into(out: NDArray[Any], values: NDArray[Any], name: str) -> None:
    """Assign `values` to `out`, and raise an error about `name` if one of them does not fit."""
    drops_imaginary = values.dtype.kind == "c" and out.dtype.kind != "c"
    source = values.real if drops_imaginary else values
    with np.errstate(all="ignore"):
        np.copyto(out, source, casting="unsafe")
        lost = None if not out.size or is_lossless(source.dtype, out.dtype) else _overflowed(out, source)
    if drops_imaginary:
        lost = np.asarray((values.imag != 0) | (False if lost is None else lost))
    if lost is not None and lost.any():
        raise RuleError(
            f"{printable(name)} holds {values[lost][0]}, which overflows in a cast from {values.dtype.name} "
            f"to {out.dtype.name}, or has no value there. "
            "Keep a wider dtype for it (64-bit types need jax_enable_x64), or skip it."
        )


def _overflowed(out: NDArray[Any], values: NDArray[Any]) -> NDArray[np.bool_] | None:
    """A mask of the values that did not survive, or None where it is cheap to see that all did."""
    if out.dtype.kind == "c":
        return np.asarray(np.isfinite(values) & ~np.isfinite(out))
    if not is_floating(out.dtype):
        # A float just past the largest integer can saturate, and then compare equal once it is cast back.
        beyond = out.dtype.kind in "iu" and is_floating(values.dtype) and widened(values) >= np.iinfo(out.dtype).max + 1
        return np.asarray((out.astype(values.dtype) != values) | ((out < 0) != (values < 0)) | beyond)
    if out.itemsize == 2 and _is_finite_half(out):
        return None
    limits = _finfo(out.dtype)
    wide = values if values.dtype.kind in "iuf" and values.itemsize >= 4 else values.astype(np.float32)
    if float(limits.min) <= float(wide.min()) and float(wide.max()) <= float(limits.max):
        return None
    lost = (np.isnan(wide) != np.isnan(out)) | (np.isinf(wide) != np.isinf(out))
    if limits.bits < 8:
        # These have neither infinity nor NaN, and saturate. Half a step past the largest value would round up.
        half_step = 2.0 ** (math.floor(math.log2(float(limits.max))) - limits.nmant - 1)
        lost |= np.abs(widened(wide)) >= float(limits.max) + half_step
    return np.asarray(lost)


def _is_finite_half(values: NDArray[Any]) -> bool:
    """`isfinite(values).all()` for 16-bit floats, through NumPy's vectorised integer loops."""
    infinity = int(np.array(np.inf, values.dtype).view(np.uint16))
    return bool(values.view(np.int16).max() < infinity and values.view(np.uint16).max() < 0x8000 | infinity)
