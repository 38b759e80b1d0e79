"""The sources that have as many elements as a weight, among the tensors that the search has come to.

For a [16, 48] matrix whose operand is the input of PyTorch's `q`, `k` and `v`, each [16, 16], the one candidate is the
join of the three. For a bias of 16 it is each vector of 16, each third of one of 48, and each sum that PyTorch made of
those. What PyTorch's operations show comes first, and `options.py` adds the layouts and the costs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from fluximport.dataflow.factors import size_of
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery import cuts, heads, joins, padding, usage
from fluximport.discovery.derived import DerivedFrom
from fluximport.discovery.features import feature_shape
from fluximport.discovery.hints import Taken
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.recipes import Combined, Piece, Recipe, Source
from fluximport.discovery.rows import RowMatch
from fluximport.discovery.sums import sums_with
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import ROOT
from fluximport.parity.weight_uses import RecordedSplit
from fluximport.patterns import prefixes


@dataclass(frozen=True)
class Situation:
    """What the search knows when it comes to a weight."""

    taken: Taken
    recipes: Mapping[ModelWeight, Recipe]
    reached: Set[str]
    """The modules that have an input which some JAX value equals."""
    matches: Mapping[str, RowMatch]
    """The modules whose input is the weight's operand."""
    allowance: int = 0
    """The cost that the search can still pay. Of the orders of parts that cost more, only one is listed."""

    def has_reached(self, tensor: Tensor) -> bool:
        return tensor.owner in self.reached or tensor.owner in self.matches


@dataclass(frozen=True)
class SourceCandidate:
    """A source for a weight, with what the two programs say for or against it."""

    source: Source
    cost: int = 0
    preference: int = 0
    """Among candidates of one cost, those with more are tried first."""
    assumption: Hashable = None
    """What it takes for granted. A search pays for that only once, however many weights need it."""
    join: joins.Join | None = None
    """The source as a concatenation, whose other orders are candidates too."""
    is_next_in_storage: bool = False
    """Set on the first free part of a tensor, where the order of use suggests another."""


