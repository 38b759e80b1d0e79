"""How each container spells its dtypes, and the ones that need more than a view."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import LazyTensor, Storage, Strided, computed

DType = np.dtype[Any]

BYTE: DType = np.dtype(np.uint8)
FLOAT4: DType = np.dtype(ml_dtypes.float4_e2m1fn)

# Name in PyTorch and NumPy, PyTorch's typed storage, safetensors' code.
_TABLE = [
    ("bool", "BoolStorage", "BOOL"),
    ("uint8", "ByteStorage", "U8"),
    ("int8", "CharStorage", "I8"),
    ("uint16", None, "U16"),
    ("int16", "ShortStorage", "I16"),
    ("uint32", None, "U32"),
    ("int32", "IntStorage", "I32"),
    ("uint64", None, "U64"),
    ("int64", "LongStorage", "I64"),
    ("float16", "HalfStorage", "F16"),
    ("bfloat16", "BFloat16Storage", "BF16"),
    ("float32", "FloatStorage", "F32"),
    ("float64", "DoubleStorage", "F64"),
    ("complex32", None, None),
    ("complex64", "ComplexFloatStorage", "C64"),
    ("complex128", "ComplexDoubleStorage", None),
    ("float8_e4m3fn", None, "F8_E4M3"),
    ("float8_e4m3fnuz", None, "F8_E4M3FNUZ"),
    ("float8_e5m2", None, "F8_E5M2"),
    ("float8_e5m2fnuz", None, "F8_E5M2FNUZ"),
    ("float8_e8m0fnu", None, "F8_E8M0"),
]

# Older releases of ml_dtypes lack complex32.
TORCH: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name, _, _ in _TABLE
    if hasattr(np, name) or hasattr(ml_dtypes, name)
}
TORCH_FLOAT4 = "float4_e2m1fn_x2"
STORAGES: dict[str, DType] = {storage: TORCH[name] for name, storage, _ in _TABLE if storage}
SAFETENSORS: dict[str, DType] = {code: TORCH[name] for name, _, code in _TABLE if code} | {"F4": FLOAT4}


def stored_view(
    storage: Storage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: DType,
    big_endian: bool,
) -> LazyTensor:
    """A view of bytes in either order. `offset` and `strides` count bytes."""
    if not big_endian or dtype.itemsize == 1:
        return Strided(storage, offset, shape, strides, dtype)
    if dtype.type.__module__ == "numpy":
        return Strided(storage, offset, shape, strides, dtype.newbyteorder(">"))
    # The wider types of ml_dtypes have no byte order, and are all made of 16-bit parts.
    parts = Strided(storage, offset, (*shape, dtype.itemsize // 2), (*strides, 2), ">u2")
    return computed(lambda bits: bits.view(dtype)[..., 0], [parts], shape, dtype)


def unpack_bits(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Split each byte into values of `bits` bits, lowest first, along a new last axis."""
    return (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)


def unpack_float4(pairs: LazyTensor, shape: Sequence[int] | None = None) -> LazyTensor:
    """Bytes of two 4-bit floats as one value each. By default the last axis doubles."""
    if shape is None:
        shape = (*pairs.shape[:-1], 2 * pairs.shape[-1]) if pairs.shape else (2,)
    return computed(lambda data: unpack_bits(data, 4).reshape(shape).view(FLOAT4), [pairs], shape, FLOAT4)
