"""A model's arrays as lazy tensors, so that writers can stream them off the devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.tensors import LazyTensor, computed, concatenate, from_array, unreadable

# An accelerator's array comes to the host in parts of about this size.
_FETCH_BYTES = 64 << 20


def as_lazy(leaf: Any, name: str = "an array") -> LazyTensor:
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
        return _on_one_device(leaf.addressable_shards[0].data)
    elsewhere = unreadable(
        leaf.sharding.shard_shape(leaf.shape),
        leaf.dtype,
        f"{name} is spread over several processes, and no one of them can write it. Save an Orbax folder with "
        "fx.save_params, and work from that in one process.",
    )
    shards = {_corner(index): elsewhere for index in leaf.sharding.devices_indices_map(leaf.shape).values()}
    shards |= {_corner(shard.index): _on_one_device(shard.data) for shard in leaf.addressable_shards}
    return _mosaic(sorted(shards.items()), 0)


def _corner(index: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)


def _mosaic(shards: Sequence[tuple[tuple[int, ...], LazyTensor]], axis: int) -> LazyTensor:
    if len(shards) == 1:
        return shards[0][1]
    starts = dict.fromkeys(corner[axis] for corner, _ in shards)
    return concatenate([_mosaic([s for s in shards if s[0][axis] == start], axis + 1) for start in starts], axis)


def _on_one_device(array: jax.Array) -> LazyTensor:
    if all(device.platform == "cpu" for device in array.devices()):
        return from_array(np.asarray(array))
    return fetched_in_parts(array, _FETCH_BYTES)


def fetched_in_parts(array: jax.Array, part_bytes: int) -> LazyTensor:
    if not array.ndim or not array.size:
        return from_array(np.asarray(array))
    rows = max(1, part_bytes * len(array) // array.nbytes)
    counts = {start: min(rows, len(array) - start) for start in range(0, len(array), rows)}
    parts = [
        computed(partial(_fetch, array, *span), [], (span[1], *array.shape[1:]), array.dtype) for span in counts.items()
    ]
    return concatenate(parts, 0)


def _fetch(array: jax.Array, start: int, count: int) -> NDArray[Any]:
    # JAX keeps the host copy for as long as the array that it came from, so fetch from a passing one.
    return np.asarray(jax.lax.dynamic_slice_in_dim(array, start, count))
