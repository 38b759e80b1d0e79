"""Tensor-parallel parts: one file for each rank, with a slice or a copy of every tensor.

With `parts={"**.wq.weight": 0}`, two files open as one checkpoint:

                         consolidated.00.pth   consolidated.01.pth   joined
    layers.0.wq.weight   [2, 8]                [2, 8]                [4, 8], the slices laid end to end
    norm.weight          [8]                   [8]                   [8], once the copies are found to be equal
"""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint.names import Axes, NamedTensor, by_name
from fluximport.errors import CheckpointError
from fluximport.formats.folders import latest_step
from fluximport.formats.reading import RankShard, Reading, Refusal, errors_about
from fluximport.patterns import Pattern
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.messages import about
from fluximport.storage.sources import StorageOptions, locate, source_name
from fluximport.tensors import LazyTensor, Storage, concatenate, elementwise, from_array
from fluximport.text import format_shape, listing

_USUAL_NAMES = (
    "consolidated.00.pth",
    "consolidated.00.safetensors",
    "mp_rank_00_model_states.pt",
    "mp_rank_00/model_optim_rng.pt",
    "mp_rank_00/model_rng.pt",
)
NUMBERED = re.compile(r"(.*(?:consolidated\.|mp_rank_|world_size_\d+_rank_))(\d+)(.*)", re.DOTALL)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,9})_rank_$")
_IN_RANK_FOLDER = re.compile(r"(.*/|)(mp_rank_[\d_]+/[^/]+)", re.DOTALL)
# Not every store lists its files, so a gap is found by trying this many numbers past the last part.
_LOOK_AHEAD = 8
_MOST_PARTS = 1024
_CHECKLIST = "checklist.chk"
_LONGEST_CHECKLIST = 1 << 16


def checked_axes(parts: Any) -> Axes:
    if not isinstance(parts, Mapping) or not all(
        isinstance(pattern, str) and (axis is None or type(axis) is int) for pattern, axis in parts.items()
    ):
        raise TypeError(f"parts= maps patterns to axes, as in {{'**.wq.weight': 0, '**.wo.weight': 1}}; not {parts!r}")
    return dict(parts)


def open_parts(
    source: str | os.PathLike[str], storage_options: StorageOptions, reading: Reading
) -> tuple[list[Storage], Folder]:
    """The files of all ranks, in order, given their folder or any one of them."""
    file, folder = locate(source, storage_options)
    with errors_about(source_name(source)):
        if file is None:
            folder = (latest_step(folder) if folder.holds("latest") else None) or folder
            member = _first_part(folder)
        else:
            file.close()
            folder, member = _among_parts(source, storage_options, folder)
        return open_numbered(folder, member, reading), folder


def _among_parts(source: str | os.PathLike[str], storage_options: StorageOptions, folder: Folder) -> tuple[Folder, str]:
    """The folder that holds all parts, and the path in it of the file `source`, which lies in `folder`."""
    if inside := _IN_RANK_FOLDER.fullmatch(os.fspath(source)):
        return locate(inside[1] or ".", storage_options)[1], inside[2]
    return folder, source_name(source).rpartition("/")[2]


def refuse_lone_part(
    source: str | os.PathLike[str], storage_options: StorageOptions, folder: Folder, tree: Any
) -> None:
    """Refuse a file that is one of several tensor-parallel parts, as its name, its neighbours or its `tree` show."""
    folder, member = _among_parts(source, storage_options, folder)
    if (numbered := NUMBERED.fullmatch(member)) is None:
        return
    before, number, after = numbered.groups()
    second = f"{before}{1:0{len(number)}}{after}"
    if int(number) > 0 or (_recorded_count(tree) or 1) > 1 or folder.holds(second) or _is_listed(folder, second):
        raise Refusal(
            "it is one of several tensor-parallel parts, and holds only a slice of the model. Say how each tensor is "
            "cut with parts=. To import this part alone, pass fx.open_checkpoint(path) as the source."
        )


