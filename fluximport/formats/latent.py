"""The latent file format: one tensor behind a short header."""

import math
import os
import struct
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from fluximport.formats import dtypes, limits
from fluximport.formats.live import lazy_tensor
from fluximport.formats.reading import (
    FileContents,
    Reading,
    Refusal,
    checked_shape,
    cut_short,
    errors_about,
    read_exactly,
)
from fluximport.formats.tensor_bytes import write_data
from fluximport.storage.output import Output, OutputKind, StorageOptions, resolve_output
from fluximport.tensors import Copier, LazyTensor, Storage, Strided

_NAMES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("uint8", "int8", "int16", "int32", "int64", "bool", "complex64", "complex128"),
)
_VERSION = 0


def read_latent_file(file: Storage, reading: Reading) -> FileContents:
    version, rank = struct.unpack("<2i", read_exactly(file, 0, 8))
    if version != _VERSION:
        raise Refusal(f"it is not a latent file of version {_VERSION}: its version reads as {version}")
    if not 0 <= rank <= limits.RANK:
        raise Refusal(f"the latent's rank, {rank}, is not between 0 and {limits.RANK}")
    *sizes, name_length = struct.unpack(f"<{rank + 1}i", read_exactly(file, 8, 4 * rank + 4))
    shape = checked_shape(sizes)
    if not 0 < name_length <= 64:
        raise Refusal(f"it is not a latent file: the length of its dtype's name reads as {name_length}")
    name = read_exactly(file, 4 * rank + 12, name_length).decode(errors="replace")
    if name not in _NAMES:
        raise Refusal(f"the latent's dtype, {name!r}, is none of {', '.join(_NAMES)}")
    start = 4 * rank + 12 + name_length
    end = start + math.prod(shape) * dtypes.named(name).itemsize
    if end > file.size:
        raise cut_short(file.size, end)
    if end < file.size:
        raise Refusal(f"the file has {file.size} bytes, but its header accounts for only {end}")
    return FileContents(Strided.row_major(file, start, shape, dtypes.named(name)))


def _is_latent(output: Output) -> bool:
    with closing(output.open()) as file, errors_about(file.name):
        read_latent_file(file, Reading())
    return True


def write_latent(
    path: str | os.PathLike[str], array: ArrayLike | LazyTensor, *, storage_options: StorageOptions = None
) -> None:
    """Write one array as a latent file. It replaces an earlier latent file only once it is whole.

    The header is made of signed 32-bit little-endian integers: the version (0), the rank, each dimension, and the
    length of the dtype's name. That name follows in UTF-8, and then the data, row-major and little-endian.

    Args:
        path: A local path or an fsspec URL. Any other file there, unless it is empty, is an error.
        array: A NumPy, JAX or PyTorch array, or a checkpoint's tensor. Its dtype is one of `float16`, `bfloat16`,
            `float32`, `float64`, `uint8`, `int8`, `int16`, `int32`, `int64`, `bool`, `complex64` and `complex128`.
        storage_options: For a URL, the options of its fsspec file system.

    Examples:
        >>> fx.write_latent("scan.latent", np.arange(3, dtype=np.int16))
        >>> fx.read_latent("scan.latent")
        array([0, 1, 2], dtype=int16)
    """
    output = resolve_output(path, storage_options)
    if (tensor := lazy_tensor(array)) is None:
        tensor = lazy_tensor(np.asarray(array))
    name = np.asarray(array).dtype.name if tensor is None else tensor.dtype.name
    if tensor is None or name not in _NAMES:
        raise output.error(f"a latent cannot hold {name}, only {', '.join(_NAMES)}")
    if tensor.ndim > limits.RANK or any(size >= 1 << 31 for size in tensor.shape):
        raise output.error(f"a latent has at most {limits.RANK} axes, each under 2**31")
    header = struct.pack(f"<{tensor.ndim + 3}i", _VERSION, tensor.ndim, *tensor.shape, len(name))
    with output.write(OutputKind("a latent file", _is_latent)) as file, Copier([tensor]) as copier:
        file.write(header + name.encode())
        write_data(file, tensor, copier)
