"""What may fill a weight at one point of the search, the likeliest first.

Say that the weight is a [16, 48] matrix, whose operand equals what PyTorch gave to `q`, `k` and `v`, each [16, 16].
Then the options are the concatenations of those three, each with the layouts that fit. `q, k, v` costs nothing, the
other orders cost 1, and a [48, 16] tensor of a module that has not run yet costs 4.

Names and PyTorch's order of calls only order the options. Values decide among them.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from fluximport.dataflow.factors import size_of
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery import sources
from fluximport.discovery.biases import bias_for
from fluximport.discovery.features import feature_shape, rotary_pairs
from fluximport.discovery.hints import Taken, is_recurrent, is_usual_sum, role_of, unlikeness
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.layouts import Variant, layouts
from fluximport.discovery.recipes import Combined, Cut, Layout, Piece, Recipe, Scale, Source
from fluximport.discovery.rows import RowMatch
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import ROOT
from fluximport.patterns import prefixes

# How many modules are tried that no value so far vouches for.
_UNREADY_MODULES = 3
_AS_IT_IS: list[Variant] = [(frozenset(), Layout(()))]


@dataclass(frozen=True)
class Option:
    """A source, with the layouts that it may take. `cost` says how unlikely it is."""

    source: Source | None
    variants: Sequence[Variant]
    cost: int = 0
    match: RowMatch | None = None
    """Set if the source's module was given the very operand that the weight is applied to."""
    follows: bool = False


@dataclass(frozen=True)
class Situation:
    """What the search knows when it comes to a weight."""

    taken: Taken
    recipes: Mapping[ModelWeight, Recipe]
    ready: Set[str]
    """The modules that have an input which some JAX value equals."""
    seen: Mapping[str, RowMatch]
    """The modules whose input is the weight's operand."""

    def has_reached(self, tensor: Tensor) -> bool:
        return tensor.owner in self.ready or tensor.owner in self.seen

    def is_free(self, source: Source) -> bool:
        return not any(
            piece.overlaps(other) for piece in source.pieces() for other, _ in self.taken.get(piece.name, ())
        )