class SourceFinder:
    def __init__(self, graph: UnrolledGraph, inventory: Inventory) -> None:
        self._graph = graph
        self._inventory = inventory
        self._has_running_variances = usage.has_running_variances(graph)
        # A search comes back to a weight many times, and these do not change.
        self.feature_shape = functools.cache(functools.partial(feature_shape, graph))
        self.is_only_leaf_in_its_sum = functools.cache(functools.partial(usage.is_only_leaf_in_its_sum, graph))
        self.sums_with = functools.cache(lambda source: sums_with(source, inventory))
        self._spans = functools.cache(lambda weight: tuple(usage.spans_in_order_of_use(graph, weight)))
        self._is_scaled = functools.cache(functools.partial(usage.is_followed_by_a_scale, graph))
        self._wanted_part = functools.cache(self._find_wanted_part)
        self._parts = functools.cache(self._find_parts)
        self._joined_parts = functools.cache(self._find_joined_parts)
        self._joins = functools.cache(self._find_joins)
        self._stacks = functools.cache(lambda tensors, weight: list(joins.stacks(tensors, weight, inventory)))

    def is_free(self, source: Source, situation: Situation) -> bool:
        """Whether no weight has taken any of the source, in this form or another."""
        for piece in source.pieces():
            if any(piece.overlaps(other) for other, _ in situation.taken.get(piece.name, ())):
                return False
            if any(situation.taken.get(name) for name in self._inventory.other_forms(piece.name)):
                return False
        return True

    def candidates(self, weight: ModelWeight, pool: Sequence[Tensor], situation: Situation) -> list[SourceCandidate]:
        """The free sources of exactly the weight's size. `pool` has the tensors of the weight's sort."""
        near = [tensor for tensor in pool if situation.has_reached(tensor)]
        found = [self._whole(weight, tensor) for tensor in near if tensor.size == weight.size]
        for tensor in near:
            if tensor.size > weight.size:
                found += self._parts_of(weight, tensor, situation)
                found += self._joined_parts(weight, tensor)
        if not weight.is_vector:
            stacks = self._stacks(tuple(_with_experts(weight, near, pool, situation)), weight)
            found += map(SourceCandidate, stacks)
            near = self._without_experts(near, stacks)
        elif weight.node.kind is not Kind.MULTIPLY:
            found = [*self._sums(weight, found), *found]
        for group in self._groups_to_join(weight, near, pool, situation):
            found += self._joins(weight, tuple(tensor for tensor in group if self.is_free(tensor.piece, situation)))

        unique: dict[Source, SourceCandidate] = {}
        for candidate in found:
            if self.is_free(candidate.source, situation):
                unique.setdefault(candidate.source, candidate)
        found = list(unique.values())
        for candidate in unique.values():
            found += self._in_other_orders(weight, candidate, situation)
        return found

    def with_repeated_heads(self, weight: ModelWeight, near: Sequence[Tensor], situation: Situation) -> list[Source]:
        """The matrices on the weight's operand, and their parts and joins, that fit once each key head is repeated."""
        head = max(sibling.head for sibling in weight.siblings)
        if not (weight.product and weight.is_attention and head):
            return []
        found: list[Source] = []
        for group in self._groups_on_operand(near, situation):
            for piece in group:
                found += heads.repeated_heads(piece, weight.product, head)
            if len(group) == 3:
                found += heads.with_repeated_keys(group, weight.product, head)
        return [source for source in found if self.is_free(source, situation)]

    def of_other_sizes(
        self, weight: ModelWeight, pool: Sequence[Tensor], situation: Situation
    ) -> list[SourceCandidate]:
        """The free tensors, parts, joins and stacks of experts that may fit once they are padded or cut short."""
        near = [tensor for tensor in pool if situation.has_reached(tensor) and tensor.derived is None]
        found: list[Source] = [tensor.piece for tensor in near]
        for tensor in near:
            for parts in self._recorded_parts(tensor):
                # Nearly any part fits once it is resized, so the others must have somewhere to go.
                if weight.product is None or len(parts) <= len(weight.siblings):
                    found += parts
        if len(weight.factors) == 3:
            found += joins.plain_stacks(_with_experts(weight, near, pool, situation), weight, self._inventory)
        others = [source for source in found if math.prod(source.shape) != weight.size]
        candidates = [*map(SourceCandidate, others), *self._padded_within(weight, near, situation)]
        return [candidate for candidate in candidates if self.is_free(candidate.source, situation)]

    def _padded_within(
        self, weight: ModelWeight, near: Sequence[Tensor], situation: Situation
    ) -> Iterator[SourceCandidate]:
        """The matrices on the weight's operand that fit once each head, or each fused layer, is padded."""
        product = weight.product
        matrices = [t for t in near if t.data.ndim == 2 and t.size < weight.size and t.owner in situation.matches]
        if product is None or not matrices:
            return
        for tensor in matrices:
            if length := situation.matches[tensor.owner].padded_length:
                yield from map(SourceCandidate, padding.with_padded_inputs(tensor.piece, product, length))

        head = max(sibling.head for sibling in weight.siblings) if weight.is_attention else 0
        length = head or padding.length_of_equal_spans(self._spans(weight))
        for group in self._groups_on_operand(matrices, situation) if length else ():
            for piece in group:
                for padded in padding.with_padded_outputs(piece, product, length):
                    yield SourceCandidate(padded, assumption="padding")
            if not head:
                wanted = joins.WantedJoin(weight.size, self._spans(weight))
                for join in padding.padded_joins(group, product, length, wanted):
                    yield SourceCandidate(join.source, assumption="padding", join=join)

    def _groups_on_operand(self, near: Sequence[Tensor], situation: Situation) -> list[list[Piece]]:
        """The tensors that PyTorch applied to the weight's operand, and the parts of each split of one."""
        tensors = [tensor for tensor in near if tensor.owner in situation.matches]
        return [[tensor.piece for tensor in tensors], *(parts for t in tensors for parts in self._recorded_parts(t))]

    def _recorded_parts(self, tensor: Tensor) -> list[list[Piece]]:
        """The parts of each split that PyTorch made of a tensor."""
        return [
            list(joins.in_parts(tensor.piece, split).pieces()) for split in self._inventory.uses.splits(tensor.name)
        ]

    def _whole(self, weight: ModelWeight, tensor: Tensor) -> SourceCandidate:
        return self._judged(weight, SourceCandidate(tensor.piece), tensor)

    def _judged(self, weight: ModelWeight, candidate: SourceCandidate, tensor: Tensor) -> SourceCandidate:
        """The candidate, with how likely it is that the model stores the function of weights that its tensor is."""
        if tensor.derived is None:
            return candidate
        origin = tensor.derived.origin
        if origin is DerivedFrom.FOLD and weight.product:
            is_likely = not self._is_scaled(weight)
        else:
            is_likely = origin is DerivedFrom.BATCH_NORM and not self._has_running_variances
        if is_likely:
            return replace(candidate, preference=1)
        # A function that PyTorch computed is plausible. A fold is not, in a model that still has the norm.
        return replace(candidate, cost=int(origin is not DerivedFrom.FUNCTION), preference=-1, assumption=origin)

    def _parts_of(self, weight: ModelWeight, tensor: Tensor, situation: Situation) -> list[SourceCandidate]:
        free = self._free_parts(weight, tensor, situation)
        next_in_storage = min((part.piece for part in free if part.is_recorded), key=_index_of_part, default=None)
        candidates = []
        for piece, is_recorded, swaps in free:
            # It is common to cut a matrix where PyTorch does not, and rare to cut anything else.
            is_rare = weight.product is None and not is_recorded and (weight.is_vector or tensor.is_layer)
            cost = max(swaps - 1, 0) + is_rare
            candidate = SourceCandidate(piece, cost, is_next_in_storage=piece == next_in_storage != free[0].piece)
            candidates.append(self._judged(weight, candidate, tensor))
        return candidates

    def _free_parts(self, weight: ModelWeight, tensor: Tensor, situation: Situation) -> list[cuts.TensorPart]:
        found = self._parts(weight, tensor, situation.allowance)
        settled = [piece.cuts[0][0] for piece, _ in situation.taken.get(tensor.name, ()) if piece.cuts]
        if settled:
            # Another weight has chosen the cut, and has paid for its swaps.
            pieces = [tensor.piece.part(settled[0], index) for index in range(len(settled[0].sizes))]
            found = [part for part in found if not part.swaps]
            found += [cuts.TensorPart(piece) for piece in pieces if piece.stored_size == weight.size]
        return [part for part in found if self.is_free(part.piece, situation)]

    def _find_parts(self, weight: ModelWeight, tensor: Tensor, most_swaps: int) -> list[cuts.TensorPart]:
        splits, wanted = self._inventory.uses.splits(tensor.name), self._wanted_part(weight)
        if weight.is_vector and (tensor.data.ndim > 1 or weight.node.kind is Kind.MULTIPLY):
            return list(cuts.recorded_parts(tensor.piece, splits, wanted))
        return cuts.parts(tensor.piece, splits, wanted, most_swaps)

    def _find_joined_parts(self, weight: ModelWeight, tensor: Tensor) -> list[SourceCandidate]:
        """Some parts of a tensor as one, where they take turns in it and so no single cut gives them."""
        found = []
        for split in self._inventory.uses.splits(tensor.name) if weight.product else ():
            if split.groups > 1:
                parts = list(joins.in_parts(tensor.piece, split).pieces())
                found += joins.concatenations([parts], joins.WantedJoin(weight.size))
        return [SourceCandidate(join.source, join=join) for join in found if tensor.derived is None]

    def _find_wanted_part(self, weight: ModelWeight) -> cuts.WantedPart:
        if weight.product is None:
            return cuts.WantedPart(weight.size, weight.alike)
        counts = [count for sibling in weight.siblings for count in _head_counts(self.feature_shape(sibling))]
        attention = [
            size_of(each.product.outputs) // each.head for each in weight.siblings if each.product and each.head
        ]
        if attention:
            # Attention's parts take turns by key head, if at all.
            counts = [max(min(attention), 1)]
        alike = [sibling for sibling in weight.siblings if sibling.size == weight.size]
        alike.sort(key=lambda sibling: usage.time_of_first_use(self._graph, sibling))
        sizes = tuple(sibling.size for sibling in weight.siblings)
        return cuts.WantedPart(weight.size, weight.alike, sizes, tuple(counts), alike.index(weight))

    def _sums(self, weight: ModelWeight, terms: Sequence[SourceCandidate]) -> Iterator[SourceCandidate]:
        is_alone = self.is_only_leaf_in_its_sum(weight)
        for term in terms:
            for rank, source in enumerate(self.sums_with(term.source)):
                is_likely = is_alone and rank == 0
                yield SourceCandidate(source, term.cost + (not is_likely), preference=int(is_likely))

    def _without_experts(self, tensors: Sequence[Tensor], stacks: Sequence[Combined]) -> list[Tensor]:
        """Experts that only the file keeps apart are stacked in order. Their other joins are too many to try."""
        stacked = {piece.name for stack in stacks if stack.how == "stack" for piece in stack.pieces()}
        return [tensor for tensor in tensors if tensor.name not in stacked or self._inventory.uses.knows(tensor.name)]

    def _groups_to_join(
        self, weight: ModelWeight, near: Sequence[Tensor], pool: Sequence[Tensor], situation: Situation
    ) -> list[list[Tensor]]:
        """The groups of tensors of which a port may join some, each in PyTorch's order of use."""
        inventory = self._inventory
        smaller = [tensor for tensor in near if tensor.size < weight.size]
        if not smaller:
            return []
        available = {tensor.name: tensor for tensor in pool}
        recorded = dict.fromkeys(group for tensor in smaller for group in inventory.uses.joins(tensor.name))
        groups = [[available[name] for name in group if name in available] for group in recorded]
        if weight.product is None:
            return [*groups, self._vectors_to_join(weight, near, pool)]
        return [*groups, *self._groups_by_values(smaller, situation)]

    def _groups_by_values(self, tensors: Sequence[Tensor], situation: Situation) -> list[list[Tensor]]:
        """The groups that no operation shows: layers on equal inputs, and tensors that were loaded in another form."""
        others: dict[Hashable, list[Tensor]] = {}
        for tensor in tensors:
            is_unknown = not self._inventory.uses.knows(tensor.name) and tensor.derived is None
            if tensor.owner in situation.matches and (tensor.is_layer or is_unknown):
                others.setdefault(tensor.derived and tensor.derived.origin, []).append(tensor)
            elif is_unknown and not tensor.is_layer:
                others.setdefault(tensor.owner, []).append(tensor)
        return list(others.values())

    def _vectors_to_join(self, weight: ModelWeight, near: Sequence[Tensor], pool: Sequence[Tensor]) -> list[Tensor]:
        """The next vectors that PyTorch read, if the model takes the weight apart into vectors of their sizes."""
        if weight.node.kind is Kind.LOOKUP:
            return []
        sizes = [len(span) for span in self._spans(weight)]
        vectors = [t for t in pool if t.data.ndim == 1 and t.size in sizes and t.derived is None]
        vectors.sort(key=lambda tensor: self._inventory.uses.time_of_reading(tensor.name))
        reached = [position for position, tensor in enumerate(vectors) if tensor in near]
        return vectors[reached[0] : reached[0] + 2 * len(sizes)] if reached else []

    def _find_joins(self, weight: ModelWeight, group: tuple[Tensor, ...]) -> list[SourceCandidate]:
        if len(group) < 2:
            return []
        inventory = self._inventory
        by_call = sorted(group, key=lambda tensor: inventory.position[tensor.name])
        by_definition = sorted(group, key=lambda tensor: inventory.place_in_state_dict(tensor.name))
        orders = [[tensor.piece for tensor in order] for order in (group, by_call, by_definition, group[::-1])]
        counts = _head_counts(self.feature_shape(weight)) if weight.product else []
        found = joins.concatenations(orders, joins.WantedJoin(weight.size, self._spans(weight), tuple(counts)))
        return [self._judged(weight, SourceCandidate(join.source, join=join), group[0]) for join in found]

    def _in_other_orders(
        self, weight: ModelWeight, candidate: SourceCandidate, situation: Situation
    ) -> Iterator[SourceCandidate]:
        """The candidate with the parts that PyTorch took of it in another order, as Keras has the gates of a GRU."""
        for split in self._splits_of(candidate.source):
            if weight.head and split.groups > 1 and len(split.sizes) == 2:
                continue  # These are the rotary halves of each head, whose orders are layouts.
            stored = joins.in_parts(candidate.source, split)
            if order := _latest_order_of_parts(len(split.sizes), situation):
                # A model that keeps the gates of one matrix in another order keeps them so in the next.
                source = replace(stored, members=tuple(stored.members[index] for index in order))
                yield replace(candidate, source=source, join=joins.Join(source), preference=candidate.preference + 1)
                continue
            source = joins.in_order_of_use(stored, split, self._spans(weight))
            # Equal parts that take turns come apart by a layout alone.
            if source == stored and (split.groups == 1 or len(set(split.sizes)) == 1):
                first, second, *rest = stored.members
                source = replace(stored, members=(second, first, *rest))
            yield replace(
                candidate, source=source, join=joins.Join(source), preference=-2, assumption="reordered parts"
            )

    def _splits_of(self, source: Source) -> list[RecordedSplit]:
        """The recorded splits of a source's first tensor that run through all of the source's tensors."""
        pieces = list(source.pieces())
        if any(piece.cuts for piece in pieces) or (isinstance(source, Combined) and source.how == "stack"):
            return []
        splits = self._inventory.uses.splits(pieces[0].name)
        return [split for split in splits if all(p.whole[split.axis] == source.shape[split.axis] for p in pieces)]


