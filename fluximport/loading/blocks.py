"""Grouping the shards that a host needs into blocks, each of which is read once."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.sharding import Sharding

from fluximport.tensors import LazyTensor, request_cost

# An extra copy, on the host or on a device, must make a read this much cheaper.
_WORTH_A_COPY = 1.25
_SMALLEST_BLOCK = 1 << 20

Span = tuple[int, int]
Box = tuple[Span, ...]
Grid = tuple[tuple[Span, ...], ...]
"""For each axis, spans of one length that follow each other."""


class ShardPiece(NamedTuple):
    """A shard, or the part of it that begins at `start`."""

    shard: Box
    start: tuple[int, ...] | None


class ReadBlock(NamedTuple):
    """`tensor` holds the pieces, each of `piece_shape`, one after another."""

    tensor: LazyTensor
    piece_shape: tuple[int, ...]
    pieces: Sequence[ShardPiece]


def box_of(index: Sequence[slice], shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def shards_of(sharding: Sharding, shape: tuple[int, ...], devices: Iterable[Any]) -> dict[Box, list[Any]]:
    """The distinct shards that `devices` need, and which of them need each."""
    indices = sharding.devices_indices_map(shape)
    shards: dict[Box, list[Any]] = {}
    for device in devices:
        shards.setdefault(box_of(indices[device], shape), []).append(device)
    return shards


def blocks_of(tensor: LazyTensor, shards: Sequence[Box], max_host_bytes: int, *, may_cut: bool) -> list[ReadBlock]:
    """Neighbouring shards share a block of up to half of `max_host_bytes`, so that no byte is read for each of them.

    With `may_cut`, shards of a remote tensor that are too large for that share blocks piece by piece.
    """
    grid = tuple(tuple(sorted(set(spans))) for spans in zip(*shards, strict=True))
    is_filled = len(shards) == _count(grid) and all(
        before[1] == after[0] for spans in grid for before, after in itertools.pairwise(spans)
    )
    if len(shards) < 2 or not tensor.size or not is_filled:
        return [
            ReadBlock(part := _cut(tensor, shard), part.shape, [ShardPiece(shard, None)]) for shard in sorted(shards)
        ]
    may_cut = may_cut and any(storage.is_distant for storage in tensor.storages())
    return list(_blocks(tensor, grid, grid, max_host_bytes // 2, may_cut))


def _blocks(tensor: LazyTensor, shards: Grid, pieces: Grid, limit: int, may_cut: bool) -> Iterator[ReadBlock]:
    """`pieces` has, in the place of each span of `shards`, the part of it that is wanted."""
    whole = _cut(tensor, _hull(pieces))
    if _count(pieces) == 1 or whole.nbytes <= limit:
        yield from _joint_blocks(tensor, shards, pieces)
        return

    def cost(grids: Iterable[Grid]) -> int:
        return sum(request_cost(_cut(tensor, _hull(grid))) for grid in grids)

    options: list[tuple[float, list[tuple[Grid, Grid]]]] = []
    for axis, spans in enumerate(pieces):
        (start, stop), half = spans[0], len(spans) // 2
        if half:
            sides = (slice(half), slice(half, None))
            halves = [(_with(shards, axis, shards[axis][side]), _with(pieces, axis, spans[side])) for side in sides]
            options.append((cost(grid for _, grid in halves), halves))
        elif may_cut and stop - start > 1 and whole.nbytes > _SMALLEST_BLOCK:
            middle = (start + stop) // 2
            halves = [(shards, _with(pieces, axis, (span,))) for span in ((start, middle), (middle, stop))]
            options.append((_WORTH_A_COPY * cost(grid for _, grid in halves), halves))
    for grids in min(options, key=lambda option: option[0])[1]:
        yield from _blocks(tensor, *grids, limit, may_cut)


def _joint_blocks(tensor: LazyTensor, shards: Grid, grid: Grid) -> list[ReadBlock]:
    boxes = list(itertools.product(*grid))
    pieces = list(map(_piece, itertools.product(*shards), boxes))
    whole, shape = _cut(tensor, _hull(grid)), tuple(stop - start for start, stop in boxes[0])
    if len(boxes) == 1:
        return [ReadBlock(whole, shape, pieces)]
    # Each axis splits into the piece and the place within it, and the former go first.
    split = whole.reshape([size for spans, length in zip(grid, shape, strict=True) for size in (len(spans), length)])
    joint = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
    if not set(joint.storages()) <= set(whole.storages()):
        # No view gives that order, so the block would pass through a second buffer.
        parts = [_cut(tensor, box) for box in boxes]
        if _WORTH_A_COPY * request_cost(whole) >= sum(map(request_cost, parts)):
            return [ReadBlock(part, shape, [piece]) for part, piece in zip(parts, pieces, strict=True)]
    return [ReadBlock(joint, shape, pieces)]


def _piece(shard: Box, box: Box) -> ShardPiece:
    start = tuple(inner[0] - outer[0] for inner, outer in zip(box, shard, strict=True))
    return ShardPiece(shard, None if box == shard else start)


def _cut(tensor: LazyTensor, box: Box) -> LazyTensor:
    return tensor.region([slice(*span) for span in box])


def _hull(grid: Grid) -> Box:
    return tuple((spans[0][0], spans[-1][1]) for spans in grid)


def _count(grid: Grid) -> int:
    return math.prod(map(len, grid))


def _with(grid: Grid, axis: int, spans: tuple[Span, ...]) -> Grid:
    return (*grid[:axis], spans, *grid[axis + 1 :])