class Options:
    def __init__(self, graph: UnrolledGraph, inventory: Inventory) -> None:
        self._inventory = inventory
        self._features = functools.cache(lambda weight: feature_shape(graph, weight))
        self._rotary_pairs = functools.cache(lambda weight: rotary_pairs(graph, weight))
        self._layouts = functools.cache(
            lambda weight, *rest: layouts(weight, rest[0], self._features(weight), *rest[1:])
        )
        self._parts = functools.cache(self._parts_of)
        self._available: list[Tensor] = []
        self._matrices: list[Tensor] = []

    def restrict(self, taken: Taken) -> None:
        """Leave out the tensors that are used up for good."""
        self._available = [tensor for tensor in self._inventory.usable if not self._is_used_up(tensor, taken)]
        self._matrices = [tensor for tensor in self._available if tensor.data.ndim > 1]

    def _is_used_up(self, tensor: Tensor, taken: Taken) -> bool:
        if tensor.whole in taken or any(part in taken for part in tensor.parts):
            return True
        return sum(piece.stored_size for piece, _ in taken.get(tensor.name, ())) >= tensor.size

    def matrix_owners(self) -> list[str]:
        """The modules whose input a matrix may yet be applied to."""
        return list(dict.fromkeys(tensor.owner for tensor in (*self._matrices, *self._inventory.given_matrices)))

    def of(self, weight: ModelWeight, situation: Situation) -> list[Option]:
        if weight.slot in self._inventory.given.slots:
            return [Option(None, _AS_IT_IS, 0, next(iter(situation.seen.values()), None))]
        pool = self._pool(weight)
        others = [*self._of_reached_modules(weight, pool, situation), *self._of_other_modules(weight, pool, situation)]
        others.sort(key=lambda option: self._rank(weight, option, situation))
        found = list(self._following(weight, situation))
        surcharge = 2 if found else 0
        for rank, option in enumerate(others):
            found.append(replace(option, cost=option.cost + surcharge + min(rank, 1)))
        return self._with_own_values(weight, found, situation) if weight.slot.has_initial else found

    def _rank(self, weight: ModelWeight, option: Option, situation: Situation) -> tuple[int, ...]:
        assert option.source is not None
        tensor = self._inventory.tensors[next(option.source.pieces()).name]
        # A module with many matrices, such as one of experts, vouches less for each than a plain layer does.
        is_one_of_many = option.match is not None and not tensor.is_layer
        return option.cost, option.match is None, *unlikeness(weight, option.source, situation.taken), is_one_of_many

    def _with_own_values(self, weight: ModelWeight, found: list[Option], situation: Situation) -> list[Option]:
        """Add the choice of keeping the model's initial values, which comes first for state and for tables."""
        if not weight.slot.required or not weight.is_float or self._lacks_bias(weight, situation.recipes):
            return [Option(None, _AS_IT_IS), *(replace(option, cost=option.cost + 1) for option in found)]
        return found if weight.product else [*found, Option(None, _AS_IT_IS, 2)]

    def _pool(self, weight: ModelWeight) -> list[Tensor]:
        """The tensors of the weight's sort."""
        is_matrix = weight.product is not None and weight.size > max(weight.shape, default=1)
        pool = [t for t in (self._matrices if is_matrix else self._available) if t.is_float == weight.is_float]
        # A weight's length and direction are never applied as they are.
        return [tensor for tensor in pool if not tensor.whole] if weight.product else pool

    def _of_other_modules(self, weight: ModelWeight, pool: list[Tensor], situation: Situation) -> Iterator[Option]:
        """Whole tensors of the modules that PyTorch ran next, though no JAX value equals their input."""
        fitting = [t for t in pool if t.size == weight.size and not situation.has_reached(t)]
        free = [tensor for tensor in fitting if situation.is_free(tensor.piece)]
        owners = list(dict.fromkeys(tensor.owner for tensor in free))[:_UNREADY_MODULES]
        for tensor in free:
            if tensor.owner in owners and (variants := self._layouts(weight, tensor.data.shape, None, False)):
                yield Option(tensor.piece, variants, 3 if weight.product else 2)

    def _of_reached_modules(self, weight: ModelWeight, pool: list[Tensor], situation: Situation) -> list[Option]:
        near = [tensor for tensor in pool if situation.has_reached(tensor)]
        exact = self._vectors(weight, near) if weight.is_vector else self._arrays(weight, near, pool, situation)
        queries = [source for source in exact if role_of(source) == "q"] or exact[:1]
        found: list[Option] = []
        for source in filter(situation.is_free, exact):
            found += self._options_for(weight, source, situation, is_query=source in queries)
        has_exact_fit = any(option.match and not option.cost for option in found)

        found += [variant for option in found for variant in self._with_other_pairs(weight, option)]
        for source in filter(situation.is_free, self._repeated(weight, near, situation)):
            for option in self._options_for(weight, source, situation):
                found.append(_departing(option, source, "repeated heads"))
        if not has_exact_fit and not weight.is_vector:
            for tensor in near:
                if situation.is_free(tensor.piece) and (tensor.size != weight.size):
                    found += self._options_for(weight, tensor.piece, situation)
        return found

    def _whole_tensors(self, weight: ModelWeight, near: list[Tensor]) -> list[Piece]:
        return [piece for tensor in near if tensor.size == weight.size for piece in self._inventory.forms_of(tensor)]

    def _vectors(self, weight: ModelWeight, near: list[Tensor]) -> list[Source]:
        """The sources of exactly the size of a weight that is a vector."""
        pieces = self._whole_tensors(weight, near)
        if weight.node.kind is Kind.MULTIPLY:
            return [*pieces]
        pieces += [part for tensor in near if tensor.data.ndim == 1 for part in self._parts(weight, tensor)]
        totals = dict.fromkeys(total for piece in pieces for total in self._sums(piece))
        return [*totals, *pieces]

    def _sums(self, piece: Piece) -> list[Combined]:
        return [*sources.sums(piece, self._inventory), *sources.gated_sums(piece, self._inventory)]

    def _arrays(
        self, weight: ModelWeight, near: list[Tensor], pool: list[Tensor], situation: Situation
    ) -> list[Source]:
        """The sources of exactly the size of any other weight."""
        found: list[Source] = [*self._whole_tensors(weight, near)]
        found += [part for tensor in near for part in self._parts(weight, tensor)]
        # An expert's own input is only some of the tokens, so the module around the experts vouches for it.
        inside = [t for t in pool if t.size < weight.size and not situation.ready.isdisjoint(_parents(t.owner))]
        vouched = {tensor.name: tensor for tensor in near + inside}
        found += sources.stacks(list(vouched.values()), weight, self._inventory)
        if weight.product:
            joinable = [tensor for tensor in near if tensor.owner in situation.seen or not tensor.is_layer]
            found += sources.concatenations(joinable, weight.size, sources.head_counts(self._features(weight)))
        return found

    def _parts_of(self, weight: ModelWeight, tensor: Tensor) -> list[Piece]:
        siblings = weight.siblings if weight.product else []
        counts = [count for sibling in siblings for count in sources.head_counts(self._features(sibling))]
        # Attention's parts take turns by key head, if at all.
        if keys := [size_of(other.product.outputs) // other.head for other in siblings if other.product and other.head]:
            counts = [max(min(keys), 1)]
        return list(
            sources.parts(tensor.piece, weight.size, weight.alike, [sibling.size for sibling in siblings], counts)
        )

    def _repeated(self, weight: ModelWeight, near: list[Tensor], situation: Situation) -> Iterator[Piece]:
        head = max(sibling.head for sibling in weight.siblings)
        if weight.product and weight.is_attention and head:
            for tensor in near:
                if tensor.owner in situation.seen:
                    yield from sources.repeated_heads(tensor.piece, weight.size, size_of(weight.product.inputs), head)

    def _with_other_pairs(self, weight: ModelWeight, option: Option) -> Iterator[Option]:
        """The option with rotary features paired otherwise, where those are only part of a head."""
        if weight.head and option.source and not option.cost:
            features = size_of(weight.product.outputs) if weight.product else weight.size
            for pairs in self._rotary_pairs(weight):
                for source in sources.with_other_pairs(option.source, features, pairs):
                    yield _departing(option, source, ("rotary pairs", pairs.number, pairs.are_adjacent))

    def _options_for(
        self, weight: ModelWeight, source: Source, situation: Situation, *, is_query: bool = False
    ) -> list[Option]:
        """The option of one source, if any layout fits, and those in which its queries are scaled."""
        tensors = [self._inventory.tensors[piece.name] for piece in source.pieces()]
        match = next((situation.seen[tensor.owner] for tensor in tensors if tensor.owner in situation.seen), None)
        is_exact = math.prod(source.shape) == weight.size
        is_fused = weight.head > 0 and _may_be_fused(weight, source)
        variants = self._variants(weight, source, match, is_query and not is_fused)
        if not variants or (weight.product and not is_exact and match is None):
            return []
        cost = _cost(weight, source, tensors[0], match)
        if cost:
            return [Option(source, variants, cost)]
        # Only a vocabulary is commonly padded, and a matrix over the vocabulary comes last.
        is_unusually_padded = not is_exact and weight.product is not None and not weight.is_last
        if is_unusually_padded:
            variants = [(tags | {"padding"}, layout) for tags, layout in variants]
        found = [Option(source, variants, 0, match)]
        if is_fused and match:
            found += [Option(scaled, variants, 1, match) for scaled in _with_scaled_queries(weight, source)]
        return found

    def _variants(self, weight: ModelWeight, source: Source, match: RowMatch | None, is_query: bool) -> list[Variant]:
        variants = self._layouts(weight, source.shape, match and match.inputs, is_query)
        if match and match.segments:
            # Such an order could also make up for a wrong choice in the layers before, so it counts twice.
            axis, assumptions = match.inputs[0].axis, {"listed inputs", ("listed inputs", weight)}
            variants = [
                (tags | assumptions, replace(layout, segments=match.segments, input_axis=axis))
                for tags, layout in variants
            ]
        groups = [cut.groups for piece in source.pieces() for cut, _ in piece.cuts if cut.groups > 1]
        if groups and not weight.is_attention:
            variants = [(tags | {("groups", groups[0])}, layout) for tags, layout in variants]
        return variants

    def _lacks_bias(self, weight: ModelWeight, recipes: Mapping[ModelWeight, Recipe]) -> bool:
        source = recipes[weight.leader].source if weight.leader and weight.leader in recipes else None
        return source is not None and not any(self._inventory.bias_of(piece.name) for piece in source.pieces())

    def _following(self, weight: ModelWeight, situation: Situation) -> Iterator[Option]:
        """The bias of the layer that the weight's matrix came from. Values cannot place a key's bias, but this does."""
        if weight.leader is None or weight.leader not in situation.recipes:
            return
        recipe = bias_for(weight, situation.recipes[weight.leader], self._inventory)
        if recipe is None or recipe.source is None:
            return
        totals = self._sums(recipe.source) if isinstance(recipe.source, Piece) else []
        found: list[Source] = [source for source in (*totals, recipe.source) if situation.is_free(source)]
        found.sort(key=lambda source: (not is_usual_sum(source), unlikeness(weight, source, situation.taken)))
        for rank, source in enumerate(found):
            yield Option(source, [(frozenset(), recipe.layout)], min(rank, 2), follows=True)


def _departing(option: Option, source: Source, assumption: Hashable) -> Option:
    """The option with a reindexed source, in the layouts that take the reindexed axis for the outputs."""
    axis = next(piece.reindex.axis for piece in source.pieces() if piece.reindex)
    variants = [(tags | {assumption}, layout) for tags, layout in option.variants if layout.in_out == axis]
    return replace(option, source=source, variants=variants)


@functools.lru_cache(maxsize=4096)
def _parents(module: str) -> tuple[str, ...]:
    """The nearest modules around a numbered one."""
    return tuple(prefix or ROOT for prefix in itertools.islice(prefixes(module), 3))


def _cost(weight: ModelWeight, source: Source, tensor: Tensor, match: RowMatch | None) -> int:
    """The cost of a source whose module is ready."""
    if isinstance(source, Combined) and source.how == "stack":
        return 0
    if not is_usual_sum(source):
        return 1
    is_part = isinstance(source, Piece) and bool(source.cuts)
    if weight.product is None:
        return int(is_part and (weight.is_vector or tensor.is_layer) and not is_recurrent(source))
    if match is None:
        # A plain layer applies its weight to its input, so another operand speaks against it, but for patches.
        is_same_sort = (len(source.shape) > 2) == bool(weight.product.window)
        return 2 if tensor.is_layer and is_same_sort else 0
    # The other parts of a fused layer must have somewhere to go.
    return int(is_part and tensor.is_layer and sum(sibling.size for sibling in weight.siblings) < tensor.size)


def _may_be_fused(weight: ModelWeight, source: Source) -> bool:
    """Whether the weight may make queries, keys and values at once."""
    if weight.product is None or len(source.shape) != 2:
        return False
    if any(sibling.is_attention for sibling in weight.siblings if sibling is not weight):
        return False
    if isinstance(source, Combined):
        return len(source.members) == 3
    return max(source.shape) == 3 * min(source.shape) and source.reindex is None


def _with_scaled_queries(weight: ModelWeight, source: Source) -> Iterator[Source]:
    if isinstance(source, Piece):
        axis = source.shape.index(max(source.shape))
        cut = Cut(axis, (source.shape[axis] // 3,) * 3)
        source = Combined("concat", tuple(source.part(cut, index) for index in range(3)), axis)
    query, *rest = source.members
    if isinstance(query, Piece):
        for power in (-0.5, 0.5):
            yield replace(source, members=(replace(query, scale=Scale(weight.head, power)), *rest))
