"""Casts that refuse to overflow."""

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


def widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any] | None:
    """The narrowest of `dtypes`, or float32, that holds all of them exactly."""
    for candidate in (*dtypes, np.dtype(np.float32)):
        if all(is_lossless(dtype, candidate) for dtype in dtypes):
            return candidate
    return None


def cast_into(out: NDArray[Any], values: NDArray[Any], name: str) -> None:
    """Assign `values` to `out`, and raise an error about `name` if one of them does not fit."""
    with np.errstate(all="ignore"):
        np.copyto(out, values, casting="unsafe")
        if is_lossless(values.dtype, out.dtype):
            return
        lost = _overflowed(out, values)
    if lost is not None and lost.any():
        raise RuleError(
            f"{printable(name)} holds {values[lost][0]}, which overflows in a cast from {values.dtype.name} "
            f"to {out.dtype.name}. Keep a wider dtype for it (64-bit types need jax_enable_x64), or skip it."
        )


def _overflowed(out: NDArray[Any], values: NDArray[Any]) -> NDArray[np.bool_] | None:
    """A mask of the values that did not survive, or None where it is cheap to see that all did."""
    if out.dtype.kind == "c":
        return np.asarray(np.isfinite(values) & ~np.isfinite(out))
    if not is_floating(out.dtype):
        return np.asarray((out.astype(values.dtype) != values) | ((out < 0) != (values < 0)))
    if out.itemsize == 2 and _is_finite_half(out):
        return None
    largest = float(_finfo(out.dtype).max)
    wide = values if values.dtype.kind in "iuf" and values.itemsize >= 4 else values.astype(np.float32)
    if -largest <= float(wide.min()) and float(wide.max()) <= largest:
        return None
    # Some narrow types have no infinity: they overflow to NaN, or saturate.
    too_large = np.isfinite(wide) & (~np.isfinite(out) | (np.abs(wide) / 2 > largest))
    return np.asarray(too_large | (np.isinf(wide) & ~np.isinf(out)))


def _is_finite_half(values: NDArray[Any]) -> bool:
    """`isfinite(values).all()` for 16-bit floats, through NumPy's vectorised integer loops."""
    infinity = int(np.array(np.inf, values.dtype).view(np.uint16))
    return bool(values.view(np.int16).max() < infinity and values.view(np.uint16).max() < 0x8000 | infinity)
