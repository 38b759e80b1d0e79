"""Telling a table's format from its content, and reading the binary ones."""

import io
from dataclasses import replace
from tokenize import TokenError
from typing import Any

import numpy as np

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, decode, naming, read_bytes
from brainharmony.data.nifti import image_kind, open_image
from brainharmony.data.tables.table import Table, describe_holes
from brainharmony.data.tables.text import parse_text

_FORMATS = "delimited text or .npy (either may be gzipped), CIFTI .ptseries.nii, safetensors, or a latent file"


def read_table(path: Source) -> Table:
    with naming(path):
        content = read_bytes(path)
        if content.startswith(b"\0\0\0\0"):
            return _from_array(fx.read_latent(path))
        if content[4:9] == b"\0\0\0\0{":
            return _from_array(_only_tensor(path))
        if content.startswith(b"\x93NUMPY"):
            try:
                return _from_array(np.load(io.BytesIO(content), allow_pickle=False))
            except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as error:
                raise ContentError(f"it is no readable .npy array of numbers: {error}") from None
        if kind := image_kind(content):
            if kind != "Cifti2Image":
                raise ContentError("it is a NIfTI volume, not a table of regions; parcellate a BOLD series first")
            return _from_cifti(content)
        if "\0" in (text := decode(content)):
            raise ContentError(f"it is in no known format; save it as {_FORMATS}")
        return parse_text(text)


def _only_tensor(path: Source) -> Any:
    with fx.open_checkpoint(path, raw=True) as tensors:
        if len(tensors) != 1:
            raise ContentError(f"it must hold one tensor, but holds {len(tensors)}: {list(tensors)[:8]}")
        return np.asarray(next(iter(tensors.values())))


def _from_cifti(content: bytes) -> Table:
    with open_image(content) as image:
        axes = [image.header.get_axis(number) for number in range(image.ndim)]
        if (kinds := [type(axis).__name__ for axis in axes]) != ["SeriesAxis", "ParcelsAxis"]:
            raise ContentError(
                f"its CIFTI axes are {kinds}, not time by parcels; make a .ptseries.nii, as with "
                "wb_command -cifti-parcellate"
            )
        series, parcels = axes
        if series.unit != "SECOND" or image.shape != (series.size, parcels.size):
            raise ContentError(f"its header describes {series.size} steps in {series.unit} for data of {image.shape}")
        table = _from_array(np.asarray(image.dataobj).T)
        return replace(table, row_labels=(tuple(map(str, parcels.name)),), tr=float(series.step))


def _from_array(stored: Any) -> Table:
    array = np.asarray(stored)
    if array.dtype == bool or not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ContentError(f"it holds {array.dtype}, not real numbers")
    if array.ndim < 2 or array.size == 0 or any(length != 1 for length in array.shape[:-2]):
        raise ContentError(f"it has shape {array.shape}, but must be one table, with rows and columns")
    array = array.reshape(array.shape[-2:])
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(np.float32)

    def describe(row: int, column: int) -> str:
        found = "NaN" if np.isnan(values[row, column]) else f"{array[row, column]}, which is no finite float32"
        return f"row {row + 1}, column {column + 1} is {found}"

    return Table(values, hole=describe_holes(values, np.isnan(values), describe))
