"""NumPy's arrays and scalars inside a pickle."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluximport.formats import dtypes
from fluximport.formats.dtypes import DType
from fluximport.formats.reading import Reading, Refusal, checked_shape, checked_sizes
from fluximport.formats.torch.pickles.nodes import Global, PickledCall, as_bytes
from fluximport.tensors import Storage, unreadable
from fluximport.tensors.shapes import row_major_strides

_OBJECT_BYTES = 256
_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_TEXT = re.compile(r"[US][1-9]\d{0,5}")


def rebuild_array(call: PickledCall, file: str, reading: Reading) -> Any:
    """A lazy tensor for an array of numbers, a list for one of objects or text, and a scalar's value.

    The result is `call` itself where that is none of these.
    """
    axes: Sequence[int]
    match call.function.name, call.args, call.state:
        case "_reconstruct", _, (*_, _, _, _, list(objects)):
            return objects
        case "_reconstruct", _, (*_, shape, dtype, is_fortran, data):
            axes = _stored_axes(shape, is_column_major=is_fortran == 1)
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order, *_), _:
            axes = _stored_axes(shape, is_column_major=order == "F")
        case "_frombuffer", (data, dtype, shape, "K", order), _:
            axes = checked_sizes(order, "an array's axis order")
            if sorted(axes) != list(range(len(checked_shape(shape)))):
                raise Refusal("an array's axis order is not a permutation")
            # This form alone gives the shape in the order that it is stored.
            shape = [shape[axis] for axis in axes]
        case "scalar", (dtype, data), _:
            return _scalar(call, data, dtype, file, reading)
        case _:
            return call
    element, big_endian = _dtype(dtype)
    if element is None:
        return unreadable(shape, dtypes.BYTE, "it is a NumPy array of records, dates or extended floats")
    storage = _data(data, math.prod(shape) * element.itemsize, file)
    if element.kind in "US":
        return _strings(storage, element, big_endian, reading)
    stored = row_major_strides(tuple(shape[axes.index(n)] for n in range(len(shape))), element.itemsize)
    return dtypes.stored_view(storage, 0, shape, [stored[axis] for axis in axes], element, big_endian)


def _stored_axes(shape: Any, *, is_column_major: bool) -> range:
    """For each of an array's axes, its place in the order in which they are stored."""
    axes = range(len(checked_shape(shape)))
    return axes[::-1] if is_column_major else axes


def _data(node: Any, size: int, file: str) -> Storage:
    storage = as_bytes(node, file, size)
    if storage is None or storage.size != size:
        raise Refusal(f"a NumPy array needs {size} bytes, but has {storage.size if storage else 0}")
    return storage


def _scalar(call: PickledCall, data: Any, dtype: Any, file: str, reading: Reading) -> Any:
    element, big_endian = _dtype(dtype)
    if element is None:
        return call
    storage = _data(data, element.itemsize, file)
    if element.kind in "US":
        return _strings(storage, element, big_endian, reading)[0]
    value = np.frombuffer(storage.read(0, storage.size), element)
    return (value.byteswap() if big_endian else value).item()


def _dtype(node: Any) -> tuple[DType | None, bool]:
    match node:
        case PickledCall(Global("numpy", "dtype"), (kind, *_), (_, str(order), *_)):
            big_endian = order == ">"
        case _:
            raise Refusal("a NumPy array has no dtype")
    match kind:
        case str() if _NUMERIC.fullmatch(kind) or _TEXT.fullmatch(kind):
            return np.dtype(kind), big_endian
        case Global("ml_dtypes", name) if name in dtypes.from_ml_dtypes():
            return dtypes.from_ml_dtypes()[name], big_endian
    return None, False


def _strings(storage: Storage, dtype: DType, big_endian: bool, reading: Reading) -> list[Any]:
    reading.require(storage.size // dtype.itemsize * (_OBJECT_BYTES + 2 * dtype.itemsize), "an array of text")
    data = storage.read(0, storage.size)
    items = [data[start : start + dtype.itemsize] for start in range(0, len(data), dtype.itemsize)]
    if dtype.kind == "S":
        return [item.rstrip(b"\0") for item in items]
    return [item.decode("utf-32-be" if big_endian else "utf-32-le", "replace").rstrip("\0") for item in items]
