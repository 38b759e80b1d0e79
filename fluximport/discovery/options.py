"""What may fill a weight at one point of the search: each source with its layouts and its cost, the likeliest first.

Say that the weight is a [16, 48] matrix, whose operand equals what PyTorch gave to `q`, `k` and `v`, each [16, 16].

    cost 0   q, k and v joined, in the order in which the two programs use them
    cost 1   the same with two of them swapped
    cost 4   a [48, 16] tensor of a module that the search has not reached

The likeliest option is free, and any other costs at least 1. Names only break ties in that order, and values decide.
"""

import copy
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from fluximport.dataflow.factors import size_of
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery import heads
from fluximport.discovery.biases import bias_for
from fluximport.discovery.features import rotary_pairs
from fluximport.discovery.hints import Taken, role_of, unlikeness
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.layouts import Variant, layouts
from fluximport.discovery.recipes import Combined, Layout, Source
from fluximport.discovery.rows import RowMatch
from fluximport.discovery.sources import Situation, SourceCandidate, SourceFinder
from fluximport.discovery.weights import ModelWeight

# How many modules are tried whose input no JAX value equals so far.
_MOST_UNREACHED_MODULES = 3
# The costs of going against the evidence.
_OTHER_OPERAND = 2
_NOT_THE_LAYERS_BIAS = 2
_UNREACHED_VECTOR, _UNREACHED_MATRIX = 2, 3
_OWN_VALUES = 2

_AS_IT_IS: list[Variant] = [(frozenset(), Layout(()))]


@dataclass(frozen=True)
class Option:
    """A source, with the layouts that it may take. Without a source, the weight keeps the model's own values."""

    source: Source | None
    variants: Sequence[Variant]
    cost: int = 0
    """How unlikely it is."""
    match: RowMatch | None = None
    """Set if the source's module was given the very operand that the weight is applied to."""
    follows: bool = False
    """Set on a bias that comes from the same layer as its matrix."""

    def assuming(self, assumption: Hashable) -> "Option":
        """The option with one more assumption in each of its layouts. None stands for no assumption."""
        if assumption is None:
            return self
        return replace(self, variants=[(assumptions | {assumption}, layout) for assumptions, layout in self.variants])


_Unpriced = tuple[Option, SourceCandidate]
"""An option before its rank is added to its cost, and the candidate that it was made from."""


