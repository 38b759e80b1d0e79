"""Putting a tensor together from rectangular chunks.

The chunks are cut apart along one axis, wherever no chunk crosses, and each band is then put together in the same way:

    A A B      The rows are cut into the bands (A, B) and (C), and the first band's columns into A and B.
    C C C      The result is concatenate([concatenate([A, B], 1), C], 0), which copies nothing until it is read.
"""

from typing import NamedTuple

import numpy as np

from fluximport.formats.dtypes import DType
from fluximport.tensors import LazyTensor, concatenate, from_array
from fluximport.tensors.shapes import Shape, with_size


class Chunk(NamedTuple):
    corner: Shape
    tensor: LazyTensor


def assemble(chunks: list[Chunk], shape: Shape, dtype: DType) -> LazyTensor | None:
    """The whole tensor, or None unless straight cuts divide it into exactly these non-empty chunks."""
    if 0 in shape:
        return from_array(np.empty(shape, dtype))
    return _fill(chunks, (0,) * len(shape), shape, len(shape) + 8)


def _fill(chunks: list[Chunk], corner: Shape, shape: Shape, cuts_left: int) -> LazyTensor | None:
    if len(chunks) == 1 and (chunks[0].corner, chunks[0].tensor.shape) == (corner, shape):
        return chunks[0].tensor
    if not cuts_left:
        return None
    for axis in range(len(shape)):
        if len(bands := _bands(chunks, axis)) < 2:
            continue
        parts = []
        edges = [corner[axis], *(band[0].corner[axis] for band in bands[1:]), corner[axis] + shape[axis]]
        for band, start, stop in zip(bands, edges, edges[1:], strict=False):
            part = _fill(band, with_size(corner, axis, start), with_size(shape, axis, stop - start), cuts_left - 1)
            if part is None:
                return None
            parts.append(part)
        return concatenate(parts, axis)
    return None


def _bands(chunks: list[Chunk], axis: int) -> list[list[Chunk]]:
    """Group the chunks between the places on an axis that none of them crosses."""
    bands: list[list[Chunk]] = []
    reach = 0
    for chunk in sorted(chunks, key=lambda chunk: chunk.corner[axis]):
        if chunk.corner[axis] >= reach:
            bands.append([])
        bands[-1].append(chunk)
        reach = max(reach, chunk.corner[axis] + chunk.tensor.shape[axis])
    return bands
