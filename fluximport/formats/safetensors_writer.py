"""Writing safetensors, one slab at a time. The library's own writer needs every array at once."""

import json
import os
from collections.abc import Callable, Mapping
from typing import IO

from fluximport.errors import CheckpointError
from fluximport.formats import dtypes, limits
from fluximport.formats.earlier_weights import INDEX_SUFFIX, check_earlier_weights, weight_files
from fluximport.formats.larger_model import sizes_of
from fluximport.formats.output_kinds import STATE_DICT, guarding_weights
from fluximport.formats.tensor_bytes import check_tensors, stored_bytes, write_data
from fluximport.progress import Advance, unreported
from fluximport.storage.messages import about
from fluximport.storage.output import FolderChange, OutputKind, resolve_output
from fluximport.tensors import Copier, LazyTensor

Tensors = Mapping[str, LazyTensor]

_CODES = {name: code for code, name in dtypes.SAFETENSORS.items()}


def write_safetensors(
    path: str | os.PathLike[str],
    tensors: Tensors,
    *,
    kind: OutputKind | None = None,
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write one file, which replaces an earlier one of this kind only once it is whole.

    By default it replaces only a state dict that is not a larger model.
    """
    kind = kind or guarding_weights(STATE_DICT, sizes_of(tensors))
    header = _header(path, tensors, metadata)
    with resolve_output(path).write(kind) as file, Copier(tensors.values()) as copier:
        _write(file, header, tensors, copier, advance)


def write_safetensors_shards(
    folder: str | os.PathLike[str],
    tensors: Tensors,
    *,
    max_shard_bytes: int,
    stem: str = "model",
    small_files: Callable[[], Mapping[str, bytes]] = dict,
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write the weights of a Hugging Face folder in place of earlier ones of this stem, and leave its other files.

    As in transformers, weights that fit one shard become `STEM.safetensors`, with no index. `small_files` gives the
    files to write in the same step, such as a config. It may look at the folder and raise, since it is called again
    at the last moment.
    """
    output = resolve_output(folder)
    groups = _group(tensors, max_shard_bytes)
    count, single = len(groups), f"{stem}.safetensors"
    names = [f"{stem}-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [single]
    shards = dict(zip(names, groups, strict=True))
    headers = {name: _header(folder, shard, metadata) for name, shard in shards.items()}

    def judge() -> FolderChange:
        check_earlier_weights(output, stem, names, sizes_of(tensors))
        return FolderChange({*weight_files(output, stem), *names}, small_files())

    with (
        output.write_files(judge, entry_points=(single, single + INDEX_SUFFIX)) as staging,
        Copier(tensors.values()) as copier,
    ):
        for name, shard in shards.items():
            with staging.write(name) as file:
                _write(file, headers[name], shard, copier, advance)
        if count > 1:
            index = {
                "metadata": {"total_size": sum(map(stored_bytes, tensors.values()))},
                "weight_map": {tensor: name for name, shard in shards.items() for tensor in shard},
            }
            with staging.write(single + INDEX_SUFFIX) as file:
                file.write(json.dumps(index, indent=2).encode() + b"\n")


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
    """The order of the tensors' data: widest elements first, which keeps every tensor aligned."""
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


def _write(file: IO[bytes], header: bytes, tensors: Tensors, copier: Copier, advance: Advance) -> None:
    file.write(header)
    for name in _data_order(tensors):
        write_data(file, tensors[name], copier, advance)
