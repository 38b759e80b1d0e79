"""The tensors, parts of tensors and combinations of tensors that have as many elements as a weight.

Parts may come in any number and any order. Where the orders are too many to try, those nearest to the order of use
come first, and the rest are left out.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from fluximport.dataflow.graph import Shape
from fluximport.discovery.features import RotaryPairs
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.recipes import Combined, Cut, Piece, Reindex, Source, mapped
from fluximport.discovery.weights import ModelWeight
from fluximport.patterns import numbers_in

T = TypeVar("T", bound=Hashable)
# How many selections and orders of parts are offered for one weight. It bounds the work, and not the number of parts.
_ARRANGEMENTS = 240


def orders(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    """Each distinct order of the items, by how many swaps it takes to reach."""
    waiting = [tuple(items)]
    seen = set(waiting)
    yield waiting[0]
    for order in waiting:
        for first, second in itertools.combinations(range(len(order)), 2):
            swapped = list(order)
            swapped[first], swapped[second] = order[second], order[first]
            if tuple(swapped) not in seen:
                seen.add(tuple(swapped))
                waiting.append(tuple(swapped))
                yield waiting[-1]


def _selections(sizes: Sequence[int], total: int) -> Iterator[list[int]]:
    """The positions, in order, of each choice of sizes that adds up to the total."""
    # The sums that the sizes from each position on can make, which keep the walk out of dead ends.
    reachable = [{0}]
    for size in reversed(sizes):
        reachable.insert(0, reachable[0] | {made + size for made in reachable[0] if made + size <= total})
    waiting: list[tuple[int, int, list[int]]] = [(0, total, [])]
    while waiting:
        position, left, chosen = waiting.pop()
        if left == 0:
            yield chosen
        elif left in reachable[position]:
            waiting.append((position + 1, left, chosen))
            waiting.append((position + 1, left - sizes[position], [*chosen, position]))


def _arrangements(items: Sequence[T], sizes: Sequence[int], total: int) -> list[tuple[T, ...]]:
    """Two or more of the items whose sizes add up to the total, in each order."""
    choices = itertools.islice(_selections(sizes, total), _ARRANGEMENTS)
    selections = dict.fromkeys(tuple(items[at] for at in chosen) for chosen in choices if len(chosen) > 1)
    each = _ARRANGEMENTS // max(len(selections), 1)
    return list(dict.fromkeys(order for chosen in selections for order in itertools.islice(orders(chosen), each)))


def parts(
    piece: Piece, size: int, takers: int, sibling_sizes: Sequence[int] = (), head_counts: Sequence[int] = ()
) -> Iterator[Piece]:
    """The parts of this size.

    Args:
        takers: How many parts of this size the model has room for.
        sibling_sizes: The sizes of the weights that take the same operand, which unequal parts must have.
        head_counts: The numbers of times that the parts may take turns.
    """
    total = math.prod(piece.shape)
    if total <= size:
        return
    shares = [share for share in _arrangements(sibling_sizes, sibling_sizes, total) if size in share]
    # A model may leave out some parts, but hardly most of them.
    if total % size == 0 and total // size <= 2 * takers + 1:
        shares.append((size,) * (total // size))
    # PyTorch puts the queries, which are the largest part, first.
    for share in sorted(dict.fromkeys(shares), key=lambda share: (len(set(share)) == 1, -share[0])):
        for cut in _cuts(piece.shape, share, head_counts):
            yield from (piece.part(cut, index) for index, part in enumerate(share) if part == size)
    if len(piece.shape) == 3 and piece.shape[0] > 1 and not piece.cuts:
        # A part of one expert, in a tensor that holds them all.
        experts = Cut(0, (1,) * piece.shape[0])
        for index in range(piece.shape[0]):
            yield from parts(piece.part(experts, index), size, takers // piece.shape[0])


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


def concatenations(tensors: Sequence[Tensor], size: int, head_counts: Sequence[int]) -> Iterator[Combined]:
    """Tensors of one block, joined along their first or second axis."""
    joinable: dict[tuple[int, Shape, tuple[int, ...]], list[Piece]] = {}
    for tensor in tensors:
        if tensor.size < size:
            shape = tensor.piece.shape
            block = tuple(numbers_in(".".join(tensor.name.split(".")[:-2])))
            for axis in range(min(len(shape), 2)):
                joinable.setdefault((axis, shape[:axis] + shape[axis + 1 :], block), []).append(tensor.piece)
    for (axis, _, _), pieces in joinable.items():
        for members in _arrangements(pieces, [math.prod(piece.shape) for piece in pieces], size):
            lengths = {member.shape[axis] for member in members}
            # Equal parts that take turns are only another layout.
            for groups in dict.fromkeys([1, *(head_counts if len(lengths) > 1 else ())]):
                if not any(length % groups for length in lengths):
                    yield Combined("concat", members, axis, groups)


def sums(piece: Piece, inventory: Inventory) -> Iterator[Combined]:
    """A vector added to another of its module, as where PyTorch has two biases and JAX has one."""
    for partner in inventory.vectors_beside(piece.name):
        terms = sorted([piece, replace(piece, name=partner.name)], key=lambda term: inventory.position[term.name])
        yield Combined("sum", tuple(terms))


def gated_sums(piece: Piece, inventory: Inventory) -> Iterator[Combined]:
    """One bias for a GRU's three gates. The last gate's second bias stays out, as the reset gate multiplies it."""
    if piece.cuts or len(piece.shape) != 1 or piece.shape[0] % 3:
        return
    thirds = Cut(0, (piece.shape[0] // 3,) * 3)
    reset, update, new = (piece.part(thirds, index) for index in range(3))
    for first, second in zip(sums(reset, inventory), sums(update, inventory), strict=True):
        if first.members[0] == reset:
            yield Combined("concat", (first, second, new))


def stacks(tensors: Sequence[Tensor], weight: ModelWeight, inventory: Inventory) -> Iterator[Combined]:
    """Numbered modules, such as experts, as one tensor."""
    found: dict[tuple[str, int], dict[str, list[Tensor]]] = {}
    offered = set(tensors)
    for tensor in tensors:
        for before, family in inventory.families(tensor):
            # A product takes modules that run side by side. Only the vectors of all layers are ever used at once.
            is_at_hand = weight.product is None or offered.issuperset(family)
            if is_at_hand and weight.size % len(family) == 0:
                found.setdefault((before, len(family)), {})[family[0].name] = family
    for (_, count), families in sorted(found.items(), key=lambda item: -len(item[0][0])):
        size, firsts = weight.size // count, [family[0] for family in families.values()]
        members: list[Source] = [tensor.piece for tensor in firsts if tensor.size == size]
        if count not in (factor.size for factor in weight.factors):
            if weight.product:  # Heads that are modules of their own, for a flat kernel.
                whole = (families[tensor.name] for tensor in firsts if tensor.size == size)
                yield from (Combined("concat", tuple(tensor.piece for tensor in family)) for family in whole)
            continue
        members += [part for tensor in firsts for part in parts(tensor.piece, size, weight.alike)]
        for member in (*members, *concatenations(firsts, size, ())):
            entries = [_entry(member, families, index) for index in range(count)]
            yield Combined("stack", tuple(entry for entry in entries if entry))


def _entry(first: Source, families: dict[str, list[Tensor]], index: int) -> Source | None:
    return mapped(first, lambda piece: replace(piece, name=families[piece.name][index].name))


def repeated_heads(piece: Piece, size: int, width: int, head: int) -> Iterator[Piece]:
    """A matrix of `width` inputs with each head repeated, as a server does where shards outnumber key heads."""
    times, remainder = divmod(size, math.prod(piece.shape))
    if len(piece.shape) == 2 and times > 1 and not remainder:
        for axis in (0, 1):
            if piece.shape[1 - axis] == width and piece.shape[axis] % head == 0:
                yield replace(piece, reindex=Reindex(axis, head, tuple(range(head)) * times))


def with_other_pairs(source: Source, features: int, pairs: RotaryPairs) -> Iterator[Source]:
    """The source with the rotary features of each head paired in the other of the two usual ways."""
    if isinstance(source, Piece):
        for axis, length in enumerate(source.shape):
            if length == features and source.reindex is None:
                yield replace(source, reindex=Reindex(axis, pairs.head, pairs.order()))
    elif source.how == "concat" and len(source.members) == 3:
        queries, keys, values = source.members
        if isinstance(queries, Piece) and isinstance(keys, Piece):
            reindex = Reindex(source.axis, pairs.head, pairs.order())
            if not (queries.shape[source.axis] % pairs.head or keys.shape[source.axis] % pairs.head):
                members = (replace(queries, reindex=reindex), replace(keys, reindex=reindex), values)
                yield replace(source, members=members)


def head_counts(features: Shape) -> list[int]:
    return list(itertools.accumulate(features[:-1], operator.mul))