class OptionFinder:
    def __init__(self, graph: UnrolledGraph, inventory: Inventory) -> None:
        self._inventory = inventory
        self._sources = SourceFinder(graph, inventory)
        self._rotary_pairs = functools.cache(functools.partial(rotary_pairs, graph))
        self._layouts = functools.cache(layouts)
        self._available: list[Tensor] = []
        self._matrices: list[Tensor] = []

    def without_used(self, taken: Taken) -> "OptionFinder":
        """A finder for one attempt, which leaves out the tensors that are used up. It shares this one's caches."""
        finder = copy.copy(self)
        finder._available = [tensor for tensor in self._inventory.usable if not self._is_used_up(tensor, taken)]
        finder._matrices = [tensor for tensor in finder._available if tensor.data.ndim > 1]
        return finder

    def _is_used_up(self, tensor: Tensor, taken: Taken) -> bool:
        if any(name in taken for name in self._inventory.other_forms(tensor.name)):
            return True
        return sum(piece.stored_size for piece, _ in taken.get(tensor.name, ())) >= tensor.size

    def matrix_owners(self) -> list[str]:
        """The modules whose input a matrix may yet be applied to."""
        return list(dict.fromkeys(tensor.owner for tensor in (*self._matrices, *self._inventory.given_matrices)))

    def of(self, weight: ModelWeight, situation: Situation) -> list[Option]:
        """The options for a weight, the likeliest first."""
        if weight.slot in self._inventory.given.slots:
            return [Option(None, _AS_IT_IS, match=next(iter(situation.matches.values()), None))]
        pool = self._pool(weight)
        found = self._of_reached_modules(weight, pool, situation)
        found += self._of_unreached_modules(weight, pool, situation)
        found.sort(key=lambda unpriced: self._rank(weight, unpriced, situation))

        biases = self._biases_of_its_matrix(weight, situation)
        options = biases + _priced(found, _NOT_THE_LAYERS_BIAS if biases else 0, situation.allowance)
        return self._with_own_values(weight, options, situation) if weight.slot.has_initial else options

    def _pool(self, weight: ModelWeight) -> list[Tensor]:
        """The tensors of the weight's sort."""
        is_matrix = weight.product is not None and weight.size > max(weight.shape, default=1)
        pool = [t for t in (self._matrices if is_matrix else self._available) if t.is_float == weight.is_float]
        # A weight's length and direction are never applied as they are.
        return [tensor for tensor in pool if not tensor.whole] if weight.product else pool

    def _rank(self, weight: ModelWeight, unpriced: _Unpriced, situation: Situation) -> tuple[int, ...]:
        """A key that puts the likelier of two options first."""
        option, candidate = unpriced
        assert option.source is not None
        by_names = unlikeness(weight, option.source, situation.taken)
        # A module with many matrices, such as one of experts, says less about each than a plain layer does.
        is_one_of_many = option.match is not None and not self._first_tensor(option.source).is_layer
        return option.cost, option.match is None, -candidate.preference, *by_names, is_one_of_many

    def _first_tensor(self, source: Source) -> Tensor:
        return self._inventory.tensors[next(source.pieces()).name]

    def _of_reached_modules(self, weight: ModelWeight, pool: list[Tensor], situation: Situation) -> list[_Unpriced]:
        candidates = self._sources.candidates(weight, pool, situation)
        queries = [each for each in candidates if role_of(each.source) == "q"]
        if not queries:
            # With fewer key heads than query heads, the queries are no candidate for the keys' weight.
            queries = [each for each in candidates[:1] if not role_of(each.source)]
        found: list[_Unpriced] = []
        for candidate in candidates:
            options = self._options_for(weight, candidate, situation, is_query=candidate in queries)
            found += [(option, candidate) for option in options]
        has_exact_fit = any(option.match and not option.cost for option, _ in found)

        near = [tensor for tensor in pool if situation.has_reached(tensor)]
        found += self._with_repeated_heads(weight, near, situation)
        for option, candidate in list(found):
            found += [(paired, replace(candidate, join=None)) for paired in self._with_other_pairs(weight, option)]
        if not has_exact_fit and not weight.is_vector:
            found += self._of_other_sizes(weight, pool, situation)
        return found

    def _with_repeated_heads(
        self, weight: ModelWeight, near: list[Tensor], situation: Situation
    ) -> Iterator[_Unpriced]:
        for source in self._sources.with_repeated_heads(weight, near, situation):
            candidate = SourceCandidate(source)
            for option in self._options_for(weight, candidate, situation):
                assert option.source is not None
                yield _reindexed(option, option.source, "repeated heads"), candidate

    def _of_other_sizes(self, weight: ModelWeight, pool: list[Tensor], situation: Situation) -> Iterator[_Unpriced]:
        for candidate in self._sources.of_other_sizes(weight, pool, situation):
            for option in self._options_for(weight, candidate, situation):
                yield option, candidate

    def _of_unreached_modules(
        self, weight: ModelWeight, pool: list[Tensor], situation: Situation
    ) -> Iterator[_Unpriced]:
        """Whole tensors of the modules that PyTorch ran next, though no JAX value equals their input."""
        fitting = [tensor for tensor in pool if tensor.size == weight.size and not situation.has_reached(tensor)]
        free = [tensor for tensor in fitting if self._sources.is_free(tensor.piece, situation)]
        owners = list(dict.fromkeys(tensor.owner for tensor in free))[:_MOST_UNREACHED_MODULES]
        for tensor in free:
            if tensor.owner in owners and (variants := self._variants(weight, tensor.piece, None, may_scale=False)):
                cost = _UNREACHED_MATRIX if weight.product else _UNREACHED_VECTOR
                preference = -1 if tensor.derived else 0
                yield Option(tensor.piece, variants, cost), SourceCandidate(tensor.piece, preference=preference)

    def _options_for(
        self, weight: ModelWeight, candidate: SourceCandidate, situation: Situation, *, is_query: bool = False
    ) -> list[Option]:
        """The option of one source, if any layout fits, and those in which its queries are scaled."""
        source = candidate.source
        match = self._match_of(source, situation)
        projections = self._as_projections(weight, source)
        variants = self._variants(weight, source, match, may_scale=projections is None)
        is_resized_matrix = _is_resized_matrix(weight, source)
        # Nearly any tensor fits once it is resized, so there must be other evidence for it.
        has_evidence = match is not None or _is_stack(source)
        if not variants or (is_resized_matrix and not has_evidence):
            return []
        if weight.head and not is_query:
            variants = _with_unlikely_scales(variants)

        mismatch = _cost_of_mismatch(weight, source, self._first_tensor(source), match)
        option = Option(source, variants, candidate.cost + mismatch, None if mismatch else match)
        option = option.assuming(candidate.assumption)
        # Only a vocabulary is commonly padded, and a matrix over the vocabulary comes last.
        if is_resized_matrix and not weight.is_last:
            option = option.assuming("padding")
        if projections is None or option.match is None:
            return [option]
        scaled = heads.with_scaled_queries(projections, weight.head)
        return [option, *(replace(option, source=other, cost=option.cost + 1) for other in scaled)]

    def _as_projections(self, weight: ModelWeight, source: Source) -> Combined | None:
        return heads.as_projections(weight, source, self._inventory.uses.splits(self._first_tensor(source).name))

    def _match_of(self, source: Source, situation: Situation) -> RowMatch | None:
        owners = (self._inventory.tensors[piece.name].owner for piece in source.pieces())
        return next((situation.matches[owner] for owner in owners if owner in situation.matches), None)

    def _variants(self, weight: ModelWeight, source: Source, match: RowMatch | None, may_scale: bool) -> list[Variant]:
        features = self._sources.feature_shape(weight)
        variants = self._layouts(weight, source.shape, features, match.inputs if match else None, may_scale)
        if match and match.segments:
            # Such an order could also make up for a wrong choice in the layers before, so it counts twice.
            axis, listed = match.inputs[0].axis, {"listed inputs", ("listed inputs", weight)}
            variants = [
                (assumptions | listed, replace(layout, segments=match.segments, input_axis=axis))
                for assumptions, layout in variants
            ]
        groups = [cut.groups for piece in source.pieces() for cut, _ in piece.cuts if cut.groups > 1]
        if groups and not weight.is_attention:
            variants = [(assumptions | {("groups", groups[0])}, layout) for assumptions, layout in variants]
        return variants

    def _with_other_pairs(self, weight: ModelWeight, option: Option) -> Iterator[Option]:
        """The option with rotary features paired otherwise, where those are only part of a head."""
        if weight.head and option.source and not option.cost:
            features = size_of(weight.product.outputs) if weight.product else weight.size
            for pairs in self._rotary_pairs(weight):
                whole = self._as_projections(weight, option.source) or option.source
                for source in heads.with_other_pairs(whole, features, pairs):
                    yield _reindexed(option, source, ("rotary pairs", pairs.number, pairs.are_adjacent))

    def _biases_of_its_matrix(self, weight: ModelWeight, situation: Situation) -> list[Option]:
        """The bias of the layer that the weight's matrix came from. Values cannot place a key's bias, but this does."""
        if weight.bias_of is None or weight.bias_of not in situation.recipes:
            return []
        recipe = bias_for(weight, situation.recipes[weight.bias_of], self._inventory)
        if recipe is None or recipe.source is None:
            return []
        sums = self._sources.sums_with(recipe.source)
        if self._sources.is_only_leaf_in_its_sum(weight):
            sources = [*sums[:1], recipe.source, *sums[1:]]
        else:
            sources = [recipe.source, *sums]
        free = [source for source in sources if self._sources.is_free(source, situation)]
        variants: list[Variant] = [(frozenset(), recipe.layout)]
        return [Option(source, variants, min(rank, 2), follows=True) for rank, source in enumerate(free)]

    def _with_own_values(self, weight: ModelWeight, options: list[Option], situation: Situation) -> list[Option]:
        """Add the choice of keeping the model's initial values, which comes first for state and for tables."""
        if not weight.slot.required or not weight.is_float or self._lacks_bias(weight, situation):
            return [Option(None, _AS_IT_IS), *(replace(option, cost=option.cost + 1) for option in options)]
        is_matrix = weight.product is not None or weight.node.kind is Kind.GROUPED_MATMUL
        return options if is_matrix else [*options, Option(None, _AS_IT_IS, _OWN_VALUES)]

    def _lacks_bias(self, weight: ModelWeight, situation: Situation) -> bool:
        """Whether the weight is the bias of a matrix that has none in PyTorch."""
        if weight.bias_of is None or weight.bias_of not in situation.recipes:
            return False
        source = situation.recipes[weight.bias_of].source
        return source is not None and not any(self._inventory.bias_of(piece.name) for piece in source.pieces())


