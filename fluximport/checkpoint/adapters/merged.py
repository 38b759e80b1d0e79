"""A weight with an update merged into it, and the update's factors as Flax has them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint.adapters.adapter import LowRankUpdate
from fluximport.checkpoint.precision import held_dtype
from fluximport.tensors import LazyTensor, Region, elementwise, regionwise, stack

Array = NDArray[Any]

_TURN = (1, 0)
# Outputs that are columns of the stored weight are read this many at a time.
_COLUMNS = 64


@dataclass(frozen=True)
class AdaptedWeight:
    """A weight with its update, and the two apart. For a linear layer the update adds `x @ a @ b` to the output."""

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


def factors_of(base: LazyTensor, update: LowRankUpdate, dtype: np.dtype[Any], name: str) -> AdaptedWeight:
    down, up = _matrices(update)
    b = elementwise(
        lambda values: values.astype(np.float64) * update.scale, [up], up.dtype, held=held_dtype(up.dtype), name=name
    )
    obstacle = (
        "the layer is a convolution"
        if base.ndim > 2
        else None
        if update.magnitude is None
        else "DoRA rescales the merged weight"
    )
    return AdaptedWeight(
        _merged(base, update, dtype, name),
        base,
        down.transpose(_TURN),
        b.transpose(_TURN),
        update.is_transposed,
        obstacle,
    )


def merged_experts(base: LazyTensor, updates: list[LowRankUpdate], dtype: np.dtype[Any], name: str) -> LazyTensor:
    """A weight whose first axis counts experts, with an update for each."""
    experts = []
    for expert, update in enumerate(updates):
        matrix = base.narrow(0, range(expert, expert + 1)).reshape(base.shape[1:])
        experts.append(_merged(matrix, update, dtype, name))
    return stack(experts, 0)


def _merged(base: LazyTensor, update: LowRankUpdate, dtype: np.dtype[Any], name: str) -> LazyTensor:
    down, up = _matrices(update)
    held = held_dtype(dtype)
    is_transposed = update.is_transposed
    left, right = (down.transpose(_TURN), up.transpose(_TURN)) if is_transposed else (up, down)
    shape = (left.shape[0], right.shape[1])
    # The cast is lazy, so a dequantized base is not rounded on the way.
    inputs = [base.astype(held, name).reshape(shape), left.whole(), right.whole()]
    outputs, grain = int(is_transposed), None
    if update.magnitude is not None:
        inputs.append(update.magnitude.reshape(up.shape[:1]).whole())
        grain = (shape[0], _COLUMNS) if is_transposed else (1, shape[1])

    def needs(region: Region) -> list[Region]:
        return [region, region[:1], (slice(None), region[1]), (region[outputs],)][: len(inputs)]

    def compute(_: Region, weight: Array, rows: Array, columns: Array, magnitude: Array | None = None) -> Array:
        # In float64, the order of the sum does not show in the result, however it is cut into shards.
        values: Array = (rows.astype(np.float64) * update.scale) @ columns.astype(np.float64)
        values += weight
        if magnitude is not None:
            values *= np.expand_dims(
                magnitude.astype(np.float64) / np.linalg.norm(values, axis=1 - outputs), 1 - outputs
            )
        return values

    return regionwise(compute, inputs, shape, dtype, needs=needs, grain=grain, held=held, name=name).reshape(base.shape)


def recast(tensor: LazyTensor, dtype: np.dtype[Any], name: str) -> LazyTensor:
    """The tensor as `dtype`. Unlike after `astype`, a later cast starts from the stored values."""
    if tensor.dtype == dtype:
        return tensor
    return elementwise(lambda values: values, [tensor], dtype, held=tensor.dtype, name=name)


def _matrices(update: LowRankUpdate) -> tuple[LazyTensor, LazyTensor]:
    down, up = update.down, update.up
    return down.reshape((down.shape[0], math.prod(down.shape[1:]))), up.reshape(up.shape[:2])
