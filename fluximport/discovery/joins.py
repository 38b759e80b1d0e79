"""The concatenations and stacks of tensors that may fill a weight.

If PyTorch applied `gate` and `up`, each [24, 16], to one input, then a [16, 48] weight may be the two joined. Here
each join comes in the orders that the two programs suggest. `reordered` gives the others, as far as a search can pay.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fluximport.dataflow.graph import Shape
from fluximport.discovery.cuts import WantedPart, cut_of, parts
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.orders import placed, reorderings, selections
from fluximport.discovery.recipes import Combined, Piece, Source, mapped
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.weight_uses import RecordedSplit


@dataclass(frozen=True)
class Join:
    """A concatenation, with the tensors that could take the place of one of its members."""

    source: Combined
    substitutes: tuple[Piece, ...] = ()

    def reordered(self, most_swaps: int) -> Iterator[tuple[int, Combined]]:
        """The concatenation in other orders and with other members, each with the number of swaps that it takes."""

        def substitutes(member: Source) -> list[Source]:
            return [piece for piece in self.substitutes if piece.shape == member.shape]

        for swaps, members in reorderings(self.source.members, most_swaps, substitutes):
            yield swaps, replace(self.source, members=members)


@dataclass(frozen=True)
class WantedJoin:
    """What the JAX model says of the concatenation that one weight takes."""

    size: int
    spans: tuple[range, ...] = ()
    """The runs of the weight's features, in the order in which the model uses them."""
    head_counts: tuple[int, ...] = ()
    """The numbers of times that the members may take turns."""


def concatenations(orders: Sequence[Sequence[Piece]], wanted: WantedJoin) -> list[Join]:
    """Some pieces of one group, joined along their first or second axis.

    `orders` has the group in each likely order. The first is that in which PyTorch used their results.
    """
    found: dict[Combined, Join] = {}
    for order in orders:
        for axis, pieces in _by_shape(order, wanted.size):
            for chosen in selections([math.prod(piece.shape) for piece in pieces], wanted.size):
                members = tuple(pieces[at] for at in chosen)
                as_used = _as_used(members, axis, wanted.spans) if order is orders[0] else None
                for source in _joined(as_used or members, axis, wanted.head_counts):
                    found.setdefault(source, Join(source, tuple(piece for piece in pieces if piece not in members)))
    return list(found.values())


def _by_shape(pieces: Sequence[Piece], size: int) -> list[tuple[int, list[Piece]]]:
    """Each axis, with pieces whose shapes differ only along it."""
    joinable: dict[tuple[int, Shape], list[Piece]] = {}
    for piece in pieces:
        if math.prod(piece.shape) < size:
            for axis in range(min(len(piece.shape), 2)):
                joinable.setdefault((axis, piece.shape[:axis] + piece.shape[axis + 1 :]), []).append(piece)
    return [(axis, alike) for (axis, _), alike in joinable.items()]


def _as_used(members: Sequence[Source], axis: int, spans: Sequence[range]) -> tuple[Source, ...] | None:
    return placed(members, [member.shape[axis] for member in members], spans)


def _joined(members: tuple[Source, ...], axis: int, head_counts: Sequence[int]) -> Iterator[Combined]:
    yield Combined("concat", members, axis)
    lengths = {member.shape[axis] for member in members}
    # Equal parts that take turns are only another layout.
    for groups in dict.fromkeys(head_counts) if len(lengths) > 1 else ():
        if groups > 1 and not any(length % groups for length in lengths):
            yield Combined("concat", members, axis, groups)


def in_parts(source: Source, split: RecordedSplit) -> Combined:
    """A source as the concatenation of the parts that PyTorch took of it, such as the gates of a GRU."""

    def part(index: int) -> Source:
        return mapped(source, lambda piece: piece.part(cut_of(split), index)) or source

    return Combined("concat", tuple(map(part, range(len(split.sizes)))), split.axis)


def in_order_of_use(whole: Combined, split: RecordedSplit, spans: Sequence[range]) -> Combined:
    """The result of `in_parts`, with each part where the JAX model has the one that it uses at the same turn."""
    members = _as_used([whole.members[index] for index in split.order_of_use], whole.axis, spans)
    return replace(whole, members=members or whole.members)


def stacks(tensors: Sequence[Tensor], weight: ModelWeight, inventory: Inventory) -> Iterator[Combined]:
    """Numbered modules, such as experts, as one tensor."""
    for families in _families_for(tensors, weight, inventory):
        count, size = len(families[0]), weight.size // len(families[0])
        if any(factor.size == count for factor in weight.factors):
            by_first = {family[0].name: family for family in families}
            for first in _first_entries([family[0] for family in families], size, weight, inventory):
                yield Combined("stack", tuple(_entry(first, by_first, index) for index in range(count)))
        elif weight.product:
            # Heads that are modules of their own, for a flat kernel.
            for family in families:
                if family[0].size == size:
                    yield Combined("concat", tuple(tensor.piece for tensor in family))


def plain_stacks(tensors: Sequence[Tensor], weight: ModelWeight, inventory: Inventory) -> Iterator[Combined]:
    """Each family of tensors that has as many members as one of the weight's axes has entries, whatever their size."""
    for families in _families_for(tensors, weight, inventory):
        for family in families:
            if any(factor.size == len(family) for factor in weight.factors):
                yield Combined("stack", tuple(tensor.piece for tensor in family))


def _families_for(tensors: Sequence[Tensor], weight: ModelWeight, inventory: Inventory) -> list[list[list[Tensor]]]:
    """For each list of modules, the innermost first, a family of tensors for each tensor of its first module."""
    found: dict[tuple[str, int], dict[str, list[Tensor]]] = {}
    offered = set(tensors)
    for tensor in tensors:
        for before, family in inventory.families(tensor):
            # A product takes modules that run side by side. Only the vectors of all layers are ever used at once.
            is_at_hand = weight.product is None or offered.issuperset(family)
            if is_at_hand and weight.size % len(family) == 0:
                found.setdefault((before, len(family)), {})[family[0].name] = family
    return [list(found[key].values()) for key in sorted(found, key=lambda key: -len(key[0]))]


def _first_entries(tensors: Sequence[Tensor], size: int, weight: ModelWeight, inventory: Inventory) -> list[Source]:
    """The sources of this size that the tensors of one module give."""
    found: list[Source] = [tensor.piece for tensor in tensors if tensor.size == size]
    for tensor in tensors:
        wanted = WantedPart(size, weight.alike)
        found += [part.piece for part in parts(tensor.piece, inventory.uses.splits(tensor.name), wanted, 0)]
    for join in concatenations([[tensor.piece for tensor in tensors]], WantedJoin(size)):
        found += [join.source, *(source for _, source in join.reordered(len(tensors)))]
    return list(dict.fromkeys(found))


def _entry(first: Source, families: dict[str, list[Tensor]], index: int) -> Source:
    return mapped(first, lambda piece: replace(piece, name=families[piece.name][index].name)) or first
