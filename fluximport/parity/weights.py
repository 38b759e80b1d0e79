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
    rows = []
    for name in dict.fromkeys([*a, *b]):
        error = Error(math.inf, 1)
        if name not in a or name not in b:
            problem = f"only in the {'first' if name in a else 'second'}"
        elif a[name].shape != b[name].shape:
            problem = f"shape {format_shape(a[name].shape)} against {format_shape(b[name].shape)}"
        else:
            error = _error(a[name], b[name])
            problem = error.problem(rtol or 0, atol or 0)
            if rtol is None and atol is None and a[name].dtype != b[name].dtype:
                problem = f"{a[name].dtype} against {b[name].dtype}"
        rows.append(
            Row(name, name, name, error.absolute, error.relative, error.tolerance(rtol or 0, atol or 0), problem)
        )
    return rows


def _error(a: LazyTensor, b: LazyTensor) -> Error:
    slabs = zip(*(tensor.slabs(_SLAB_ELEMENTS * tensor.dtype.itemsize) for tensor in (a, b)), strict=True)
    return Error(*map(float, np.max([error_between(x.read(), y.read()) for x, y in slabs], axis=0)))
