"""Tensors whose values are computed when they are read: by region, by element, or whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fluximport.errors import RuleError
from fluximport.tensors.casts import checked_cast
from fluximport.tensors.lazy import LazyTensor
from fluximport.tensors.regions import Region, RegionStorage
from fluximport.tensors.storage import ComputedStorage, MemoryStorage
from fluximport.tensors.views import Strided, as_view, from_array, window_on
from fluximport.text import format_shape


def regionwise(
    function: Callable[..., Any],
    inputs: Sequence[LazyTensor],
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    needs: Callable[[Region], Sequence[Sequence[slice]]],
    grain: Sequence[int] | None = None,
    held: DTypeLike | None = None,
    name: str = "a computed tensor",
) -> LazyTensor:
    """A tensor that is computed in tiles, on the copy threads, from only the parts of `inputs` that a tile needs.

    Tiles are runs of the leading axes, so `shape` should have the axis order in which the largest input is stored.

    Args:
        function: `function(region, *arrays)` gives the values of a region, which is one slice for each axis.
        needs: `needs(region)` gives, for each input, the slices of its leading axes that `function` gets.
        grain: Regions start and end at multiples of this on each axis, or at the axis's end.
        held: The dtype of the values until they are read. A cast of the tensor starts from it, and so rounds once.
    """
    shape, dtype = tuple(shape), np.dtype(dtype)
    if not math.prod(shape):
        return from_array(np.empty(shape, dtype))
    held = dtype if held is None else np.dtype(held)
    storage = RegionStorage(name, shape, held, inputs, needs, function, None if grain is None else tuple(grain))
    return window_on(storage, shape, held, dtype)


def elementwise(
    function: Callable[..., Any],
    inputs: Sequence[LazyTensor],
    dtype: DTypeLike,
    *,
    held: DTypeLike | None = None,
    name: str = "a computed tensor",
) -> LazyTensor:
    """`function(*arrays)` for inputs of one shape. The tiles follow the way in which the first input is stored."""
    result, precise = np.dtype(dtype), np.dtype(dtype if held is None else held)
    if not inputs[0].size:
        return from_array(np.empty(inputs[0].shape, result))
    return as_view(inputs[0]).map_windows(
        lambda window, others: window.combine(function, [window, *others], precise, result, name), inputs[1:]
    )


def computed(
    function: Callable[..., Any],
    inputs: Sequence[LazyTensor],
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    held: DTypeLike | None = None,
    name: str = "a computed tensor",
) -> LazyTensor:
    """The result of `function` on the inputs' whole arrays. It runs on the calling thread, once for each `Copier`."""
    expected, precise = tuple(shape), np.dtype(dtype if held is None else held)

    def produce(*arrays: NDArray[Any]) -> NDArray[Any]:
        result = checked_cast(function(*arrays), precise, name)
        if result.shape != expected:
            raise RuleError(f"{name} has the shape {format_shape(result.shape)}, not {format_shape(expected)}")
        return result

    storage = ComputedStorage(name, math.prod(expected) * precise.itemsize, produce, inputs=inputs, function=function)
    return window_on(storage, expected, precise, np.dtype(dtype))


def constant(value: float, shape: Sequence[int], dtype: np.dtype[Any], name: str = "a constant") -> LazyTensor:
    """One value throughout. If `dtype` cannot hold it exactly, it is rounded and checked when it is read."""
    given = np.array(float(value) if isinstance(value, int) and abs(value) >= 1 << 63 else value)
    with np.errstate(all="ignore"):
        rounded = given.astype(dtype)
    kept = rounded if rounded.item() == given.item() else given
    storage = MemoryStorage(name, kept)
    storage.is_unrounded = kept is given
    return Strided(storage, 0, shape, (0,) * len(shape), kept.dtype).astype(dtype, name)


def unreadable(shape: Sequence[int], dtype: DTypeLike, message: str) -> LazyTensor:
    """A tensor that can be listed, but raises `CheckpointError(message)` when read."""
    return Strided.row_major(ComputedStorage("an unreadable tensor", 0, bytes, message), 0, shape, dtype)