def _is_listed(folder: Folder, member: str) -> bool:
    """Whether the list of checksums that comes with Llama's parts names a file."""
    if not member.startswith("consolidated.") or not folder.holds(_CHECKLIST):
        return False
    with closing(folder.open(_CHECKLIST)) as file:
        return member.encode() in file.read(0, min(file.size, _LONGEST_CHECKLIST)).split()


def open_numbered(folder: Folder, member: str, reading: Reading) -> list[Storage]:
    """The files of all ranks, in order, given the name of any one of them."""
    if (numbered := NUMBERED.fullmatch(member)) is None:
        raise Refusal("parts= is for files named like consolidated.00.pth or mp_rank_00, and this is not one")
    before, number, after = numbered.groups()
    # FSDP's names have the number of ranks, and no leading zeros.
    count = int(recorded[1]) if (recorded := _WORLD_SIZE.search(before)) else 0
    digits = 1 if count else len(number)
    if re.match(r"_\d", after):
        raise Refusal("it is cut by pipeline stage or by expert too, and only tensor-parallel parts can be joined")
    files: list[Storage] = []
    absent: list[str] = []
    while len(absent) < _LOOK_AHEAD and len(files) < (count or _MOST_PARTS):
        member = f"{before}{len(files) + len(absent):0{digits}}{after}"
        try:
            files.append(reading.adopt(folder.open(member)))
        except (FileNotFoundError, Unavailable) as error:
            # Only the file after the last part must be known to be absent.
            if isinstance(error, Unavailable) and not absent:
                raise
            absent.append(member)
        else:
            if absent:
                raise Refusal(f"the part {absent[0]} is missing")
    following = f"{before}{len(files):0{digits}}{after}"
    if len(files) <= int(number) or len(files) < count or _is_listed(folder, following):
        raise Refusal(f"the part {following} is missing")
    return files


def _first_part(folder: Folder) -> str:
    if usual := next(filter(folder.holds, _USUAL_NAMES), None):
        return usual
    members = [name for name in sorted(folder.members()) if not name.startswith(("optim_", "extra_state_"))]
    numbered = list(filter(None, map(NUMBERED.fullmatch, members)))
    if len({(found[1], found[3]) for found in numbered}) != 1:
        raise Refusal(f"found no one set of parts, such as {listing(_USUAL_NAMES)}. Name the first part's file.")
    return numbered[0].string


def check_count(tree: Any, count: int) -> None:
    """Refuse a save whose last parts are missing, where it records how many it has."""
    if (ranks := _recorded_count(tree)) not in (None, count):
        raise Refusal(f"it was saved in {ranks} parts, but {count} were found")


def _recorded_count(tree: Any) -> int | None:
    """The number of parts, as DeepSpeed and Megatron record it."""
    match tree:
        case {"mp_world_size": int(ranks)} | {"args": {"tensor_model_parallel_size": int(ranks)}}:
            return ranks
    return None


def joined(
    parts: Sequence[list[NamedTensor]], files: Sequence[str], axes: Axes, rank_shards: Mapping[Hashable, RankShard]
) -> list[NamedTensor]:
    """The first part's entries, each with the whole tensor.

    A DTensor says for itself how it is cut. For any other, the first pattern that matches its name gives the axis.
    """
    named = [by_name(entries) for entries in parts]
    first = named[0]
    for file, other in zip(files, named, strict=True):
        if odd := sorted(other.keys() ^ first.keys()):
            raise Refusal(f"{files[0]} and {file} are not parts of one model: only one of them has {listing(odd)}")
    axis_of = _axis_by_name(axes, first)

    # Tensors that share their bytes in every part are joined once, so that they stay tied.
    wholes: dict[Hashable, LazyTensor] = {}
    entries = []
    for name, entry in first.items():
        pieces = [part[name].tensor for part in named]
        shards = [rank_shards[piece.identity] for piece in pieces if piece.identity in rank_shards]
        axis = axis_of.get(name)
        key = (axis, *_identities(pieces, shards))
        if key not in wholes:
            if shards:
                wholes[key] = _join_shards(name, entry.tensor.shape, shards, files)
            elif axis is None:
                wholes[key] = _join_copies(name, pieces, files)
            else:
                wholes[key] = _join_slices(name, pieces, axis)
        entries.append(entry._replace(tensor=wholes[key]))
    return entries


