"""Checking that two tensors which stand for one parameter hold the same values."""

import numpy as np

from fluximport.tensors import Copier, LazyTensor
from fluximport.tensors.casts import common_dtype

_SLAB_BYTES = 32 << 20


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Compare a part at a time. Views of the same bytes are not read at all."""
    if first.identity == second.identity:
        return True
    dtype = common_dtype({first.dtype, second.dtype})
    if first.shape != second.shape or dtype is None:
        return False
    tensors = [first.astype(dtype), second.astype(dtype)]
    with Copier(tensors) as copier:
        pairs = zip(*(copier.slabs(tensor, _SLAB_BYTES) for tensor in tensors), strict=True)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
