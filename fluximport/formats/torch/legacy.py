"""What `torch.save` wrote before PyTorch 1.6: five pickles, then the storages. And plain pickles."""

from functools import partial
from typing import Any

from fluximport.formats.reading import Reading, Refusal, cut_short
from fluximport.formats.streams import Window
from fluximport.formats.torch.pickles import objects, views
from fluximport.formats.torch.pickles.machine import Machine
from fluximport.formats.torch.pickles.nodes import Global, TorchStorage
from fluximport.formats.torch.pickles.tree import Members, TreeBuilder
from fluximport.tensors import Storage

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001


def tree_builder(file: Storage, reading: Reading, members: Members = objects.module_members) -> TreeBuilder:
    """A builder that can read the storages of `pickle.dump`, each of which is a whole legacy file."""
    # Each is in the file once. More than that is the same bytes, parsed again and again.
    left = 4 * file.size

    def unpack(embedded: Storage) -> TorchStorage:
        nonlocal left
        left -= embedded.size
        if left < 0 or not isinstance(storage := load_pickled(embedded), TorchStorage):
            raise Refusal("a storage that is embedded in the pickle is damaged, or repeated too many times")
        return storage

    return TreeBuilder(file.name, reading, unpack, members)


def load_pickled(file: Storage) -> Any:
    """The graph of a legacy file's object, or of a plain pickle."""
    machine = Machine(file)
    first = machine.load()
    if type(first) is not int or first != _MAGIC:
        if (end := machine.stream.tell()) < file.size:
            raise Refusal(f"its pickle ends at byte {end} of {file.size}, and the rest is in no known format")
        return first
    if machine.load() != _VERSION:
        raise Refusal(f"its legacy format version is not {_VERSION}")
    machine.load()
    storages = _Storages(file)
    graph = machine.load(storages.resolve)
    storages.place(machine.load(), machine.stream.tell())
    return graph


class _Storages:
    """The pickle tells each storage's size, and only the list after it their order."""

    def __init__(self, file: Storage) -> None:
        self._file = file
        self._windows: dict[str, Window] = {}
        self._starts: dict[str, int] = {}

    def resolve(self, identifier: Any) -> TorchStorage | Global:
        match identifier:
            case "module", Global() as cls, *_:
                return cls
            case "storage", cls, str(key), _, count, window:
                kind = views.storage_kind(cls)
                size = views.storage_bytes(kind, count)
                if key not in self._windows:
                    self._windows[key] = Window(self._file, partial(self._locate, key, count), size)
                if self._windows[key].size != size:
                    raise Refusal(f"storage {key} is given two sizes")
                storage = TorchStorage(self._windows[key], kind)
                return storage if window is None else storage_view(storage, window)
        raise views.not_a_storage(identifier)

    def place(self, keys: Any, offset: int) -> None:
        is_text = isinstance(keys, list) and all(type(key) is str for key in keys)
        if not is_text or len(keys) != len(self._windows) or set(keys) != self._windows.keys():
            raise Refusal("its list of storages does not match those that its tensors use")
        for key in keys:
            self._starts[key] = offset + 8
            offset += 8 + self._windows[key].size
        if offset > self._file.size:
            raise cut_short(self._file.size, offset)

    def _locate(self, key: str, count: int) -> int:
        start = self._starts[key]
        if (found := int.from_bytes(self._file.read(start - 8, 8), "little")) != count:
            raise Refusal(f"storage {key} should have {count} elements, but the file says {found}")
        return start


def storage_view(root: TorchStorage, window: Any) -> TorchStorage:
    """A storage that is part of another. `window` ends with its offset and length, in elements."""
    if type(window) is not tuple or len(window) < 3:
        raise Refusal("a view of a storage has no offset and length")
    start, size = (views.storage_bytes(root.kind, count) for count in window[-2:])
    if start + size > root.data.size:
        raise Refusal(f"a view needs {start + size} bytes of a storage that has {root.data.size}")
    return TorchStorage(Window(root.data, start, size), root.kind)
