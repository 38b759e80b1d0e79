"""A model's arrays as lazy tensors, so that writers can stream them off the devices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fluximport.data_moves import only_moving_data
from fluximport.errors import RuleError
from fluximport.tensors import LazyTensor, computed, concatenate, from_array, unreadable

# An array comes from an accelerator, or from another process, in parts of at most this size.
_FETCH_BYTES = 32 << 20
# Smaller parts than this share of it would cost more in requests than in bytes.
_MOST_SHARING = 32

Corner = tuple[int, ...]
"""The index of a shard's first element."""
Region = Sequence[tuple[int, int]]


def as_lazy(leaf: Any, name: str = "an array", elsewhere: Callable[[Corner], LazyTensor] | None = None) -> LazyTensor:
    """A leaf's values. `elsewhere` gives the shards that other processes hold, which otherwise cannot be read."""
    if isinstance(leaf, LazyTensor):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise RuleError(f"{name} is abstract: it has a shape and no values")
    if not isinstance(leaf, jax.Array):
        array = np.asarray(leaf)
        if array.dtype.kind in "OSUMm":
            raise RuleError(f"{name} is a {type(leaf).__name__}, not an array of numbers")
        return from_array(array)
    if leaf.is_fully_replicated and leaf.addressable_shards:
        return _on_one_device(leaf.addressable_shards[0].data, leaf)
    here = {corner_of(shard.index): shard.data for shard in leaf.addressable_shards}

    def shard(corner: Corner) -> LazyTensor:
        if corner in here:
            return _on_one_device(here[corner], leaf)
        if elsewhere is not None:
            return elsewhere(corner)
        cause = f"{name} is spread over several processes, and this one cannot read all of it"
        return unreadable(leaf.sharding.shard_shape(leaf.shape), leaf.dtype, cause)

    corners = {corner_of(index) for index in leaf.sharding.devices_indices_map(leaf.shape).values()}
    return _mosaic([(corner, shard(corner)) for corner in sorted(corners)], 0)


def corner_of(index: Sequence[slice]) -> Corner:
    return tuple(part.start or 0 for part in index)


def _mosaic(shards: Sequence[tuple[tuple[int, ...], LazyTensor]], axis: int) -> LazyTensor:
    if len(shards) == 1:
        return shards[0][1]
    starts = dict.fromkeys(corner[axis] for corner, _ in shards)
    return concatenate([_mosaic([s for s in shards if s[0][axis] == start], axis + 1) for start in starts], axis)


def is_on_host(array: jax.Array) -> bool:
    """Whether NumPy can view the array without a copy. Tests replace this to run the accelerators' code."""
    return all(device.platform == "cpu" for device in array.devices())


def _on_one_device(shard: jax.Array, whole: jax.Array) -> LazyTensor:
    if is_on_host(shard):
        return from_array(np.asarray(shard))
    return fetched_in_parts(partial(fetch_region, shard), whole)


def fetch_region(array: jax.Array, region: Region) -> NDArray[Any]:
    """Part of an array that lies on one device."""
    if is_on_host(array) or not array.ndim:
        return np.asarray(np.asarray(array)[tuple(slice(*bounds) for bounds in region)])
    starts, sizes = [start for start, _ in region], [stop - start for start, stop in region]
    with only_moving_data():
        # JAX keeps a host copy for as long as the array that it came from, so fetch from a temporary one.
        return np.asarray(jax.lax.dynamic_slice(array, starts, sizes))


def fetched_in_parts(fetch: Callable[[Region], NDArray[Any]], whole: jax.Array) -> LazyTensor:
    """One shard of `whole`, whose regions `fetch` gives."""
    shape, dtype = whole.sharding.shard_shape(whole.shape), whole.dtype
    if not whole.size:
        return from_array(np.empty(shape, dtype))
    # A writer needs the same rows of every shard that lies beside this one, so they share the budget.
    beside = math.prod(whole.shape[1:]) // math.prod(shape[1:])
    most = max(1, _FETCH_BYTES // min(beside, _MOST_SHARING) // dtype.itemsize)

    def parts(region: Region, axis: int) -> LazyTensor:
        sizes = [stop - start for start, stop in region]
        if math.prod(sizes) <= most:
            return computed(partial(fetch, region), [], sizes, dtype)
        step = max(1, most // math.prod(sizes[axis + 1 :]))
        spans = [(start, min(start + step, shape[axis])) for start in range(0, shape[axis], step)]
        return concatenate([parts([*region[:axis], span, *region[axis + 1 :]], axis + 1) for span in spans], axis)

    return parts([(0, size) for size in shape], 0)
