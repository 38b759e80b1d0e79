"""The parts of a tensor that may fill a weight.

If PyTorch ran `z, x, dt = in_proj(h).split([24, 24, 4], -1)`, the trace has that cut, and a weight with 24 outputs
may be its first or its second part. PyTorch may also take a fused result apart in a way that the trace does not
follow, or not at all. So cuts are also guessed from the JAX model: into equal parts, or into the sizes of the weights
that share one operand.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fluximport.dataflow.graph import Shape
from fluximport.discovery.orders import reorderings, selections
from fluximport.discovery.recipes import Cut, Piece
from fluximport.parity.weight_uses import RecordedSplit


@dataclass(frozen=True)
class WantedPart:
    """What the JAX model says of the part that one weight takes."""

    size: int
    weights_of_its_size: int
    sibling_sizes: tuple[int, ...] = ()
    """The sizes of the weights that take the same operand, itself included, in the order of their products."""
    head_counts: tuple[int, ...] = ()
    """The numbers of times that the parts may take turns."""
    turn: int = 0
    """How many siblings of its size have their results used before its own."""


class TensorPart(NamedTuple):
    piece: Piece
    is_recorded: bool = False
    swaps: int = 0
    """How far the sizes of a guessed cut are from a likely order."""


def cut_of(split: RecordedSplit) -> Cut:
    return Cut(split.axis, split.sizes, split.groups)


def parts(piece: Piece, splits: Sequence[RecordedSplit], wanted: WantedPart, most_swaps: int) -> list[TensorPart]:
    """The parts of the wanted size, each once, the likeliest first."""
    if math.prod(piece.shape) <= wanted.size:
        return []
    found = [*recorded_parts(piece, splits, wanted), *_guessed_parts(piece, wanted, most_swaps)]
    if len(piece.shape) == 3 and piece.shape[0] > 1 and not piece.cuts:
        # A part of one expert, in a tensor that holds them all.
        count = piece.shape[0]
        of_expert = WantedPart(wanted.size, wanted.weights_of_its_size // count)
        within = [split for split in splits if split.axis]
        for index in range(count):
            found += parts(piece.part(Cut(0, (1,) * count), index), within, of_expert, most_swaps)
    unique: dict[Piece, TensorPart] = {}
    for part in found:
        unique.setdefault(part.piece, part)
    return list(unique.values())


def recorded_parts(piece: Piece, splits: Sequence[RecordedSplit], wanted: WantedPart) -> Iterator[TensorPart]:
    """The parts that PyTorch took. The one that it used at the weight's own turn comes first."""
    for split in splits:
        in_order_of_use = [piece.part(cut_of(split), index) for index in split.order_of_use]
        fitting = [part for part in in_order_of_use if math.prod(part.shape) == wanted.size]
        for part in fitting[wanted.turn :] + fitting[: wanted.turn]:
            yield TensorPart(part, is_recorded=True)


def _guessed_parts(piece: Piece, wanted: WantedPart, most_swaps: int) -> Iterator[TensorPart]:
    for swaps, share in _shares(math.prod(piece.shape), wanted, most_swaps):
        indices = [index for index, size in enumerate(share) if size == wanted.size]
        for cut in _cuts(piece.shape, share, wanted.head_counts):
            for index in indices:
                yield TensorPart(piece.part(cut, index), swaps=swaps)


def _shares(total: int, wanted: WantedPart, most_swaps: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The numbers of elements that the parts of a tensor may have, in order, with the swaps that the order takes."""
    mixes = [[wanted.sibling_sizes[at] for at in chosen] for chosen in selections(wanted.sibling_sizes, total)]
    unequal = [tuple(sizes) for sizes in mixes if wanted.size in sizes and len(set(sizes)) > 1]
    for sizes in unequal:
        # PyTorch puts the queries, which are the largest part, first.
        yield 0, tuple(sorted(sizes, reverse=True))
        yield 0, sizes
    count, remainder = divmod(total, wanted.size)
    # A model may leave out some parts, but hardly most of them.
    if not remainder and count <= 2 * wanted.weights_of_its_size + 1:
        yield 0, (wanted.size,) * count
    for sizes in unequal:
        yield from reorderings(sizes, most_swaps)


def _cuts(shape: Shape, share: Sequence[int], head_counts: Sequence[int]) -> Iterator[Cut]:
    """The ways to cut a tensor into parts with these numbers of elements."""
    total = math.prod(shape)
    # A convolution's window is never cut.
    for axis, length in enumerate(shape[:2] if len(shape) > 3 else shape):
        if any(part * length % total for part in share):
            continue
        sizes = tuple(part * length // total for part in share)
        entry_by_entry = sizes[:1] if len(sizes) == 2 else ()
        for groups in dict.fromkeys([1, *head_counts, *entry_by_entry]):
            if not any(part % groups for part in sizes):
                yield Cut(axis, sizes, groups)
