"""Quantized tensors, read as float32."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.formats import dtypes
from fluximport.formats.reading import Refusal, checked_shape, checked_sizes
from fluximport.formats.torch.pickles import views
from fluximport.formats.torch.pickles.nodes import TorchStorage
from fluximport.tensors import LazyTensor, computed, unreadable
from fluximport.tensors.shapes import is_row_major

Array = NDArray[Any]
_PACKED_BITS = {"QUInt4x2Storage": 4, "QUInt2x4Storage": 2}


def integers(storage: Any, offset: Any, shape: Any, strides: Any) -> LazyTensor:
    """The stored integers, one for each element."""
    if not isinstance(storage, TorchStorage) or storage.kind not in views.QUANTIZED:
        raise Refusal("a quantized tensor has no quantized storage")
    if (bits := _PACKED_BITS.get(storage.kind)) is None:
        return views.view(storage, offset, shape, strides)
    shape, strides = checked_shape(shape), checked_sizes(strides, "a tensor's stride")
    if offset != 0 or len(shape) != len(strides) or not is_row_major(shape, strides, 1):
        return unreadable(shape, dtypes.BYTE, f"it is a strided view of packed {bits}-bit integers")
    count = math.prod(shape)
    packed = views.view(storage, 0, [-(-count * bits // 8)], [1])
    return computed(
        lambda data: dtypes.unpack_bits(data, bits).ravel()[:count].reshape(shape), [packed], shape, np.uint8
    )


def dequantize(stored: LazyTensor, scales: LazyTensor, zero_points: LazyTensor, axis: Any) -> LazyTensor:
    """`(stored - zero_points) * scales`, along `axis`, or for the whole tensor if that is None."""
    layout = [1] * stored.ndim
    if axis is not None:
        if type(axis) is not int or not 0 <= axis < stored.ndim:
            raise Refusal("a quantized tensor's axis is out of range")
        layout[axis] = stored.shape[axis]
    for part in (scales, zero_points):
        if part.size != math.prod(layout) or part.dtype.name not in ("float32", "float64", "int32", "int64"):
            raise Refusal("a quantized tensor's scales or zero points do not fit it")

    def restore(values: Array, scale: Array, zero_point: Array) -> Array:
        # PyTorch's order of rounding, so that the result is its own to the bit.
        with np.errstate(all="ignore"):
            shifted = values.astype(np.float32) - zero_point.reshape(layout).astype(np.float32)
            factor = scale.astype(np.float32) if axis is None else scale
            return np.asarray(shifted * factor.reshape(layout), np.float32)

    return computed(restore, [stored, scales, zero_points], stored.shape, np.float32)