def _axis_by_name(axes: Axes, tensors: Mapping[str, NamedTensor]) -> dict[str, int | None]:
    """For each tensor that a pattern matches, the axis of the first such pattern."""
    axis_of: dict[str, int | None] = {}
    for pattern, axis in axes.items():
        matches = Pattern(pattern).select(tensors)
        if not matches:
            raise Refusal(f"the pattern {pattern!r} in parts= matches no tensor. They are {listing(list(tensors))}.")
        for name, _ in matches:
            axis_of.setdefault(name, axis)
    return axis_of


def _identities(pieces: list[LazyTensor], shards: list[RankShard]) -> list[Hashable]:
    """The identities of the stored tensors that make up a whole one. A rank's empty shard does not count."""
    if shards:
        return [shard.local.identity for shard in shards if shard.local.size]
    return [piece.identity for piece in pieces]


def _join_shards(name: str, shape: tuple[int, ...], shards: list[RankShard], files: Sequence[str]) -> LazyTensor:
    """Join the local tensors of a DTensor, along one axis of its mesh after the other."""
    cut_axes = shards[0].cut_axes
    if len(shards) != len(files) or any(shard.cut_axes != cut_axes for shard in shards):
        raise Refusal(f"the ranks disagree on how {name} is cut")
    # Ranks share a place where the tensor's mesh is only a part of the whole one. They should then hold copies.
    at_place: dict[tuple[int, ...], dict[str, LazyTensor]] = {}
    for file, shard in zip(files, shards, strict=True):
        if shard.local.size:
            at_place.setdefault(shard.coordinates, {})[file] = shard.local
    pieces = {place: _join_copies(name, list(copies.values()), list(copies)) for place, copies in at_place.items()}
    for axis in reversed(cut_axes):
        rows: dict[tuple[int, ...], list[LazyTensor]] = {}
        for place in sorted(pieces):
            rows.setdefault(place[:-1], []).append(pieces[place])
        pieces = {place: row[0] if axis is None else _join_slices(name, row, axis) for place, row in rows.items()}
    if not pieces and 0 in shape:
        return from_array(np.empty(shape, shards[0].local.dtype))
    if not pieces or pieces[()].shape != shape:
        raise Refusal(f"the shards of {name} do not add up to {format_shape(shape)}. Are the files from one save?")
    return pieces[()]


def _join_slices(name: str, pieces: list[LazyTensor], axis: int) -> LazyTensor:
    rank = pieces[0].ndim
    if -rank <= axis < rank and len({(piece.ndim, piece.dtype) for piece in pieces}) == 1:
        with suppress(ValueError):
            return concatenate(pieces, axis % rank)
    raise Refusal(f"the parts of {name} cannot be joined along axis {axis}: they are {_dtypes_and_shapes(pieces)}")


def _join_copies(name: str, copies: list[LazyTensor], files: Sequence[str]) -> LazyTensor:
    """A tensor that every part has whole. The copies are compared as they are read."""
    if unreadable := [copy for copy in copies if copy.problem]:
        return unreadable[0]
    if len(copies) == 1:
        return copies[0]
    advice = "If it is cut, give its axis in parts=."
    if len({(copy.shape, copy.dtype) for copy in copies}) > 1:
        raise Refusal(f"the copies of {name} differ: they are {_dtypes_and_shapes(copies)}. {advice}")

    def compared(first: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
        for file, other in zip(files[1:], others, strict=True):
            if other.tobytes() != first.tobytes():
                raise CheckpointError(about(file, f"its {name} differs from that in {files[0]}. {advice}"))
        return first

    return elementwise(compared, copies, copies[0].dtype, name=name)


def _dtypes_and_shapes(tensors: list[LazyTensor]) -> str:
    return listing([f"{tensor.dtype.name}{format_shape(tensor.shape)}" for tensor in tensors])
