"""Reading lazy tensors onto devices, one shard at a time, in bounded host memory."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from fluximport.progress import Advance, unreported
from fluximport.tensors import Copier, LazyTensor, Pending, aligned_empty, reading_cost, request_cost

DEFAULT_HOST_BYTES = 512 << 20
# Buffers go to the devices in batches, this many to the budget, while later ones are still being read.
_BATCHES = 8
# It takes this many like buffers to pay for a compilation.
_CROWD = 1000
_CALL_WIDTH = 32
# Sharing a read costs one more copy in memory, so it must make the read this much cheaper.
_WORTH_A_COPY = 1.25

Region = tuple[tuple[int, int], ...]
Job = tuple[LazyTensor, Sharding | None]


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


def _shared_read(tensor: LazyTensor, regions: Sequence[Region], max_host_bytes: int) -> Region | None:
    """The block that neighbouring shards fill, where it is cheaper to read once than shard by shard."""
    if len(regions) < 2:
        return None
    box = tuple((min(a for a, _ in spans), max(b for _, b in spans)) for spans in zip(*regions, strict=True))
    whole, parts = _cut(tensor, box), [_cut(tensor, region) for region in regions]
    if whole.size != sum(part.size for part in parts) or 2 * whole.nbytes > max_host_bytes:
        return None
    together, *apart = map(request_cost, (whole, *parts))
    return box if together * _WORTH_A_COPY < sum(apart) else None


def _shards(tensor: LazyTensor, regions: Sequence[Region], max_host_bytes: int) -> list[LazyTensor]:
    if (box := _shared_read(tensor, regions, max_host_bytes)) is not None:
        block = _cut(tensor, box)
        tensor = block.whole(is_final=True)
        regions = [tuple((a - start, b - start) for (a, b), (start, _) in zip(r, box, strict=True)) for r in regions]
    return [_cut(tensor, region) for region in regions]


def cost(jobs: Iterable[Job], devices: set[Any], max_host_bytes: int) -> tuple[int, int]:
    """The bytes that `place` would ask of files, and a bound on those it would hold, on a host with `devices`."""
    shards = []
    for tensor, sharding in jobs:
        if sharding is None:
            shards.append(tensor)
        else:
            regions = regions_of(sharding, tensor.shape, devices & sharding.device_set)
            shards += _shards(tensor, list(regions), max_host_bytes)
    read, computing = reading_cost(shards)
    sizes = [0, *(shard.nbytes for shard in shards)]
    return read, min(sum(sizes), max(max_host_bytes, *sizes)) + computing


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
        batch, size = [], 0
        while self._reading and size <= self._budget // _BATCHES:
            batch.append(self._reading.popleft())
            size += batch[-1].buffer.nbytes
        # Reads finish roughly in order, so waiting for the newest first wakes this thread only once.
        for transfer in reversed(batch):
            transfer.reading.wait()
        pairs = [(transfer, destination) for transfer in batch for destination in transfer.destinations]
        arrays = _put([transfer.buffer for transfer, _ in pairs], [destination for _, destination in pairs])
        for (transfer, _), array in zip(pairs, arrays, strict=True):
            transfer.arrays.append(array)
        self._sending.append((arrays, size))
        self._advance(size)


@jax.jit
def _identity(*arrays: Any) -> tuple[jax.Array, ...]:
    return arrays


def _put(buffers: Sequence[NDArray[Any]], destinations: Sequence[Sharding | None]) -> list[jax.Array]:
    """`jax.device_put`, except that crowds of like buffers pass through a compiled call, at a third of the cost."""
    crowds: dict[tuple[Any, ...], list[int]] = {}
    for at, (buffer, destination) in enumerate(zip(buffers, destinations, strict=True)):
        if destination is None:
            crowds.setdefault((buffer.shape, buffer.dtype), []).append(at)
    arrays: dict[int, jax.Array] = {}
    for crowd in crowds.values():
        for end in range(_CALL_WIDTH, len(crowd) + 1, _CALL_WIDTH) if len(crowd) >= _CROWD else ():
            members = crowd[end - _CALL_WIDTH : end]
            arrays.update(zip(members, _identity(*(buffers[at] for at in members)), strict=True))
    rest = [at for at in range(len(buffers)) if at not in arrays]
    arrays.update(zip(rest, jax.device_put([buffers[i] for i in rest], [destinations[i] for i in rest]), strict=True))
    return [arrays[at] for at in range(len(buffers))]


def local_bytes(tensor: LazyTensor, sharding: Sharding | None) -> int:
    if sharding is None:
        return tensor.nbytes
    return sum(_cut(tensor, r).nbytes for r in regions_of(sharding, tensor.shape, sharding.addressable_devices))


def place(
    jobs: Iterable[Job],
    *,
    max_host_bytes: int = DEFAULT_HOST_BYTES,
    advance: Advance = unreported,
) -> list[jax.Array]:
    """Read each tensor into an array with its sharding, or on the default device where that is None."""
    pipeline = _Pipeline(max_host_bytes, advance)
    results = []
    jobs = list(jobs)
    with Copier(tensor for tensor, _ in jobs) as copier:
        for tensor, sharding in jobs:
            arrays: list[jax.Array] = []
            results.append((tensor.shape, tensor.dtype, sharding, arrays))
            shards, destinations = _parts(tensor, sharding, max_host_bytes)
            for shard, devices in zip(copier.parts(tensor, shards), destinations, strict=True):
                pipeline.make_room(shard.nbytes)
                buffer = aligned_empty(shard.shape, shard.dtype)
                reading = copier.start(shard.copies(buffer))
                pipeline.add(_Transfer(buffer, devices, arrays, reading))
        pipeline.drain()
    return [
        arrays[0]
        if sharding is None
        else jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)
        for shape, dtype, sharding, arrays in results
    ]


def _parts(
    tensor: LazyTensor, sharding: Sharding | None, max_host_bytes: int
) -> tuple[list[LazyTensor], list[list[Sharding | None]]]:
    """The distinct shards that this host needs, and where each goes."""
    if sharding is None:
        return [tensor], [[None]]
    regions = regions_of(sharding, tensor.shape, sharding.addressable_devices)
    destinations = [[_on_device(device, sharding.memory_kind) for device in devices] for devices in regions.values()]
    return _shards(tensor, list(regions), max_host_bytes), destinations


def _on_device(device: Any, memory_kind: str | None) -> Any:
    if memory_kind in (None, device.default_memory().kind):
        return device
    return NamedSharding(Mesh([device], ("one",)), PartitionSpec(), memory_kind=memory_kind)
