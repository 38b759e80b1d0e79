"""PyTorch's storages, and strided views of them."""

from typing import Any

from fluximport.formats import dtypes
from fluximport.formats.dtypes import DType
from fluximport.formats.reading import Refusal, checked_shape, checked_sizes
from fluximport.formats.torch.pickles.nodes import Global, TorchStorage
from fluximport.tensors import LazyTensor, Strided, unreadable
from fluximport.tensors.shapes import extent
from fluximport.text import format_shape

QUANTIZED = {
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
    "QUInt4x2Storage": "uint8",
    "QUInt2x4Storage": "uint8",
}
_ELEMENTS = {**dtypes.STORAGES, **QUANTIZED, "UntypedStorage": "uint8"}


def _element(kind: str) -> DType:
    return dtypes.named(_ELEMENTS[kind])


def storage_kind(cls: Any) -> str:
    """The name of a storage's class, which PyTorch accepts from any module."""
    if not isinstance(cls, Global):
        raise Refusal("a storage has no class")
    if cls.name not in _ELEMENTS:
        raise Refusal(f"the storage class {cls} is unknown")
    return cls.name


def not_a_storage(identifier: Any) -> Refusal:
    """The refusal of a persistent id that names no storage."""
    if isinstance(identifier, str):
        return Refusal("it was saved with pickle protocol 0, which PyTorch cannot load either")
    return Refusal("its pickle refers to something other than a storage")


def storage_bytes(kind: str, count: Any) -> int:
    return checked_sizes([count], "a storage's length")[0] * _element(kind).itemsize


def view(storage: Any, offset: Any, shape: Any, strides: Any, dtype: DType | None = None) -> LazyTensor:
    """Check a view that counts in elements against its storage, and make it."""
    if not isinstance(storage, TorchStorage):
        raise Refusal("a tensor has no storage")
    dtype = _element(storage.kind) if dtype is None else dtype
    shape, strides = checked_shape(shape), checked_sizes(strides, "a tensor's stride")
    if len(shape) != len(strides):
        raise Refusal(f"a tensor has the shape {format_shape(shape)} but the strides {format_shape(strides)}")
    if type(offset) is not int or not 0 <= offset < 1 << 63:
        raise Refusal("a tensor's offset is not a non-negative 64-bit integer")
    if 0 in shape:
        return Strided.row_major(storage.data, 0, shape, dtype)
    width = dtype.itemsize
    steps = [stride * width if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    if (needed := offset * width + extent(shape, steps, width)) > storage.data.size:
        raise Refusal(
            f"a tensor of shape {format_shape(shape)}, strides {format_shape(strides)} and offset {offset} "
            f"needs {needed} bytes, but its storage has {storage.data.size}"
        )
    return dtypes.stored_view(storage.data, offset * width, shape, steps, dtype, storage.big_endian)


def whole(storage: TorchStorage) -> LazyTensor:
    return view(storage, 0, [storage.data.size // _element(storage.kind).itemsize], [1])


def absent(shape: Any, dtype: Any, cause: str) -> LazyTensor:
    """A tensor that is listed with the shape and the dtype that a pickle declares, but has no values."""
    known = dtypes.from_torch(dtype.name) if isinstance(dtype, Global) else None
    return unreadable(checked_shape(shape), dtypes.BYTE if known is None else known, cause)
