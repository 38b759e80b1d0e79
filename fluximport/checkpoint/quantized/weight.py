"""A quantized weight, and the pieces from which the schemes build one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

from fluximport.checkpoint.quantized.packed import Packed, at, count_tiles
from fluximport.checkpoint.quantized.stored import StoredWeight
from fluximport.checkpoint.quantized.tiled import TiledMatrix
from fluximport.tensors import LazyTensor, elementwise, from_array, stack

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1_LEVELS = from_array(np.concatenate([_E2M1, -_E2M1]))


@dataclass(frozen=True)
class Codes:
    """A weight as `codes * scales`, with the dense weight's axes. Each scale covers a `tile` of the codes."""

    codes: LazyTensor
    scales: LazyTensor
    tile: tuple[int, ...]


@dataclass(frozen=True)
class QuantizedWeight:
    scheme: str
    matrices: Sequence[TiledMatrix]
    is_stacked: bool = False
    """Whether the weight has a leading axis, with one matrix for each expert."""
    is_transposed: bool = False
    """Whether the matrices are stored with their axes the other way round."""
    shape: tuple[int, ...] | None = None
    """The weight's shape, where it is stored flat."""
    is_symmetric: bool = False
    """Whether it is 8-bit floats, or integers that fit int8, times scales for tiles that lie in order."""

    def dense(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        return self._assembled([matrix.dense(dtype, name) for matrix in self.matrices])

    def apart(self, name: str) -> Codes | None:
        """The codes and the scales, where those two say everything."""
        if not self.is_symmetric:
            return None
        codes = [
            matrix.codes.words
            if matrix.codes.grain == (1, 1)
            else matrix.dense(np.dtype(np.int8), name, is_scaled=False)
            for matrix in self.matrices
        ]
        tile: tuple[int, ...] = self.matrices[0].tile
        if self.is_transposed:
            tile = tile[::-1]
        if self.is_stacked:
            tile = (1, *tile)
        return Codes(self._assembled(codes), self._assembled([matrix.scales for matrix in self.matrices]), tile)

    def _assembled(self, matrices: Sequence[LazyTensor]) -> LazyTensor:
        turned = [matrix.transpose((1, 0)) if self.is_transposed else matrix for matrix in matrices]
        return stack(turned, 0) if self.is_stacked else turned[0].reshape(self.shape or turned[0].shape)


class Scheme(Protocol):
    """A way to quantize. It is built from a `quantization_config`, and refuses a variant that it cannot read."""

    description: str

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        """Check the tensors against the config, and say how they decode."""
        ...


def scale_shapes(shape: Sequence[int], tile: tuple[int, int]) -> list[tuple[int, ...]]:
    """The shape of the scales of a weight, and then the same without trailing axes of 1, as some files have it."""
    grid = (*shape[:-2], count_tiles(shape[-2], tile[0]), count_tiles(shape[-1], tile[1]))
    return [grid[:length] for length in range(len(grid), -1, -1) if set(grid[length:]) <= {1}]


def matrices_of(
    codes: Packed, tile: tuple[int, int], scales: LazyTensor, zeros: LazyTensor | None = None, **coding: Any
) -> list[TiledMatrix]:
    """One matrix, or one for each index of a leading axis."""
    grid = scale_shapes(codes.shape, tile)[0]
    scales, zeros = scales.reshape(grid), zeros and zeros.reshape(grid)
    if len(grid) == 2:
        return [TiledMatrix(codes, tile, scales, zeros, **coding)]
    return [TiledMatrix(codes.at(i), tile, at(scales, i), zeros and at(zeros, i), **coding) for i in range(grid[0])]


def byte_weight(
    scheme: str, codes: LazyTensor, tile: tuple[int, int], scales: LazyTensor, zeros: LazyTensor | None = None
) -> QuantizedWeight:
    """A weight that is stored as 8-bit floats or integers, in its own shape."""
    levels = None if codes.dtype == np.int8 else float8_levels(codes.dtype)
    matrices = matrices_of(Packed(codes, 8, codes.shape), tile, scales, zeros, levels=levels)
    return QuantizedWeight(scheme, matrices, is_stacked=codes.ndim == 3, is_symmetric=zeros is None)


@cache
def float8_levels(dtype: np.dtype[Any]) -> LazyTensor:
    with np.errstate(invalid="ignore"):
        return from_array(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))


def powers_of_two(exponents: LazyTensor, name: str) -> LazyTensor:
    """The scales of the MX formats, which are stored as exponents plus 127."""
    return elementwise(
        lambda stored: np.ldexp(np.float32(1), stored.astype(np.int32) - 127), [exponents], np.float32, name=name
    )
