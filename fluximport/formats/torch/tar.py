"""PyTorch's first format: a tar of storages, tensors and a pickle."""

import struct
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import FileContents, Reading, Refusal
from fluximport.formats.torch.legacy import storage_view, tree_builder
from fluximport.formats.torch.pickles import views
from fluximport.formats.torch.pickles.machine import Machine
from fluximport.formats.torch.pickles.nodes import Global, TorchStorage
from fluximport.tensors import LazyTensor, Storage

TORCH_MEMBERS = {"storages", "tensors", "pickle"}


def read_torch_tar(file: Storage, members: dict[str, Storage], reading: Reading) -> FileContents:
    storages = _storages(Machine(members["storages"]))
    objects: dict[str, Any] = {**storages, **_tensors(Machine(members["tensors"]), storages)}

    def resolve(identifier: Any) -> Any:
        match identifier:
            case Global() as cls, *_:
                return cls
        return _look_up(objects, identifier)

    return tree_builder(file, reading).contents(Machine(members["pickle"]).load(resolve))


def _key(key: Any) -> str:
    if type(key) not in (int, str):
        raise Refusal("a key of a storage or a tensor is not a number")
    return str(key)


def _look_up(table: dict[str, Any], key: Any) -> Any:
    if _key(key) not in table:
        raise Refusal(f"it refers to the storage or tensor {key}, which it does not hold")
    return table[_key(key)]


def _count(machine: Machine) -> int:
    count = machine.load()
    if type(count) is not int or not 0 <= count <= limits.OBJECTS:
        raise Refusal("its count of storages or tensors is damaged")
    return count


def _triple(machine: Machine) -> tuple[Any, ...]:
    record = machine.load()
    if type(record) is not tuple or len(record) != 3:
        raise Refusal("its record of a storage or a tensor is damaged")
    return record


def _storages(machine: Machine) -> dict[str, TorchStorage]:
    storages = {}
    for _ in range(_count(machine)):
        key, _, cls = _triple(machine)
        kind = views.storage_kind(cls)
        storages[_key(key)] = TorchStorage(machine.skip(views.storage_bytes(kind, machine.unsigned(8))), kind)
    windows = machine.load()
    if not isinstance(windows, list) or not all(type(row) is tuple and len(row) == 4 for row in windows):
        raise Refusal("its list of storage views is damaged")
    return storages | {_key(row[0]): storage_view(_look_up(storages, row[1]), row) for row in windows}


def _tensors(machine: Machine, storages: dict[str, TorchStorage]) -> dict[str, LazyTensor]:
    tensors = {}
    for _ in range(_count(machine)):
        key, storage_key, _ = _triple(machine)
        # The rank was written as 8 bytes, of which the upper 4 are arbitrary.
        rank = machine.unsigned(8) & 0xFFFFFFFF
        if rank > limits.RANK:
            raise Refusal(f"a tensor's rank, {rank}, passes the limit of {limits.RANK}")
        *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", machine.take(16 * rank + 8))
        tensors[_key(key)] = views.view(_look_up(storages, storage_key), offset, sizes[:rank], sizes[rank:])
    return tensors
