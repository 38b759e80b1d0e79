"""Reading lazy tensors onto devices, one shard at a time, in bounded host memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Sharding, SingleDeviceSharding
from numpy.typing import NDArray

from fluximport.progress import Advance
from fluximport.tensors import Copier, LazyTensor, Pending, Storage, aligned_empty, bytes_requested, computed

DEFAULT_HOST_BYTES = 512 << 20
# Small buffers go to the devices together, since each call costs more than its transfer.
_BATCH_BYTES = 8 << 20

Region = tuple[tuple[int, int], ...]


def regions_of(sharding: Sharding, shape: tuple[int, ...], devices: Iterable[Any]) -> dict[Region, list[Any]]:
    """The distinct shards that `devices` need, and which of them need each."""
    indices = sharding.devices_indices_map(shape)
    regions: dict[Region, list[Any]] = {}
    for device in devices:
        region = tuple(part.indices(size)[:2] for part, size in zip(indices[device], shape, strict=True))
        regions.setdefault(region, []).append(device)
    return dict(sorted(regions.items()))


def _cut(tensor: LazyTensor, region: Region) -> LazyTensor:
    return tensor.region([slice(*bounds) for bounds in region])


def shared_read(tensor: LazyTensor, regions: Sequence[Region], max_host_bytes: int) -> Region | None:
    """The block that neighbouring shards fill, where it is better read once than through each shard's gaps."""
    if len(regions) < 2:
        return None
    box = tuple((min(a for a, _ in spans), max(b for _, b in spans)) for spans in zip(*regions, strict=True))
    whole, parts = _cut(tensor, box), [_cut(tensor, region) for region in regions]
    if whole.size != sum(part.size for part in parts) or 2 * whole.nbytes > max_host_bytes:
        return None
    return box if bytes_requested(whole) < sum(map(bytes_requested, parts)) else None


def _shards(tensor: LazyTensor, regions: Sequence[Region], max_host_bytes: int) -> Iterator[LazyTensor]:
    if box := shared_read(tensor, regions, max_host_bytes):
        block = _cut(tensor, box)
        tensor = computed(lambda values: values, [block], block.shape, block.dtype)
        regions = [tuple((a - start, b - start) for (a, b), (start, _) in zip(r, box, strict=True)) for r in regions]
    return (_cut(tensor, region) for region in regions)


@dataclass
class _Transfer:
    buffer: NDArray[Any]
    destinations: Sequence[Sharding | None]
    arrays: list[jax.Array]
    """Where the device arrays go. Shards of one leaf share this list."""
    reading: Pending = field(repr=False)


class _Pipeline:
    """Buffers wait here for their reads, and then for their transfers, within a budget."""

    def __init__(self, max_host_bytes: int, advance: Advance) -> None:
        self._budget = max_host_bytes
        self._advance = advance
        self._held = 0
        self._reading: deque[_Transfer] = deque()
        self._sending: deque[tuple[list[jax.Array], int]] = deque()

    def make_room(self, size: int) -> None:
        while self._held and self._held + size > self._budget:
            self._step()

    def add(self, transfer: _Transfer) -> None:
        self._held += transfer.buffer.nbytes
        self._reading.append(transfer)
        if self._reading[0].buffer.nbytes >= _BATCH_BYTES and self._reading[0].reading.done():
            self._send()

    def drain(self) -> None:
        while self._reading or self._sending:
            self._step()

    def _step(self) -> None:
        if self._reading and (not self._sending or self._reading[0].reading.done()):
            self._send()
        else:
            arrays, size = self._sending.popleft()
            jax.block_until_ready(arrays)
            self._held -= size

    def _send(self) -> None:
        batch, size = [], 0
        while self._reading and size < min(_BATCH_BYTES, self._budget):
            batch.append(self._reading.popleft())
            batch[-1].reading.wait()
            size += batch[-1].buffer.nbytes
        pairs = [(transfer, destination) for transfer in batch for destination in transfer.destinations]
        arrays = jax.device_put([transfer.buffer for transfer, _ in pairs], [destination for _, destination in pairs])
        for (transfer, _), array in zip(pairs, arrays, strict=True):
            transfer.arrays.append(array)
        self._sending.append((arrays, size))
        self._advance(size)


def local_bytes(tensor: LazyTensor, sharding: Sharding | None) -> int:
    if sharding is None:
        return tensor.nbytes
    return sum(_cut(tensor, r).nbytes for r in regions_of(sharding, tensor.shape, sharding.addressable_devices))


def place(
    jobs: Iterable[tuple[LazyTensor, Sharding | None]],
    *,
    max_host_bytes: int = DEFAULT_HOST_BYTES,
    advance: Advance = lambda count: None,
) -> list[jax.Array]:
    """Read each tensor into an array with its sharding, or on the default device where that is None."""
    pipeline = _Pipeline(max_host_bytes, advance)
    results = []
    with Copier() as copier:
        for tensor, sharding in jobs:
            arrays: list[jax.Array] = []
            results.append((tensor.shape, tensor.dtype, sharding, arrays))
            resolved: dict[Storage, Storage] = {}
            for shard, destinations in _parts(tensor, sharding, max_host_bytes):
                pipeline.make_room(shard.nbytes)
                buffer = aligned_empty(shard.shape, shard.dtype)
                reading = copier.start(shard.copies(buffer), resolved)
                pipeline.add(_Transfer(buffer, destinations, arrays, reading))
        pipeline.drain()
    return [
        arrays[0]
        if sharding is None
        else jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)
        for shape, dtype, sharding, arrays in results
    ]


def _parts(
    tensor: LazyTensor, sharding: Sharding | None, max_host_bytes: int
) -> Iterator[tuple[LazyTensor, Sequence[Sharding | None]]]:
    if sharding is None:
        yield tensor, [None]
        return
    regions = regions_of(sharding, tensor.shape, sharding.addressable_devices)
    for shard, devices in zip(_shards(tensor, list(regions), max_host_bytes), regions.values(), strict=True):
        yield shard, [SingleDeviceSharding(device, memory_kind=sharding.memory_kind) for device in devices]