def _priced(ranked: Sequence[_Unpriced], surcharge: int, allowance: int) -> list[Option]:
    """The options with their final costs, and then the other orders of the joins that the allowance covers."""
    options: list[Option] = []
    reordered: dict[Source, Option] = {}
    for option, candidate in ranked:
        cost = option.cost + surcharge
        if options and candidate.is_next_in_storage:
            option = option.assuming("parts in stored order")
        elif options:
            cost += 1
        options.append(replace(option, cost=cost))
        if candidate.join and option.source == candidate.source:
            # Another order costs 1 for each swap. That takes the place of the 1 for not being the likeliest option.
            base = option.cost + surcharge
            for swaps, source in candidate.join.reordered(allowance - base):
                reordered.setdefault(source, replace(option, source=source, cost=base + swaps))
    listed = {option.source for option in options}
    return options + [option for source, option in reordered.items() if source not in listed]


def _reindexed(option: Option, source: Source, assumption: Hashable) -> Option:
    """The option with a reindexed source, in the layouts that take the reindexed axis for the outputs."""
    axis = next(piece.reindex.axis for piece in source.pieces() if piece.reindex)
    variants = [(assumptions, layout) for assumptions, layout in option.variants if layout.in_out == axis]
    return replace(option, source=source, variants=variants).assuming(assumption)


