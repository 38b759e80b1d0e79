"""Reading lazy tensors onto devices, a block at a time, in bounded host memory."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from fluximport.data_moves import only_moving_data
from fluximport.loading.blocks import Box, ReadBlock, blocks_of, box_of, shards_of
from fluximport.loading.small_tensors import place_small
from fluximport.progress import Advance, unreported
from fluximport.tensors import Copier, LazyTensor, Pending, aligned_empty, reading_cost

DEFAULT_HOST_BYTES = 512 << 20
# Buffers go to the devices in batches, this many to the budget, while later ones are still being read.
_BATCHES = 4

Job = tuple[LazyTensor, Sharding | None]
Arrays = dict[Any, jax.Array]
"""One leaf's array on each device, or under None the whole of it."""


def cost(jobs: Iterable[Job], devices: set[Any], max_host_bytes: int) -> tuple[int, int]:
    """The bytes that `place` would ask of files, and a bound on those it would hold, on a host with `devices`."""
    parts = []
    for tensor, sharding in jobs:
        if sharding is None:
            parts.append(tensor)
        else:
            shards = shards_of(sharding, tensor.shape, devices & sharding.device_set)
            parts += [block.tensor for block in _blocks(tensor, sharding, shards, max_host_bytes)]
    read, computing = reading_cost(parts)
    sizes = [0, *(part.nbytes for part in parts)]
    return read, min(sum(sizes), max(max_host_bytes, *sizes)) + computing


def local_bytes(shape: tuple[int, ...], itemsize: int, sharding: Sharding | None) -> int:
    if sharding is None:
        return math.prod(shape) * itemsize
    count = len(shards_of(sharding, shape, sharding.addressable_devices))
    return count * math.prod(sharding.shard_shape(shape)) * itemsize


def place(
    jobs: Iterable[Job],
    *,
    max_host_bytes: int = DEFAULT_HOST_BYTES,
    advance: Advance = unreported,
) -> list[jax.Array]:
    """Read each tensor into an array with its sharding, or on the default device where that is None."""
    jobs = list(jobs)
    unsharded = {at: tensor for at, (tensor, sharding) in enumerate(jobs) if sharding is None}
    arrays = place_small(unsharded, max_host_bytes, advance)
    rest = [at for at in range(len(jobs)) if at not in arrays]
    arrays.update(zip(rest, _place_each([jobs[at] for at in rest], max_host_bytes, advance), strict=True))
    return [arrays[at] for at in range(len(jobs))]


def _place_each(jobs: Sequence[Job], max_host_bytes: int, advance: Advance) -> list[jax.Array]:
    results: list[Arrays] = [{} for _ in jobs]
    with Copier(tensor for tensor, _ in jobs) as copier:
        pipeline = _Pipeline(copier, max_host_bytes, advance)
        for (tensor, sharding), arrays in zip(jobs, results, strict=True):
            if sharding is None:
                buffer, transfers = pipeline.read(tensor)
                transfers.append(_Transfer(buffer, None, arrays))
                copier.release(tensor)
            else:
                _read_shards(pipeline, copier, tensor, sharding, arrays, max_host_bytes)
        pipeline.drain()
    return [
        arrays[None]
        if sharding is None or None in arrays
        else jax.make_array_from_single_device_arrays(tensor.shape, sharding, [*arrays.values()], dtype=tensor.dtype)
        for (tensor, sharding), arrays in zip(jobs, results, strict=True)
    ]


class _Transfer(NamedTuple):
    values: NDArray[Any]
    destination: Any
    arrays: Arrays
    within: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For a piece of a shard: the shard's shape, and where the piece begins."""


class _WholeTransfer(NamedTuple):
    """All of a leaf's shards on this host. One call places them, at a third of the cost of a call for each."""

    shards: Mapping[Box, NDArray[Any]]
    shape: tuple[int, ...]
    sharding: Sharding
    arrays: Arrays

    def put(self) -> jax.Array:
        self.arrays[None] = jax.make_array_from_callback(
            self.shape, self.sharding, lambda index: self.shards[box_of(index or (), self.shape)]
        )
        return self.arrays[None]


_Transfers = list[_Transfer | _WholeTransfer]


@dataclass
class _TransferBatch:
    reads: Pending
    transfers: _Transfers = field(default_factory=list)
    size: int = 0


