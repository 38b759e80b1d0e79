"""The safetensors that `torch.distributed.checkpoint` writes, one or more for each rank.

A file holds slices under the names of the whole tensors, and its metadata says where each slice begins:

    shard-00001-model-00001-of-00001.safetensors   fc.weight [4, 6], saved_offsets [0, 0]
    shard-00002-model-00001-of-00001.safetensors   fc.weight [4, 6], saved_offsets [4, 0]

Together these are `fc.weight [8, 6]`. No file records the whole shape, or the number of ranks.
"""

import itertools
import re

from fluximport.formats.detect import read_file
from fluximport.formats.reading import (
    FileContents,
    Reading,
    Refusal,
    checked_shape,
    checked_sizes,
    errors_about,
    parse_json,
)
from fluximport.formats.torch.chunks import Chunk, assemble
from fluximport.storage.folder import Folder
from fluximport.tensors import LazyTensor
from fluximport.tensors.shapes import Shape

_NAME = re.compile(r"shard-(?P<rank>\d{5,9})-model-\d{5,9}-of-(?P<count>\d{5})\.safetensors")
# A rank that has nothing of its own writes no file. Where there is no listing, this many in a row end the search.
_LOOK_AHEAD = 8


def with_other_ranks(contents: FileContents, member: str, folder: Folder, reading: Reading) -> FileContents:
    """The whole tensors, given the contents of the file `member`, which has the metadata of such a save."""
    if (named := _NAME.fullmatch(member)) is None:
        refuse_slices(contents)
        return contents
    members = _all_files(folder, member, int(named["count"]))
    if len({name.split("-")[1] for name in members}) < 2:
        raise Refusal(
            "it is one rank's file, and those of the other ranks are not beside it. If there was only one rank, "
            "rename the files without their shard-00001- prefix."
        )
    files = reading.open_named_files(folder, members, "rank's file")
    chunks: dict[str, dict[Shape, Chunk]] = {}
    for file, of_rank in zip(files, folder.map(lambda file: read_file(file, reading), files), strict=True):
        with errors_about(file.name):
            for name, chunk in _chunks_in(of_rank).items():
                chunks.setdefault(name, {}).setdefault(chunk.corner, chunk)
    folder.check_unchanged()
    reading.remarks.append(f"it is joined from the {len(files)} files of its ranks")
    tree = {name: _whole(name, list(by_corner.values())) for name, by_corner in chunks.items()}
    return FileContents(tree, {key: text for key, text in contents.metadata.items() if not key.startswith("DCP_")})


def refuse_slices(contents: FileContents) -> None:
    """For a file whose name leads to no others. A save by one process has the same metadata, with whole tensors."""
    for name, chunk in _chunks_in(contents).items():
        if any(chunk.corner):
            raise Refusal(
                f"it holds only one rank's slice of {name}. Open it beside the files of the other ranks, under the "
                "names that they were saved with, such as shard-00001-model-00001-of-00001.safetensors."
            )


def _all_files(folder: Folder, member: str, count: int) -> list[str]:
    """The files of every rank. Each rank has up to `count`."""
    listed = folder.members()
    if member in listed:
        return sorted(name for name in listed if (found := _NAME.fullmatch(name)) and int(found["count"]) == count)
    members, last_rank = {member}, 0
    for rank in itertools.count(1):
        if rank > last_rank + _LOOK_AHEAD:
            break
        names = [f"shard-{rank:05}-model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        if present := list(itertools.compress(names, folder.map(folder.holds, names))):
            members.update(present)
            last_rank = rank
    return sorted(members)


def _chunks_in(contents: FileContents) -> dict[str, Chunk]:
    if "DCP_SHARDING_INFO" not in contents.metadata:
        raise Refusal("its metadata has no DCP_SHARDING_INFO, to say where its slices belong")
    places = parse_json(contents.metadata["DCP_SHARDING_INFO"].encode(errors="replace"), "its DCP_SHARDING_INFO")
    chunks = {}
    for name, tensor in contents.tree.items():
        match places.get(name) if isinstance(places, dict) else None:
            case {"saved_offsets": offsets}:
                chunks[name] = Chunk(checked_sizes(offsets, f"the saved_offsets of {name}"), tensor)
            case _:
                chunks[name] = Chunk((0,) * tensor.ndim, tensor)
    return chunks


def _whole(name: str, chunks: list[Chunk]) -> LazyTensor:
    chunks = [chunk for chunk in chunks if chunk.tensor.size] or chunks[:1]
    first = chunks[0].tensor
    for corner, tensor in chunks:
        if (len(corner), tensor.ndim, tensor.dtype) != (first.ndim, first.ndim, first.dtype):
            raise Refusal(f"the ranks disagree on the dtype or the number of axes of {name}")
    ends = [max(corner[axis] + tensor.shape[axis] for corner, tensor in chunks) for axis in range(first.ndim)]
    whole = assemble(chunks, checked_shape(ends), first.dtype)
    if whole is None:
        raise Refusal(f"the slices of {name} leave a gap or overlap. Is a rank's file missing, or from another save?")
    return whole
