"""Writing safetensors, one slab at a time. The library's own writer needs every array at once."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import IO

from fluximport.errors import CheckpointError
from fluximport.formats import dtypes, limits
from fluximport.formats.output_kinds import STATE_DICT
from fluximport.formats.tensor_bytes import check_tensors, stored_bytes, write_data
from fluximport.progress import Advance, unreported
from fluximport.storage.messages import about
from fluximport.storage.output import Kind, Output, resolve_output
from fluximport.tensors import Copier, LazyTensor

Tensors = Mapping[str, LazyTensor]

_CODES = {name: code for code, name in dtypes.SAFETENSORS.items()}
_INDEX = ".index.json"


def write_safetensors(
    path: str | os.PathLike[str],
    tensors: Tensors,
    *,
    kind: Kind = STATE_DICT,
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write one file, which replaces an earlier one of this kind only once it is whole."""
    header = _header(path, tensors, metadata)
    with resolve_output(path).write(kind) as file, Copier(tensors.values()) as copier:
        _write(file, header, tensors, copier, advance)


def write_safetensors_shards(
    folder: str | os.PathLike[str],
    tensors: Tensors,
    *,
    max_shard_bytes: int,
    stem: str = "model",
    files: Mapping[str, bytes] | None = None,
    also_remove: Collection[str] = (),
    metadata: Mapping[str, str] | None = None,
    advance: Advance = unreported,
) -> None:
    """Write the weights of a Hugging Face folder in place of earlier ones of this stem, and leave its other files.

    As in transformers, weights that fit one shard become `STEM.safetensors`, with no index. In the same step,
    `files` replace the files of those names, and those in `also_remove` go.
    """
    output, files = resolve_output(folder), dict(files or {})
    groups = _group(tensors, max_shard_bytes)
    count, single = len(groups), f"{stem}.safetensors"
    names = [f"{stem}-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [single]
    shards = dict(zip(names, groups, strict=True))
    headers = {name: _header(folder, shard, metadata) for name, shard in shards.items()}
    if count > 1:
        index = {
            "metadata": {"total_size": sum(map(stored_bytes, tensors.values()))},
            "weight_map": {tensor: name for name, shard in shards.items() for tensor in shard},
        }
        files[single + _INDEX] = json.dumps(index, indent=2).encode() + b"\n"
    earlier = weight_files(output, stem)
    for name in dict.fromkeys([*earlier, *names]):
        (output / name).check_file(None if name.endswith(_INDEX) else STATE_DICT)
    replaces = {*earlier, *names, *files, *also_remove}
    output.check_files(names, replaces)
    with (
        output.write_files(replaces=replaces, entry_points=(single, single + _INDEX)) as staging,
        Copier(tensors.values()) as copier,
    ):
        for name, shard in shards.items():
            with staging.write(name) as file:
                _write(file, headers[name], shard, copier, advance)
        for name, data in files.items():
            with staging.write(name) as file:
                file.write(data)


def weight_files(folder: Output, stem: str = "model") -> list[str]:
    """The files of a folder that `write_safetensors_shards` replaces."""
    names, single = folder.files(), f"{stem}.safetensors"
    pattern = re.escape(stem) + r"-\d{5,}-of-(\d{5,})\.safetensors"
    totals = {name: int(found[1]) for name in names if (found := re.fullmatch(pattern, name))}
    counts = Counter(totals.values())
    index = (folder / (single + _INDEX)).read_bytes() if single + _INDEX in names else b""
    # A stray shard, which is in no index and in no whole set, is not part of an earlier output.
    shards = {name for name, total in totals.items() if counts[total] == total or name.encode() in index}
    return [name for name in names if name in shards or name in (single, single + _INDEX)]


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


def _write(file: IO[bytes], header: bytes, tensors: Tensors, copier: Copier, advance: Advance) -> None:
    file.write(header)
    for name in _data_order(tensors):
        write_data(file, tensors[name], copier, advance)
