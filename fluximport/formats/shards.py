"""An index that spreads one state dict over several files."""

from collections.abc import Callable
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import Contents, Reading, Refusal, parse_json
from fluximport.storage.folder import Folder
from fluximport.tensors import Storage


def read_shards(
    index: Storage, folder: Folder, reading: Reading, read_file: Callable[[Storage, Reading], Contents]
) -> Contents:
    shard_of = _weight_map(index)
    members = list(dict.fromkeys(shard_of.values()))
    files = dict(zip(members, reading.open_named_files(folder, members, "shard"), strict=True))
    distinct = list(dict.fromkeys(files.values()))
    read = dict(zip(distinct, folder.map(lambda file: read_file(file, reading), distinct), strict=True))
    folder.check_unchanged()
    shards: dict[str, dict[Any, Any]] = {}
    for member, file in files.items():
        if not isinstance(read[file].tree, dict):
            raise Refusal(f"the shard {member} is not a state dict")
        shards[member] = read[file].tree
    tree = {}
    for name, member in shard_of.items():
        if name not in shards[member]:
            raise Refusal(f"the index puts {name} in {member}, which does not hold it")
        tree[name] = shards[member][name]
    metadata: dict[str, str] = {}
    for file, contents in read.items():
        metadata |= contents.metadata
        for name in (name for name in contents.tree if name not in shard_of):
            if name in tree:
                raise Refusal(f"{name} is in {file.name} and in another shard, and the index names neither")
            tree[name] = contents.tree[name]
    return Contents(tree, metadata)


def _weight_map(index: Storage) -> dict[str, str]:
    if index.size > limits.HEADER_BYTES:
        raise Refusal(f"a JSON file of {index.size} bytes passes the limit of {limits.HEADER_BYTES}")
    match parse_json(index.read(0, index.size), "the shard index"):
        case {"weight_map": dict(shard_of)} if all(isinstance(member, str) for member in shard_of.values()):
            return shard_of
        case {"weight_map": _}:
            raise Refusal("the index's weight_map does not map tensor names to file names")
    raise Refusal("it is a JSON file with no weight_map, so neither a checkpoint nor a shard index")
