"""Writing a flat state dict as `torch.save` would, without PyTorch."""

import os
import pickle
import struct
import zipfile
from collections.abc import Hashable, Iterable, Mapping
from typing import IO

from fluximport.errors import CheckpointError
from fluximport.formats import dtypes
from fluximport.formats.archive import LOCAL_HEADER
from fluximport.formats.larger_model import sizes_of
from fluximport.formats.output_kinds import STATE_DICT, guarding_weights, state_dict_under
from fluximport.formats.tensor_bytes import check_tensors, stored_bytes, write_data
from fluximport.progress import Advance, unreported
from fluximport.storage.messages import about
from fluximport.storage.output import OutputKind, resolve_output
from fluximport.tensors import Copier, LazyTensor
from fluximport.tensors.shapes import row_major_strides

_ALIGNMENT = 64
_ZIP64_FIELD_BYTES = 20
_ZIP64_FROM = 1 << 30
_STORAGE_CLASSES = {name: storage for storage, name in dtypes.STORAGES.items()}
_TORCH_NAMES = {name: name for name in dtypes.TORCH_NAMES} | {dtypes.FLOAT4: dtypes.TORCH_FLOAT4}


def write_torch_zip(
    path: str | os.PathLike[str],
    tensors: Mapping[str, LazyTensor],
    *,
    kind: OutputKind | None = None,
    key: str | None = None,
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write a file for `torch.load`. Tensors of equal identity share a storage, and so stay tied.

    With a `key`, the file holds `{key: state_dict, **metadata}`. By default it replaces only a state dict that is not
    a larger model.
    """
    kind = kind or guarding_weights(STATE_DICT if key is None else state_dict_under(key), sizes_of(tensors), key)
    check_tensors(path, tensors)
    storages: dict[Hashable, str] = {}
    stored: dict[str, LazyTensor] = {}
    entries = []
    for name, tensor in tensors.items():
        if tensor.dtype.name not in _TORCH_NAMES:
            raise CheckpointError(about(str(path), f"{name} is {tensor.dtype}, which PyTorch cannot save"))
        storage = storages.setdefault(tensor.identity, str(len(storages)))
        stored.setdefault(storage, tensor)
        entries.append(_text(name) + _tensor(tensor, storage))
    pickled = _ordered_dict() + pickle.MARK + b"".join(entries) + pickle.SETITEMS
    if key is not None:
        beside = b"".join(_text(name) + _text(text) for name, text in (metadata or {}).items())
        pickled = pickle.EMPTY_DICT + pickle.MARK + _text(key) + pickled + beside + pickle.SETITEMS
    records = {
        "data.pkl": pickle.PROTO + b"\x02" + pickled + pickle.STOP,
        "byteorder": b"little",
        "version": b"3\n",
    }
    with (
        resolve_output(path).write(kind) as file,
        zipfile.ZipFile(file, "w") as archive,
        Copier(stored.values()) as copier,
    ):
        for name, data in records.items():
            with _open_aligned(archive, file.tell(), name, len(data)) as member:
                member.write(data)
        for storage, tensor in stored.items():
            with _open_aligned(archive, file.tell(), f"data/{storage}", stored_bytes(tensor)) as member:
                write_data(member, tensor, copier, advance)
    advance(sum(tensor.nbytes for tensor in tensors.values()) - sum(tensor.nbytes for tensor in stored.values()))


def _open_aligned(archive: zipfile.ZipFile, offset: int, name: str, size: int) -> IO[bytes]:
    """Pad the local header as PyTorch does, so that a mapped storage is aligned."""
    member = zipfile.ZipInfo(f"archive/{name}")
    is_large = size >= _ZIP64_FROM
    unpadded = offset + LOCAL_HEADER.size + len(member.filename) + 4 + is_large * _ZIP64_FIELD_BYTES
    padding = -unpadded % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    return archive.open(member, "w", force_zip64=is_large)


def _tensor(tensor: LazyTensor, key: str) -> bytes:
    shape = tensor.shape
    if tensor.dtype.name == dtypes.FLOAT4:
        shape = (*shape[:-1], shape[-1] // 2)
    # Newer dtypes have no storage class: they count bytes, and name the dtype apart.
    if typed := _STORAGE_CLASSES.get(tensor.dtype.name):
        function, cls, count, last = "_rebuild_tensor_v2", _global("torch", typed), tensor.size, b""
    else:
        function, cls = "_rebuild_tensor_v3", _global("torch.storage", "UntypedStorage")
        count, last = stored_bytes(tensor), _global("torch", _TORCH_NAMES[tensor.dtype.name])
    storage = _tuple([_text("storage"), cls, _text(key), _text("cpu"), _integer(count)]) + pickle.BINPERSID
    strides = row_major_strides(tuple(max(size, 1) for size in shape), 1)
    view = [storage, _integer(0), _tuple(map(_integer, shape)), _tuple(map(_integer, strides))]
    arguments = _tuple([*view, pickle.NEWFALSE, _ordered_dict(), last])
    return _global("torch._utils", function) + arguments + pickle.REDUCE


def _ordered_dict() -> bytes:
    return _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _text(text: str) -> bytes:
    data = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    if value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + struct.pack("<Bq", 8, value)
