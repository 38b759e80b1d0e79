"""NumPy's arrays and scalars inside a pickle."""

import math
import re
from typing import Any

import ml_dtypes
import numpy as np

from fluximport.formats import dtypes, limits
from fluximport.formats.dtypes import DType
from fluximport.formats.pickles.nodes import Call, Global, as_bytes
from fluximport.formats.reading import Refusal, checked_shape, checked_sizes
from fluximport.tensors import LazyTensor, Storage, unreadable
from fluximport.tensors.shapes import row_major_strides

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_TEXT = re.compile(r"[US][1-9]\d{0,5}")


def rebuild_array(call: Call, file: str) -> Any:
    """A lazy tensor for an array of numbers, a list for one of objects or text, and a scalar's value.

    The result is `call` itself where that is none of these.
    """
    match call.function.name, call.args, call.state:
        case "_reconstruct", _, (*_, _, _, _, list(objects)):
            return objects
        case "_reconstruct", _, (*_, shape, dtype, fortran_order, data):
            return _array(
                data, dtype, checked_shape(shape), fortran_order is True or fortran_order == 1, file
            )
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order, *_), _:
            return _array(data, dtype, checked_shape(shape), order == "F", file)
        case "_frombuffer", (data, dtype, shape, "K", axes), _:
            array = _array(data, dtype, checked_shape(shape), False, file)
            if sorted(checked_sizes(axes, "an array's axis order")) != list(range(len(shape))):
                raise Refusal("an array's axis order is not a permutation")
            return array.transpose(axes) if isinstance(array, LazyTensor) else array
        case "scalar", (dtype, data), _:
            value = _array(data, dtype, (), False, file)
            if isinstance(value, list):
                return value[0]
            return call if value.problem else value.read().item()
    return call


def _array(
    data: Any, pickled_dtype: Any, shape: tuple[int, ...], fortran_order: bool, file: str
) -> LazyTensor | list[Any]:
    dtype, big_endian = _dtype(pickled_dtype)
    if dtype is None:
        return unreadable(shape, dtypes.BYTE, "it is a NumPy array of records, dates or extended floats")
    size = math.prod(shape) * dtype.itemsize
    storage = as_bytes(data, file, size)
    if storage is None or storage.size != size:
        raise Refusal(f"a NumPy array needs {size} bytes, but has {storage.size if storage else 0}")
    if dtype.kind in "US":
        return _strings(storage, dtype, big_endian)
    order = -1 if fortran_order else 1
    strides = row_major_strides(shape[::order], dtype.itemsize)[::order]
    return dtypes.stored_view(storage, 0, shape, strides, dtype, big_endian)


def _dtype(node: Any) -> tuple[DType | None, bool]:
    match node:
        case Call(Global("numpy", "dtype"), (kind, *_), (_, str(order), *_)):
            big_endian = order == ">"
        case _:
            raise Refusal("a NumPy array has no dtype")
    match kind:
        case str() if _NUMERIC.fullmatch(kind) or _TEXT.fullmatch(kind):
            return np.dtype(kind), big_endian
        case Global("ml_dtypes", name) if name in _ML_DTYPES:
            return _ML_DTYPES[name], big_endian
    return None, False


def _strings(storage: Storage, dtype: DType, big_endian: bool) -> list[Any]:
    if storage.size // dtype.itemsize > limits.REPEATS:
        raise Refusal(f"a NumPy array of text passes the limit of {limits.REPEATS} items")
    data = storage.read(0, storage.size)
    items = [data[start : start + dtype.itemsize] for start in range(0, len(data), dtype.itemsize)]
    if dtype.kind == "S":
        return [item.rstrip(b"\0") for item in items]
    return [item.decode("utf-32-be" if big_endian else "utf-32-le", "replace").rstrip("\0") for item in items]


_ML_DTYPES: dict[str, DType] = {
    name: np.dtype(kind)
    for name, kind in vars(ml_dtypes).items()
    if isinstance(kind, type) and issubclass(kind, np.generic)
}