def _with_unlikely_scales(variants: Sequence[Variant]) -> list[Variant]:
    """Scaling the keys gives the same scores as scaling the queries, and ports do the latter."""
    return [
        (assumptions | {"scaled keys"} if layout.scale else assumptions, layout) for assumptions, layout in variants
    ]


def _is_resized_matrix(weight: ModelWeight, source: Source) -> bool:
    return weight.product is not None and math.prod(source.shape) != weight.size


def _is_stack(source: Source) -> bool:
    return isinstance(source, Combined) and source.how == "stack"


def _cost_of_mismatch(weight: ModelWeight, source: Source, tensor: Tensor, match: RowMatch | None) -> int:
    """What it costs that a matrix is used otherwise in JAX than the source's first tensor is in PyTorch."""
    if weight.product is None or _is_stack(source) or not tensor.is_layer:
        return 0
    if match is None:
        # A plain layer applies its weight to its input. Only a convolution on patches may become a dense layer.
        is_same_sort = (len(source.shape) > 2) == bool(weight.product.window)
        return _OTHER_OPERAND if is_same_sort else 0
    # The other parts of a fused layer must have somewhere to go.
    is_part = any(piece.cuts for piece in source.pieces())
    return int(is_part and sum(sibling.size for sibling in weight.siblings) < tensor.size)
