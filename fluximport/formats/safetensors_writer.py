"""Writing safetensors, one slab at a time. The library's own writer needs every array at once."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fluximport.errors import CheckpointError
from fluximport.formats import dtypes, limits
from fluximport.formats.tensor_bytes import check_tensors, stored_bytes, write_data
from fluximport.progress import Advance, unreported
from fluximport.storage.messages import about
from fluximport.storage.output import atomic_output, remove, sync, temporary_sibling, writing_to
from fluximport.tensors import LazyTensor

Tensors = Mapping[str, LazyTensor]

_CODES = {name: code for code, name in dtypes.SAFETENSORS.items()}
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")


def write_safetensors(
    path: str | os.PathLike[str],
    tensors: Tensors,
    *,
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write one file, which replaces `path` only once it is whole."""
    header = _header(path, tensors, metadata)
    with atomic_output(path) as temporary:
        _write(temporary, header, tensors, advance)


def write_safetensors_shards(
    folder: str | os.PathLike[str],
    tensors: Tensors,
    *,
    max_shard_bytes: int,
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write the weights of a transformers folder, and leave its other files alone.

    As in transformers, weights that fit one shard become `model.safetensors`, with no index.
    """
    groups = _group(tensors, max_shard_bytes)
    count = len(groups)
    names = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [_SINGLE]
    shards = dict(zip(names, groups, strict=True))
    headers = {name: _header(folder, shard, metadata) for name, shard in shards.items()}

    def fill(staging: Path) -> None:
        staging.mkdir()
        for name, shard in shards.items():
            _write(staging / name, headers[name], shard, advance)
        if count > 1:
            index = {
                "metadata": {"total_size": sum(map(stored_bytes, tensors.values()))},
                "weight_map": {tensor: name for name, shard in shards.items() for tensor in shard},
            }
            (staging / _INDEX).write_text(json.dumps(index, indent=2) + "\n")

    target = Path(folder).expanduser()
    if not os.path.lexists(target):
        with atomic_output(folder) as temporary:
            fill(temporary)
        return
    staging = temporary_sibling(target / "model")
    try:
        with writing_to(folder):
            fill(staging)
            _swap(staging, target)
    finally:
        remove(staging)


def _swap(staging: Path, folder: Path) -> None:
    """Move the old weights out, entry point first, and the new ones in, entry point last.

    In between, no reader finds a model. A failure undoes the moves; a kill leaves the old files in a hidden
    folder.
    """
    old = temporary_sibling(folder / "model", "old")
    shards = sorted(path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name))
    leaving = [name for name in (_INDEX, _SINGLE) if os.path.lexists(folder / name)] + shards
    arriving = sorted((path.name for path in staging.iterdir()), key=lambda name: name == _INDEX)
    for name in arriving:
        sync(staging / name)
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(staging / name, folder / name) for name in arriving]
    begun = []
    try:
        old.mkdir()
        for source, destination in moves:
            begun.append((source, destination))
            source.rename(destination)
        sync(folder)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                destination.rename(source)
        remove(old)
        raise
    remove(old)


def _group(tensors: Tensors, max_bytes: int) -> list[dict[str, LazyTensor]]:
    groups: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + stored_bytes(tensor) > max_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += stored_bytes(tensor)
    return groups


def _data_order(tensors: Tensors) -> list[str]:
    """Widest elements first, which keeps every tensor aligned. The header keeps the caller's order."""
    return sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)


def _header(path: str | os.PathLike[str], tensors: Tensors, metadata: Mapping[str, str] | None) -> bytes:
    check_tensors(path, tensors)
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    entries |= dict.fromkeys(tensors)
    offset = 0
    for name in _data_order(tensors):
        tensor = tensors[name]
        if name == "__metadata__":
            raise CheckpointError(about(str(path), "safetensors reserves the name __metadata__"))
        if tensor.dtype.name not in _CODES:
            raise CheckpointError(about(str(path), f"{name} is {tensor.dtype}, which safetensors cannot hold"))
        end = offset + stored_bytes(tensor)
        entries[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(entries, separators=(",", ":"), default=int).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.HEADER_BYTES:
        raise CheckpointError(about(str(path), f"its header would pass {limits.HEADER_BYTES} bytes"))
    return len(text).to_bytes(8, "little") + text


def _write(path: Path, header: bytes, tensors: Tensors, advance: Advance) -> None:
    with path.open("wb") as file:
        file.write(header)
        for name in _data_order(tensors):
            write_data(file, tensors[name], advance)