def _latest_order_of_parts(count: int, situation: Situation) -> list[int] | None:
    """The order in which the latest weight that joins this many parts of one tensor has them, unless it is theirs."""
    for uses in reversed(list(situation.taken.values())):
        if len(uses) == count and all(piece.cuts and weight is uses[0][1] for piece, weight in uses):
            order = [piece.cuts[0][1] for piece, _ in uses]
            return order if order != sorted(order) == list(range(count)) else None
    return None


def _with_experts(
    weight: ModelWeight, near: Sequence[Tensor], pool: Sequence[Tensor], situation: Situation
) -> list[Tensor]:
    """An expert's own input is only some of the tokens, so it counts as near once the module around it is reached."""
    inside = [t for t in pool if t.size < weight.size and not situation.reached.isdisjoint(_parents(t.owner))]
    return list(dict.fromkeys([*near, *inside]))


def _index_of_part(piece: Piece) -> list[int]:
    return [index for _, index in piece.cuts]


def _head_counts(features: Shape) -> list[int]:
    return list(itertools.accumulate(features[:-1], operator.mul))


@functools.lru_cache(maxsize=4096)
def _parents(module: str) -> tuple[str, ...]:
    """The nearest modules around a numbered one."""
    return tuple(prefix or ROOT for prefix in itertools.islice(prefixes(module), 3))
