"""What reading tensors asks of their files and of memory, worked out without reading."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fluximport.tensors.copies import Copy, Readable
from fluximport.tensors.regions import RegionStorage
from fluximport.tensors.storage import ComputedStorage, MemoryStorage, Storage, WholeStorage

# A tile's inputs, its result and the temporary arrays between them, in tiles.
_WORKING_TILES = 6


def request_cost(tensor: Readable) -> int:
    """A quick measure of how long the requests for a tensor take, in bytes.

    Each separate run is charged as much again as the widest gap that is worth reading through.
    """
    total = 0
    for copy in _file_copies(tensor, by_tile=False):
        total += copy.fetched_bytes() + math.prod(copy.out.shape[: copy.run_axis()]) * copy.storage.gap_bytes
    return total


def reading_cost(tensors: Sequence[Readable]) -> tuple[int, int]:
    """The bytes that one `Copier` asks of files to read `tensors` in turn, and the most that it holds to compute them.

    The first includes the gaps that are read through. The second leaves out what a user's function allocates for
    itself, besides its result.
    """
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for turn, tensor in enumerate(tensors):
        for storage in _computed_storages([tensor]):
            first.setdefault(storage, turn)
            last[storage] = turn
    wholes = [storage for storage in first if isinstance(storage, ComputedStorage)]
    everything = [*tensors, *(tensor for storage in wholes for tensor in storage.inputs)]
    changes = [0] * (len(tensors) + 1)
    for storage in wholes:
        arguments = 0 if isinstance(storage, WholeStorage) else sum(tensor.nbytes for tensor in storage.inputs)
        changes[first[storage]] += storage.size + arguments
        changes[first[storage] + 1] -= arguments
        changes[last[storage] + 1] -= storage.size
    read = sum(copy.fetched_bytes() for tensor in everything for copy in _file_copies(tensor, by_tile=True))
    return read, max(itertools.accumulate(changes)) + _working_bytes(everything)


def needs_whole_inputs(tensor: Readable) -> bool:
    """Whether reading even a small part means running a function, such as a user's, on whole tensors."""
    computed = (storage for storage in _computed_storages([tensor]) if isinstance(storage, ComputedStorage))
    return any(storage.inputs and not isinstance(storage, WholeStorage) for storage in computed)


def _working_bytes(tensors: Iterable[Readable]) -> int:
    """A bound on the memory that the copy threads compute in."""
    total = largest = 0
    for tensor in tensors:
        for copy in _copies(tensor):
            if isinstance(storage := copy.storage, RegionStorage):
                total += storage.size
                largest = max(largest, storage.readers * storage.tile_bytes(copy, is_transposing=True))
    return _WORKING_TILES * min(total, largest)


def _computed_storages(tensors: Iterable[Readable]) -> Iterator[Storage]:
    for storage in {storage for tensor in tensors for storage in tensor.storages()}:
        if isinstance(storage, ComputedStorage | RegionStorage):
            yield storage
            yield from _computed_storages(storage.inputs)


def _file_copies(tensor: Readable, *, by_tile: bool) -> Iterator[Copy]:
    """The copies from files, apart from those for results that exist only whole."""
    for copy in _copies(tensor):
        if isinstance(storage := copy.storage, RegionStorage):
            for _, region in storage.tiles(copy, 0 if by_tile else storage.size):
                for part in storage.parts_for(region):
                    yield from _file_copies(part, by_tile=by_tile)
        elif not isinstance(storage, MemoryStorage | ComputedStorage):
            yield copy


def _copies(tensor: Readable) -> Iterator[Copy]:
    # This array takes no memory.
    out = np.broadcast_to(np.empty((), tensor.dtype), tensor.shape)
    return (copy.in_file_order() for copy in tensor.copies(out))
