"""Telling a table's format from its content, and reading the binary ones."""

import codecs
import gzip
import io
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.data.tables.table import Table, TableError
from brainharmony.data.tables.text import parse_text
from brainharmony.errors import InputError

# Far above any scan, and it bounds what a small gzip file can unpack to.
_MOST_BYTES = 256 << 20
_FORMATS = "delimited text or .npy (either may be gzipped), safetensors, or a latent file"


def read_table(path: Source) -> Table:
    try:
        return _read(Path(path))
    except TableError as error:
        raise InputError(f"{path}: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is damaged: {error}") from None


def _read(path: Path) -> Table:
    if path.is_dir():
        raise TableError("it is a folder; name the files in it")
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if content.startswith(b"\0\0\0\0"):
        return _from_array(fx.read_latent(path))
    if content[4:9] == b"\0\0\0\0{":
        return _from_array(_only_tensor(path))
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise TableError(f"it holds over {_MOST_BYTES >> 20} MiB, which is too much for a table of regions")
    if content.startswith(b"\x93NUMPY"):
        try:
            return _from_array(np.load(io.BytesIO(content), allow_pickle=False))
        except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as error:
            raise TableError(f"it is no readable .npy array of numbers: {error}") from None
    return parse_text(_decode(content))


def _only_tensor(path: Path) -> Any:
    with fx.open_checkpoint(path, raw=True) as tensors:
        if len(tensors) != 1:
            raise TableError(f"it must hold one tensor, but holds {len(tensors)}: {list(tensors)[:8]}")
        return np.asarray(next(iter(tensors.values())))


def _from_array(stored: Any) -> Table:
    array = np.asarray(stored)
    if array.dtype == bool or not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TableError(f"it holds {array.dtype}, not real numbers")
    if array.ndim < 2 or array.size == 0 or any(length != 1 for length in array.shape[:-2]):
        raise TableError(f"it has shape {array.shape}, but must be one table, with rows and columns")
    array = array.reshape(array.shape[-2:])
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(np.float32)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        found = "NaN" if np.isnan(values[row, column]) else f"{array[row, column]}, which is no finite float32"
        raise TableError(f"row {row + 1}, column {column + 1} is {found}")
    return Table(values)


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        # Only names can be in another encoding, and they need not be read exactly.
        text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise TableError(f"it is in no known format; save it as {_FORMATS}")
    return text
