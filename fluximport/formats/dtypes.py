"""How each container spells its dtypes, and the ones that need more than a view."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import LazyTensor, Storage, Strided, computed

DType = np.dtype[Any]

BYTE: DType = np.dtype(np.uint8)
FLOAT4 = "float4_e2m1fn"
TORCH_FLOAT4 = "float4_e2m1fn_x2"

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

TORCH_NAMES = tuple(name for name, _, _ in _TABLE)
STORAGES = {storage: name for name, storage, _ in _TABLE if storage}
SAFETENSORS = {code: name for name, _, code in _TABLE if code} | {"F4": FLOAT4}

_NUMPY = {name: np.dtype(name) for name in TORCH_NAMES if not name.startswith(("bfloat", "float8", "complex32"))}
_STAND_IN_BYTES = {"bfloat16": 2, "complex32": 4}
_names_only = ContextVar("names_only", default=False)


@contextmanager
def names_only() -> Iterator[None]:
    """For listing only: the types of ml_dtypes become stand-ins that have a name and a size.

    Importing ml_dtypes can take longer than everything else that `fluximport inspect` does.
    """
    token = _names_only.set(True)
    try:
        yield
    finally:
        _names_only.reset(token)


def named(name: str) -> DType:
    """The dtype of a name that is known to be in NumPy or ml_dtypes."""
    if name in _NUMPY:
        return _NUMPY[name]
    if _names_only.get():
        return np.dtype([(name, f"V{_STAND_IN_BYTES.get(name, 1)}")])
    return from_ml_dtypes()[name]


@lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """The name of a dtype, or of the stand-in for one that NumPy lacks."""
    return dtype.names[0] if dtype.names else dtype.name


def from_torch(name: str) -> DType | None:
    # Older releases of ml_dtypes lack complex32.
    is_known = name in TORCH_NAMES and (name != "complex32" or name in from_ml_dtypes())
    return named(name) if is_known else None


@cache
def from_ml_dtypes() -> dict[str, DType]:
    import ml_dtypes

    kinds = {name: kind for name, kind in vars(ml_dtypes).items() if isinstance(kind, type)}
    return {name: np.dtype(kind) for name, kind in kinds.items() if issubclass(kind, np.generic)}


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
    dtype = named(FLOAT4)
    return computed(lambda data: unpack_bits(data, 4).reshape(shape).view(dtype), [pairs], shape, dtype)
