"""Sparse tensors, read as dense ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.formats.reading import Refusal, errors_about
from fluximport.tensors import LazyTensor, computed

Array = NDArray[Any]
LAYOUTS = ("coo", "csr", "csc", "bsr", "bsc")


def densify(layout: str, parts: Sequence[LazyTensor], shape: tuple[int, ...], where: str) -> LazyTensor:
    """A sparse tensor as a dense one. `parts` are the layout's index tensors, then its values."""
    if any(part.dtype.kind != "i" for part in parts[:-1]):
        raise Refusal("a sparse tensor's indices are not integers")

    def fill(*arrays: Array) -> Array:
        dense = np.zeros(shape, parts[-1].dtype)
        with errors_about(where), np.errstate(all="ignore"):
            try:
                if layout == "coo":
                    _scatter(dense, list(arrays[0]), arrays[1])
                elif dense.size:
                    _expand(dense, layout, *arrays)
            except (ValueError, IndexError) as error:
                raise Refusal(f"the parts of this sparse tensor do not fit together ({error})") from None
        return dense

    if parts[0].ndim == 0 or (layout == "coo" and (parts[0].ndim != 2 or parts[0].shape[0] > len(shape))):
        raise Refusal("a sparse tensor's indices do not fit its shape")
    return computed(fill, parts, shape, parts[-1].dtype)


def _scatter(dense: Array, indices: list[Array], values: Array) -> None:
    """Add each value at its position: positions may repeat."""
    count = len(indices[0]) if indices else math.prod(values.shape[:1])
    if values.shape != (count, *dense.shape[len(indices) :]):
        raise ValueError("the values have the wrong shape")
    if not values.size:
        return
    if any(index.min() < 0 for index in indices):
        raise ValueError("an index is negative")
    np.add.at(dense[None], (np.zeros(count, np.intp), *indices), values)


def _expand(dense: Array, layout: str, compressed: Array, plain: Array, values: Array) -> None:
    batch = compressed.shape[:-1]
    rank = len(batch)
    if dense.shape[:rank] != batch or plain.shape[:-1] != batch or values.shape[: rank + 1] != plain.shape:
        raise ValueError("the batch axes differ")
    if not plain.ndim:
        raise ValueError("the indices have no axis")
    if not values.size:
        return
    rows, columns, *rest = dense.shape[rank:]
    if layout.startswith("b"):
        height, width = values.shape[rank + 1 : rank + 3]
        blocks = dense.reshape(*batch, rows // height, height, columns // width, width, *rest)
        dense = blocks.swapaxes(rank + 1, rank + 2)
    counts: Array = np.diff(compressed.astype(np.int64)).reshape(math.prod(batch), -1)
    stored = plain.shape[-1]
    if compressed[..., 0].any() or ((counts < 0) | (counts > stored)).any() or (counts.sum(1) != stored).any():
        raise ValueError("the compressed indices do not count the values")
    major = np.repeat(np.tile(np.arange(counts.shape[1]), len(counts)), counts.ravel())
    leading = np.unravel_index(np.arange(plain.size), plain.shape)[:-1]
    position = [major, plain.ravel()] if layout.endswith("r") else [plain.ravel(), major]
    _scatter(dense, [*leading, *position], values.reshape(plain.size, *values.shape[rank + 1 :]))
