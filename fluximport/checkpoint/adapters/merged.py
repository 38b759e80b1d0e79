"""A weight with an update merged into it, and the update's factors as Flax has them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint.adapters.adapter import AdapterUpdate
from fluximport.checkpoint.precision import held_dtype
from fluximport.tensors import LazyTensor, Region, elementwise, regionwise, stack

Array = NDArray[Any]

_TRANSPOSED = (1, 0)
# Outputs that are columns of the stored weight are read this many at a time.
_COLUMNS = 64


@dataclass(frozen=True)
class AdaptedWeight:
    """A weight with its update merged, and the parts of that sum. A linear layer's update adds `x @ a @ b`."""

    merged: LazyTensor
    base: LazyTensor
    a: LazyTensor
    """`[in, rank]`."""
    b: LazyTensor
    """`[rank, out]`, times the adapter's scale."""
    is_in_out: bool
    """Whether the weight has its inputs first."""
    obstacle: str | None
    """Why the factors cannot stand for the update, if so."""


def adapted_weight(base: LazyTensor, update: AdapterUpdate, dtype: np.dtype[Any], name: str) -> AdaptedWeight:
    down, up = _matrices(update)
    scaled_up = elementwise(
        lambda values: values.astype(np.float64) * update.scale, [up], up.dtype, held=held_dtype(up.dtype), name=name
    )
    obstacle = None
    if base.ndim > 2:
        obstacle = "the layer is a convolution"
    elif update.magnitude is not None:
        obstacle = "DoRA rescales the merged weight"
    return AdaptedWeight(
        merged=_merged(base, update, dtype, name),
        base=base,
        a=down.transpose(_TRANSPOSED),
        b=scaled_up.transpose(_TRANSPOSED),
        is_in_out=update.is_transposed,
        obstacle=obstacle,
    )


def merged_experts(base: LazyTensor, updates: list[AdapterUpdate], dtype: np.dtype[Any], name: str) -> LazyTensor:
    """A weight whose first axis counts experts, with an update for each."""
    experts = []
    for expert, update in enumerate(updates):
        matrix = base.narrow(0, range(expert, expert + 1)).reshape(base.shape[1:])
        experts.append(_merged(matrix, update, dtype, name))
    return stack(experts, 0)


def _merged(base: LazyTensor, update: AdapterUpdate, dtype: np.dtype[Any], name: str) -> LazyTensor:
    """The lazy tensor `base + scale * left @ right`, with the factors in the order that gives the base's layout."""
    down, up = _matrices(update)
    if update.is_transposed:
        left, right = down.transpose(_TRANSPOSED), up.transpose(_TRANSPOSED)
        input_axis, output_axis = 0, 1
    else:
        left, right = up, down
        input_axis, output_axis = 1, 0
    shape = (left.shape[0], right.shape[1])
    held = held_dtype(dtype)
    # The cast is lazy, so a dequantized base is not rounded on the way.
    inputs = [base.astype(held, name).reshape(shape), left.whole(), right.whole()]
    grain = None
    if update.magnitude is not None:
        inputs.append(update.magnitude.reshape(up.shape[:1]).whole())
        # DoRA takes the norm over all the inputs of an output, so a region must hold whole outputs.
        grain = (shape[0], _COLUMNS) if update.is_transposed else (1, shape[1])

    def needs(region: Region) -> list[Region]:
        rows, columns = region
        regions: list[Region] = [region, (rows,), (slice(None), columns)]
        if update.magnitude is not None:
            regions.append((region[output_axis],))
        return regions

    def compute(_: Region, weight: Array, rows: Array, columns: Array, magnitude: Array | None = None) -> Array:
        # In float64, the order of the sum does not show in the result, however it is cut into shards.
        values: Array = (rows.astype(np.float64) * update.scale) @ columns.astype(np.float64)
        values += weight
        if magnitude is not None:
            rescaling = magnitude.astype(np.float64) / np.linalg.norm(values, axis=input_axis)
            values *= np.expand_dims(rescaling, input_axis)
        return values

    return regionwise(compute, inputs, shape, dtype, needs=needs, grain=grain, held=held, name=name).reshape(base.shape)


def recast(tensor: LazyTensor, dtype: np.dtype[Any], name: str) -> LazyTensor:
    """The tensor as `dtype`. Unlike after `astype`, a later cast starts from the stored values."""
    if tensor.dtype == dtype:
        return tensor
    return elementwise(lambda values: values, [tensor], dtype, held=tensor.dtype, name=name)


def _matrices(update: AdapterUpdate) -> tuple[LazyTensor, LazyTensor]:
    """The factors as `[rank, in]` and `[out, rank]`. A convolution's window counts as part of `in`."""
    down, up = update.down, update.up
    return down.reshape((down.shape[0], math.prod(down.shape[1:]))), up.reshape(up.shape[:2])
