"""Comparing two sets of weights, tensor by tensor, a slab at a time."""

import math
from collections.abc import Mapping

import numpy as np

from fluximport.errors import FluxImportError
from fluximport.parity.closeness import Error, check_tolerances, error_between
from fluximport.parity.row import Row
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape, listing

_SLAB_ELEMENTS = 1 << 21


def compare_checkpoints(
    a: Mapping[str, LazyTensor], b: Mapping[str, LazyTensor], *, rtol: float | None = None, atol: float | None = None
) -> list[Row]:
    """A row for each name in either. Without a tolerance, values and dtypes must be equal."""
    check_tolerances(rtol=rtol, atol=atol)
    if a.keys().isdisjoint(b):
        raise FluxImportError(
            f"the checkpoints share no name. The first has {listing(list(a), 4) or 'no tensors'}; "
            f"the second has {listing(list(b), 4) or 'no tensors'}."
        )
    return [_row(name, a.get(name), b.get(name), rtol, atol) for name in dict.fromkeys([*a, *b])]


def _row(name: str, a: LazyTensor | None, b: LazyTensor | None, rtol: float | None, atol: float | None) -> Row:
    error, tolerances = Error(math.inf, 1), (rtol or 0, atol or 0)
    if a is None or b is None:
        problem = f"only in the {'second' if a is None else 'first'}"
    elif a.shape != b.shape:
        problem = f"shape {format_shape(a.shape)} against {format_shape(b.shape)}"
    else:
        error = _error(a, b)
        problem = error.problem(*tolerances)
        if rtol is None and atol is None and a.dtype != b.dtype:
            problem = f"{a.dtype} against {b.dtype}"
    return Row(name, name, name, error.absolute, error.relative, error.tolerance(*tolerances), problem)


def _error(a: LazyTensor, b: LazyTensor) -> Error:
    slabs = zip(*(tensor.slabs(_SLAB_ELEMENTS * tensor.dtype.itemsize) for tensor in (a, b)), strict=True)
    return Error(*map(float, np.max([error_between(x.read(), y.read()) for x, y in slabs], axis=0)))