class _Pipeline:
    """Buffers wait here for their reads, and then for their transfers, within a budget."""

    def __init__(self, copier: Copier, max_host_bytes: int, advance: Advance) -> None:
        self._copier = copier
        self._budget = max_host_bytes
        self._advance = advance
        self._held = 0
        self._reading: deque[_TransferBatch] = deque()
        self._sending: deque[tuple[list[jax.Array], int]] = deque()

    def read(self, tensor: LazyTensor) -> tuple[NDArray[Any], _Transfers]:
        """Start to fill a buffer. The caller adds to the list where its parts go."""
        size = tensor.nbytes
        while self._held and self._held + size > self._budget:
            self._step()
        self._held += size
        if not self._reading or self._reading[-1].size > self._budget // _BATCHES:
            self._reading.append(_TransferBatch(self._copier.group()))
        batch, buffer = self._reading[-1], aligned_empty(tensor.shape, tensor.dtype)
        batch.size += size
        self._copier.add(tensor.copies(buffer), batch.reads)
        return buffer, batch.transfers

    def drain(self) -> None:
        while self._reading or self._sending:
            self._step()

    def _step(self) -> None:
        # One batch stays on its way while the next is read, so that neither the disk nor the link sits idle.
        if self._reading and len(self._sending) < 2:
            self._send()
        else:
            arrays, size = self._sending.popleft()
            jax.block_until_ready(arrays)
            self._held -= size

    def _send(self) -> None:
        batch = self._reading.popleft()
        batch.reads.wait()
        singles = [transfer for transfer in batch.transfers if isinstance(transfer, _Transfer)]
        arrays = jax.device_put([transfer.values for transfer in singles], [each.destination for each in singles])
        for transfer, array in zip(singles, arrays, strict=True):
            transfer.arrays[transfer.destination] = array if transfer.within is None else _inserted(transfer, array)
        arrays += [transfer.put() for transfer in batch.transfers if isinstance(transfer, _WholeTransfer)]
        self._sending.append((arrays, batch.size))
        self._advance(batch.size)


def _blocks(
    tensor: LazyTensor, sharding: Sharding, shards: dict[Box, list[Any]], max_host_bytes: int
) -> list[ReadBlock]:
    # Pieces are put together by a computation, which runs in a device's own memory.
    may_cut = all(_is_default_memory(devices[0], sharding) for devices in shards.values())
    return blocks_of(tensor, list(shards), max_host_bytes, may_cut=may_cut)


def _read_shards(
    pipeline: _Pipeline, copier: Copier, tensor: LazyTensor, sharding: Sharding, arrays: Arrays, max_host_bytes: int
) -> None:
    shards = shards_of(sharding, tensor.shape, sharding.addressable_devices)
    blocks = _blocks(tensor, sharding, shards, max_host_bytes)
    for part, block in zip(copier.parts(tensor, [block.tensor for block in blocks]), blocks, strict=True):
        buffer, transfers = pipeline.read(part)
        pieces = buffer.reshape((len(block.pieces), *block.piece_shape))
        if len(blocks) == 1 and all(start is None for _, start in block.pieces):
            by_box = {shard: pieces[at, ...] for at, (shard, _) in enumerate(block.pieces)}
            transfers.append(_WholeTransfer(by_box, tensor.shape, sharding, arrays))
            continue
        for at, (shard, start) in enumerate(block.pieces):
            within = None if start is None else (sharding.shard_shape(tensor.shape), start)
            transfers += [_Transfer(pieces[at, ...], _on(device, sharding), arrays, within) for device in shards[shard]]


def _is_default_memory(device: Any, sharding: Sharding) -> bool:
    return sharding.memory_kind in (None, device.default_memory().kind)


def _on(device: Any, sharding: Sharding) -> Any:
    if _is_default_memory(device, sharding):
        return device
    return NamedSharding(Mesh([device], ("one",)), PartitionSpec(), memory_kind=sharding.memory_kind)


def _inserted(transfer: _Transfer, piece: jax.Array) -> jax.Array:
    """The shard so far, with one more piece written into it in place."""
    assert transfer.within is not None
    shape, start = transfer.within
    with only_moving_data():
        shard = transfer.arrays.get(transfer.destination)
        if shard is None:
            shard = jnp.zeros(shape, piece.dtype, device=transfer.destination)
        # Until this is done, the piece may keep its host buffer alive.
        updated: jax.Array = jax.block_until_ready(_update(shard, piece, start))
    return updated


@partial(jax.jit, donate_argnums=0)
def _update(shard: jax.Array, piece: jax.Array, start: tuple[int, ...]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, piece, start)
