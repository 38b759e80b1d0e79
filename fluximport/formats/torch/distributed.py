"""Folders of `torch.distributed.checkpoint`: a pickle that says where each chunk of each tensor lies."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from fluximport.formats import dtypes, limits
from fluximport.formats.archive import SIGNATURE
from fluximport.formats.dtypes import DType
from fluximport.formats.reading import (
    FileContents,
    Reading,
    Refusal,
    checked_shape,
    checked_sizes,
    cut_short,
    errors_about,
)
from fluximport.formats.streams import Window
from fluximport.formats.torch.chunks import Chunk, assemble
from fluximport.formats.torch.legacy import load_pickled
from fluximport.formats.torch.pickles import views
from fluximport.formats.torch.pickles.nodes import Global, Pairs, PickledCall, attribute, unwrap_size
from fluximport.formats.torch.zip import read_torch_zip
from fluximport.storage.folder import Folder
from fluximport.tensors import ComputedStorage, FilePlace, LazyTensor, Storage, Strided, unreadable
from fluximport.tensors.shapes import Shape
from fluximport.text import format_shape

_COMPRESSED = "it was saved through a stream transform, such as zstd, which is not supported"


def is_distributed(graph: Any) -> bool:
    match graph:
        case PickledCall(Global(_, "Metadata") as cls):
            return cls.is_from("torch.distributed")
    return False


def read_distributed(graph: PickledCall, name: str, folder: Folder, reading: Reading) -> FileContents:
    ranks = [graph, *_other_ranks(folder, reading)] if name.endswith("__0.metadata") else [graph]
    if len(ranks) > 1:
        reading.remarks.append("each rank saved on its own; what several of them hold is read from the first")
    records = _DataFiles(ranks, folder, reading)
    tree: dict[Any, Any] = {}
    branches: set[int] = set()
    done = set()
    for rank in ranks:
        paths = _field(rank, "planner_data")
        paths = paths.named() if isinstance(paths, Pairs) else {}
        entries = _dict(rank, "state_dict_metadata").named()
        # The entries are in the order of the ranks that wrote them. The paths keep that of the state dict.
        for key in (*paths, *entries):
            if key in done or key not in entries:
                continue
            done.add(key)
            try:
                value = records.value(key, entries[key])
                if isinstance(value, LazyTensor):
                    value = reading.admit(value, folder.name, key.__str__)
                _insert(tree, paths.get(key), key, value, branches)
            except Refusal as refusal:
                raise Refusal(f"{key}: {refusal}") from None
    folder.check_unchanged()
    return FileContents(_with_lists(tree, branches | {id(tree)}))


def _other_ranks(folder: Folder, reading: Reading) -> Iterator[Any]:
    for rank in itertools.count(1):
        try:
            file = reading.adopt(folder.open(f"__{rank}.metadata"))
        except FileNotFoundError:
            return
        with errors_about(file.name):
            yield load_pickled(file)


def _field(node: Any, name: str) -> Any:
    return unwrap_size(attribute(node.state, name)) if isinstance(node, PickledCall) else None


def _dict(node: Any, name: str) -> Pairs:
    if not isinstance(pairs := _field(node, name), Pairs):
        raise Refusal(f"the metadata has no {name}")
    return pairs


class _DataFiles:
    """The byte ranges of the .distcp files. Each is a whole `torch.save` zip of one chunk or one object."""

    def __init__(self, ranks: Sequence[Any], folder: Folder, reading: Reading) -> None:
        self._folder = folder
        self._reading = reading
        self._places: dict[tuple[str, Shape | None], Any] = {}
        self._entries: dict[str, list[Any]] = {}
        self._chunks = 0
        for rank in ranks:
            for index, place in _dict(rank, "storage_data").items():
                key, offsets = _field(index, "fqn"), _field(index, "offset")
                if type(key) is not str:
                    raise Refusal("an entry of storage_data has no name")
                corner = None if offsets is None else checked_sizes(offsets, "a chunk's offset")
                self._places.setdefault((key, corner), place)
            for key, entry in _dict(rank, "state_dict_metadata").named().items():
                self._entries.setdefault(key, []).append(entry)

    def value(self, key: str, entry: Any) -> Any:
        if _field(entry, "size") is not None:
            return self._tensor(key, entry)
        if (record := self._record(key, None)) is None:
            return f"<{_COMPRESSED}>"
        # Parsing costs far more than the bytes do, and many names could point at one record.
        self._reading.require(limits.EXPANSION_RATIO * record.size, "it")
        with errors_about(record.name):
            return read_torch_zip(record, self._reading).tree

    def _tensor(self, key: str, entry: Any) -> LazyTensor:
        shape = checked_shape(_field(entry, "size"))
        match _field(entry, "properties"):
            case PickledCall(state=(Global() as declared, *_)):
                pass
            case properties:
                declared = _field(properties, "dtype")
        dtype = dtypes.from_torch(declared.name) if isinstance(declared, Global) else None
        if dtype is None:
            return views.absent(shape, None, "its dtype is not supported in a distributed checkpoint")
        chunks = {}
        for corner, sizes in self._boxes(key, len(shape)):
            if corner not in chunks and 0 not in sizes:
                if (record := self._record(key, corner)) is None:
                    return unreadable(shape, dtype, _COMPRESSED)
                storage = _ChunkStorage(record, key, sizes, dtype, self._reading)
                chunks[corner] = Chunk(corner, Strided.row_major(storage, 0, sizes, dtype))
        whole = assemble(list(chunks.values()), shape, dtype)
        return unreadable(shape, dtype, "its chunks overlap, or leave a gap") if whole is None else whole

    def _boxes(self, key: str, rank: int) -> Iterator[tuple[Shape, Shape]]:
        for entry in self._entries[key]:
            if not isinstance(chunks := _field(entry, "chunks"), list):
                raise Refusal("it has no list of chunks")
            self._chunks += len(chunks)
            if self._chunks > limits.CHUNKS:
                raise Refusal(f"the chunks pass the limit of {limits.CHUNKS}")
            for chunk in chunks:
                corner = checked_sizes(_field(chunk, "offsets"), "a chunk's offset")
                sizes = checked_shape(_field(chunk, "sizes"))
                if len(corner) != rank or len(sizes) != rank:
                    raise Refusal("a chunk's rank is not the tensor's")
                yield corner, sizes

    def _record(self, key: str, corner: Shape | None) -> Storage | None:
        """The bytes of one chunk or object. It is None if they are compressed."""
        if (place := self._places.get((key, corner))) is None:
            raise Refusal("the metadata does not say where its data is")
        if _field(place, "transform_descriptors"):
            return None
        file = self._reading.open_named(self._folder, _field(place, "relative_path"), "data file")
        start, length = checked_sizes([_field(place, "offset"), _field(place, "length")], "its byte range")
        if start + length > file.size:
            with errors_about(file.name):
                raise cut_short(file.size, start + length)
        return Window(file, start, length)


class _ChunkStorage(Window):
    """A chunk's row-major bytes. Its zip is parsed when it is first read, so a host parses only its own."""

    def __init__(self, record: Storage, key: str, shape: Shape, dtype: DType, reading: Reading) -> None:
        super().__init__(record, 0, math.prod(shape) * dtype.itemsize)
        self._key, self._shape, self._dtype, self._reading = key, shape, dtype, reading
        if reading.verify:
            self.resolve()

    @cached_property
    def _bytes(self) -> Storage:
        with errors_about(f"{self.name}: {self._key}"):
            try:
                tensor = read_torch_zip(self._parent, self._reading).tree
            except Refusal:
                if self._parent.read(0, min(self._parent.size, len(SIGNATURE))) == SIGNATURE:
                    raise
                raise Refusal("a chunk is damaged, or was saved as safetensors, which is not supported") from None
            if not isinstance(tensor, LazyTensor) or (tensor.shape, tensor.dtype) != (self._shape, self._dtype):
                raise Refusal(f"a chunk is not the {self._dtype}{format_shape(self._shape)} of the metadata")
        if isinstance(tensor, Strided) and tensor.is_verbatim():
            return Window(tensor.storage, tensor.offset, self.size)
        return ComputedStorage(self.name, self.size, tensor.read)

    def resolve(self) -> Storage:
        return self._bytes.resolve()

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.resolve().read_into(offset, buffers)

    def in_file(self, offset: int) -> FilePlace | None:
        return self.resolve().in_file(offset)


def _insert(tree: dict[Any, Any], path: Any, key: str, value: Any, branches: set[int]) -> None:
    """Put a value back where it was before the state dict was flattened."""
    path = (key,) if path is None else path
    is_valid = type(path) is tuple and 0 < len(path) <= limits.RANK
    if not is_valid or not all(type(step) in (str, int) for step in path) or ".".join(map(str, path)) != key:
        raise Refusal("its path in planner_data does not spell its name")
    for step in path[:-1]:
        if step not in tree:
            tree[step] = {}
            branches.add(id(tree[step]))
        tree = tree[step]
        if id(tree) not in branches:
            raise Refusal("its name collides with another")
    if path[-1] in tree:
        raise Refusal("its name collides with another")
    tree[path[-1]] = value


def _with_lists(node: Any, branches: set[int]) -> Any:
    """Turn the dicts whose keys are 0, 1, 2 and so on back into the lists that were flattened."""
    if id(node) not in branches:
        return node
    items = {step: _with_lists(child, branches) for step, child in node.items()}
    is_list = items and items.keys() == set(range(len(items)))
    return [items[index] for index in range(len(items))] if is_list else items
