"""One state dict that is spread over several files, and the index that lists them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fluximport.formats import limits
from fluximport.formats.reading import FileContents, Reading, Refusal, parse_json, path_inside
from fluximport.storage.folder import Folder
from fluximport.tensors import Storage
from fluximport.text import listing

SHARD_NUMBER = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5,9})(?=\.)")

ReadFile = Callable[[Storage, Reading], FileContents]


class ShardIndex(NamedTuple):
    shard_of: Mapping[str, str]
    """For each tensor's name, the file that holds it."""
    shards: list[str]
    is_switching: bool = False
    """Set by an export while it turns a single file into shards, or the reverse. The single file is whole."""

    @classmethod
    def read(cls, index: Storage) -> "ShardIndex":
        if index.size > limits.HEADER_BYTES:
            raise Refusal(f"a JSON file of {index.size} bytes passes the limit of {limits.HEADER_BYTES}")
        values = parse_json(index.read(0, index.size), "the shard index")
        if not isinstance(values, dict) or "weight_map" not in values:
            raise Refusal("it is a JSON file with no weight_map, so neither a checkpoint nor a shard index")
        shard_of, metadata = values["weight_map"], values.get("metadata")
        if not isinstance(shard_of, dict) or not all(isinstance(member, str) for member in shard_of.values()):
            raise Refusal("the index's weight_map does not map tensor names to file names")
        paths = {member: path_inside(member, "shard") for member in dict.fromkeys(shard_of.values())}
        is_switching = isinstance(metadata, dict) and metadata.get("switching") is True
        shards = list(dict.fromkeys(paths.values()))
        return cls({name: paths[member] for name, member in shard_of.items()}, shards, is_switching)


def whole_sets(members: Iterable[str]) -> list[list[str]]:
    """The sets of files, named as `model-00001-of-00003.bin` is, of which no number is missing."""
    sets: defaultdict[tuple[str, int, str], dict[int, str]] = defaultdict(dict)
    for member in members:
        if found := SHARD_NUMBER.search(member):
            sets[member[: found.start()], int(found["count"]), member[found.end() :]][int(found["number"])] = member
    return [
        sorted(files.values())
        for (_, count, _), files in sets.items()
        if len(files) == count and sorted(files) == list(range(1, count + 1))
    ]


def read_shards(index: ShardIndex, folder: Folder, reading: Reading, read_file: ReadFile) -> FileContents:
    files = _open_shards(index.shards, folder, reading)
    read = dict(zip(index.shards, folder.map(lambda file: read_file(file, reading), files), strict=True))
    folder.check_unchanged()
    for member, contents in read.items():
        if not isinstance(contents.tree, dict):
            raise Refusal(f"the shard {member} is not a state dict")
    tree: dict[Any, Any] = {}
    for name, member in index.shard_of.items():
        if name not in read[member].tree:
            raise Refusal(f"the index puts {name} in {member}, which does not hold it")
        tree[name] = read[member].tree[name]
    metadata: dict[str, str] = {}
    for member, contents in read.items():
        metadata |= contents.metadata
        for name in (name for name in contents.tree if name not in index.shard_of):
            if name in tree:
                raise Refusal(f"{name} is in {member} and in another shard, and no index says which to read")
            tree[name] = contents.tree[name]
    return FileContents(tree, metadata)


def read_without_index(member: str, folder: Folder, reading: Reading, read_file: ReadFile) -> FileContents | None:
    """The whole set of shards that `member` is the first of. None if it is not."""
    for shards in whole_sets(folder.members()):
        if shards[0] == member:
            return read_shards(ShardIndex({}, shards), folder, reading, read_file)
    return None


def _open_shards(members: Sequence[str], folder: Folder, reading: Reading) -> list[Storage]:
    try:
        return reading.open_named_files(folder, members, "shard")
    except Refusal as missing:
        endings = tuple({"." + member.rpartition(".")[2] for member in members})
        others = [shards for shards in whole_sets(folder.members()) if shards[0].endswith(endings)]
        if not others or others[0][0] in members:
            raise
        raise Refusal(
            f"{missing}. The folder has a whole set of other shards, {listing(others[0], 2)}, so the index and those "
            "are from different saves. To read those shards, delete the index and open the folder."
        ) from None
