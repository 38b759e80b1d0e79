"""The tensors, parts of tensors and combinations of tensors that have as many elements as a cell."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fluximport.dataflow.graph import Shape
from fluximport.discovery.cells import Cell
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.recipes import Combined, Cut, Piece, Source, mapped
from fluximport.patterns import numbers_in

_MOST_PARTS = 8
_MOST_JOINED = 4


def parts(piece: Piece, size: int, sibling_sizes: Sequence[int], head_counts: Sequence[int]) -> Iterator[Piece]:
    """The parts of this size. Unequal parts are as large as the cell's siblings, which take the same operand."""
    total = math.prod(piece.shape)
    if total <= size:
        return
    shares = [(size,) * (total // size)] if total % size == 0 and total // size <= _MOST_PARTS else []
    for count in range(2, min(len(sibling_sizes), _MOST_JOINED) + 1) if len(sibling_sizes) <= 6 else ():
        shares += [s for s in itertools.permutations(sibling_sizes, count) if sum(s) == total and size in s]
    # PyTorch puts the queries, which are the largest part, first.
    for share in sorted(dict.fromkeys(shares), key=lambda share: (len(set(share)) == 1, -share[0])):
        for axis, length in enumerate(piece.shape):
            if any(part * length % total for part in share) or (len(piece.shape) > 3 and axis > 1):
                continue
            sizes = tuple(part * length // total for part in share)
            for groups in dict.fromkeys([1, *head_counts, *(sizes[:1] if len(sizes) == 2 else ())]):
                if not any(part % groups for part in sizes):
                    cut = Cut(axis, sizes, groups)
                    yield from (piece.part(cut, index) for index, part in enumerate(share) if part == size)
    if len(piece.shape) == 3 and piece.shape[0] > 1 and not piece.cuts:
        # One expert of a tensor that holds them all.
        for index in range(piece.shape[0]):
            expert = piece.part(Cut(0, (1,) * piece.shape[0]), index)
            if total == size * piece.shape[0] > size * _MOST_PARTS:
                yield expert
            yield from parts(expert, size, (), ())


def concatenations(tensors: Sequence[Tensor], size: int, head_counts: Sequence[int]) -> Iterator[Combined]:
    blocks: dict[tuple[int, ...], list[Piece]] = {}
    for tensor in tensors:
        if tensor.size < size and tensor.data.ndim:
            block = numbers_in(".".join(tensor.name.split(".")[:-2]))
            blocks.setdefault((tensor.data.ndim, *block), []).append(tensor.piece)
    for pieces, count in itertools.product(blocks.values(), range(2, _MOST_JOINED + 1)):
        for members in itertools.permutations(pieces[:6], count):
            if sum(math.prod(member.shape) for member in members) != size:
                continue
            for axis in range(min(len(members[0].shape), 2)):
                if len({member.shape[:axis] + member.shape[axis + 1 :] for member in members}) == 1:
                    lengths = {member.shape[axis] for member in members}
                    # Equal parts that take turns are only another layout.
                    for groups in dict.fromkeys([1, *(head_counts if len(lengths) > 1 else ())]):
                        if not any(length % groups for length in lengths):
                            yield Combined("concat", members, axis, groups)


def stacks(tensors: Sequence[Tensor], cell: Cell, inventory: Inventory) -> Iterator[Combined]:
    """Numbered modules, such as experts, as one tensor."""
    found: dict[tuple[str, int], dict[str, list[Tensor]]] = {}
    for tensor in tensors:
        for before, family in inventory.families(tensor):
            if cell.size % len(family) == 0:
                found.setdefault((before, len(family)), {})[family[0].name] = family
    for (_, count), families in sorted(found.items(), key=lambda item: -len(item[0][0])):
        size, firsts = cell.size // count, [family[0] for family in families.values()]
        members: list[Source] = [tensor.piece for tensor in firsts if tensor.size == size]
        if count not in (factor.size for factor in cell.factors):
            if cell.product:  # Heads that are modules of their own, for a flat kernel.
                whole = (families[tensor.name] for tensor in firsts if tensor.size == size)
                yield from (Combined("concat", tuple(tensor.piece for tensor in family)) for family in whole)
            continue
        members += [part for tensor in firsts for part in parts(tensor.piece, size, (), ())]
        for member in (*members, *concatenations(firsts, size, ())):
            entries = [_entry(member, families, index) for index in range(count)]
            yield Combined("stack", tuple(entry for entry in entries if entry))


def _entry(first: Source, families: dict[str, list[Tensor]], index: int) -> Source | None:
    return mapped(first, lambda piece: replace(piece, name=families[piece.name][index].name))


def head_counts(features: Shape) -> list[int]:
    return list(itertools.accumulate(features[:-1], operator.mul))
