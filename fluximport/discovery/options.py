"""What may fill a cell at one point of the search, the likeliest first.

Say that the cell is a [16, 48] matrix, whose operand equals what PyTorch gave to `q`, `k` and `v`, each [16, 16].
Then the options are the concatenations of those three, each with the layouts that fit. `q, k, v` costs nothing, the
other orders cost 1, and a [48, 16] tensor of a module that has not run yet costs 4.

Names and PyTorch's order of calls only order the options. Values decide among them.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import size_of
from fluximport.discovery import sources
from fluximport.discovery.biases import bias_for
from fluximport.discovery.cells import Cell
from fluximport.discovery.features import feature_shape, rotary_pairs
from fluximport.discovery.hints import Taken, is_recurrent, is_usual_sum, role_of, unlikeness
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.layouts import Variant, layouts
from fluximport.discovery.recipes import Combined, Cut, Layout, Piece, Recipe, Scale, Source
from fluximport.discovery.rows import RowMatch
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
    """Set if the source's module was given the very operand that the cell is applied to."""
    follows: bool = False


@dataclass(frozen=True)
class Situation:
    """What the search knows when it comes to a cell."""

    taken: Taken
    recipes: Mapping[Cell, Recipe]
    ready: Set[str]
    """The modules that have an input which some JAX value equals."""
    seen: Mapping[str, RowMatch]
    """The modules whose input is the cell's operand."""

    def has_reached(self, tensor: Tensor) -> bool:
        return tensor.owner in self.ready or tensor.owner in self.seen

    def is_free(self, source: Source) -> bool:
        return not any(
            piece.overlaps(other) for piece in source.pieces() for other, _ in self.taken.get(piece.name, ())
        )


class Options:
    def __init__(self, graph: UnrolledGraph, inventory: Inventory) -> None:
        self._inventory = inventory
        self._features = functools.cache(lambda cell: feature_shape(graph, cell))
        self._rotary_pairs = functools.cache(lambda cell: rotary_pairs(graph, cell))
        self._layouts = functools.cache(lambda cell, *rest: layouts(cell, rest[0], self._features(cell), *rest[1:]))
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

    def of(self, cell: Cell, situation: Situation) -> list[Option]:
        if cell.slot in self._inventory.given.slots:
            return [Option(None, _AS_IT_IS, 0, next(iter(situation.seen.values()), None))]
        pool = self._pool(cell)
        others = [*self._of_reached_modules(cell, pool, situation), *self._of_other_modules(cell, pool, situation)]
        others.sort(key=lambda option: self._rank(cell, option, situation))
        found = list(self._following(cell, situation))
        surcharge = 2 if found else 0
        for rank, option in enumerate(others):
            found.append(replace(option, cost=option.cost + surcharge + min(rank, 1)))
        return self._with_own_values(cell, found, situation) if cell.slot.has_initial else found

    def _rank(self, cell: Cell, option: Option, situation: Situation) -> tuple[int, ...]:
        assert option.source is not None
        tensor = self._inventory.tensors[next(option.source.pieces()).name]
        # A module with many matrices, such as one of experts, vouches less for each than a plain layer does.
        is_one_of_many = option.match is not None and not tensor.is_layer
        return option.cost, option.match is None, *unlikeness(cell, option.source, situation.taken), is_one_of_many

    def _with_own_values(self, cell: Cell, found: list[Option], situation: Situation) -> list[Option]:
        """Add the choice of keeping the model's initial values, which comes first for state and for tables."""
        if not cell.slot.required or not cell.is_float or self._lacks_bias(cell, situation.recipes):
            return [Option(None, _AS_IT_IS), *(replace(option, cost=option.cost + 1) for option in found)]
        return found if cell.product else [*found, Option(None, _AS_IT_IS, 2)]

    def _pool(self, cell: Cell) -> list[Tensor]:
        """The tensors of the cell's sort."""
        is_matrix = cell.product is not None and cell.size > max(cell.shape, default=1)
        pool = [t for t in (self._matrices if is_matrix else self._available) if t.is_float == cell.is_float]
        # A weight's length and direction are never applied as they are.
        return [tensor for tensor in pool if not tensor.whole] if cell.product else pool

    def _of_other_modules(self, cell: Cell, pool: list[Tensor], situation: Situation) -> Iterator[Option]:
        """Whole tensors of the modules that PyTorch ran next, though no JAX value equals their input."""
        fitting = [t for t in pool if t.size == cell.size and not situation.has_reached(t)]
        free = [tensor for tensor in fitting if situation.is_free(tensor.piece)]
        owners = list(dict.fromkeys(tensor.owner for tensor in free))[:_UNREADY_MODULES]
        for tensor in free:
            if tensor.owner in owners and (variants := self._layouts(cell, tensor.data.shape, None, False)):
                yield Option(tensor.piece, variants, 3 if cell.product else 2)

    def _of_reached_modules(self, cell: Cell, pool: list[Tensor], situation: Situation) -> list[Option]:
        near = [tensor for tensor in pool if situation.has_reached(tensor)]
        exact = self._vectors(cell, near) if cell.is_vector else self._arrays(cell, near, pool, situation)
        queries = [source for source in exact if role_of(source) == "q"] or exact[:1]
        found: list[Option] = []
        for source in filter(situation.is_free, exact):
            found += self._options_for(cell, source, situation, is_query=source in queries)
        has_exact_fit = any(option.match and not option.cost for option in found)

        found += [variant for option in found for variant in self._with_other_pairs(cell, option)]
        for source in filter(situation.is_free, self._repeated(cell, near, situation)):
            for option in self._options_for(cell, source, situation):
                found.append(_departing(option, source, "repeated heads"))
        if not has_exact_fit and not cell.is_vector:
            for tensor in near:
                if situation.is_free(tensor.piece) and (tensor.size != cell.size):
                    found += self._options_for(cell, tensor.piece, situation)
        return found

    def _whole_tensors(self, cell: Cell, near: list[Tensor]) -> list[Piece]:
        return [piece for tensor in near if tensor.size == cell.size for piece in self._inventory.forms_of(tensor)]

    def _vectors(self, cell: Cell, near: list[Tensor]) -> list[Source]:
        """The sources of exactly the size of a cell that is a vector."""
        pieces = self._whole_tensors(cell, near)
        if cell.node.kind is Kind.MULTIPLY:
            return [*pieces]
        pieces += [part for tensor in near if tensor.data.ndim == 1 for part in self._parts(cell, tensor)]
        totals = dict.fromkeys(total for piece in pieces for total in self._sums(piece))
        return [*totals, *pieces]

    def _sums(self, piece: Piece) -> list[Combined]:
        return [*sources.sums(piece, self._inventory), *sources.gated_sums(piece, self._inventory)]

    def _arrays(self, cell: Cell, near: list[Tensor], pool: list[Tensor], situation: Situation) -> list[Source]:
        """The sources of exactly the size of any other cell."""
        found: list[Source] = [*self._whole_tensors(cell, near)]
        found += [part for tensor in near for part in self._parts(cell, tensor)]
        # An expert's own input is only some of the tokens, so the module around the experts vouches for it.
        inside = [t for t in pool if t.size < cell.size and not situation.ready.isdisjoint(_parents(t.owner))]
        vouched = {tensor.name: tensor for tensor in near + inside}
        found += sources.stacks(list(vouched.values()), cell, self._inventory)
        if cell.product:
            joinable = [tensor for tensor in near if tensor.owner in situation.seen or not tensor.is_layer]
            found += sources.concatenations(joinable, cell.size, sources.head_counts(self._features(cell)))
        return found

    def _parts_of(self, cell: Cell, tensor: Tensor) -> list[Piece]:
        siblings = cell.siblings if cell.product else []
        counts = [count for sibling in siblings for count in sources.head_counts(self._features(sibling))]
        # Attention's parts take turns by key head, if at all.
        if keys := [size_of(other.product.outputs) // other.head for other in siblings if other.product and other.head]:
            counts = [max(min(keys), 1)]
        return list(sources.parts(tensor.piece, cell.size, cell.alike, [sibling.size for sibling in siblings], counts))

    def _repeated(self, cell: Cell, near: list[Tensor], situation: Situation) -> Iterator[Piece]:
        head = max(sibling.head for sibling in cell.siblings)
        if cell.product and cell.is_attention and head:
            for tensor in near:
                if tensor.owner in situation.seen:
                    yield from sources.repeated_heads(tensor.piece, cell.size, size_of(cell.product.inputs), head)

    def _with_other_pairs(self, cell: Cell, option: Option) -> Iterator[Option]:
        """The option with rotary features paired otherwise, where those are only part of a head."""
        if cell.head and option.source and not option.cost:
            features = size_of(cell.product.outputs) if cell.product else cell.size
            for pairs in self._rotary_pairs(cell):
                for source in sources.with_other_pairs(option.source, features, pairs):
                    yield _departing(option, source, ("rotary pairs", pairs.number, pairs.are_adjacent))

    def _options_for(self, cell: Cell, source: Source, situation: Situation, *, is_query: bool = False) -> list[Option]:
        """The option of one source, if any layout fits, and those in which its queries are scaled."""
        tensors = [self._inventory.tensors[piece.name] for piece in source.pieces()]
        match = next((situation.seen[tensor.owner] for tensor in tensors if tensor.owner in situation.seen), None)
        is_exact = math.prod(source.shape) == cell.size
        is_fused = cell.head > 0 and _may_be_fused(cell, source)
        variants = self._variants(cell, source, match, is_query and not is_fused)
        if not variants or (cell.product and not is_exact and match is None):
            return []
        cost = _cost(cell, source, tensors[0], match)
        if cost:
            return [Option(source, variants, cost)]
        # Only a vocabulary is commonly padded, and a matrix over the vocabulary comes last.
        is_unusually_padded = not is_exact and cell.product is not None and not cell.is_last
        if is_unusually_padded:
            variants = [(tags | {"padding"}, layout) for tags, layout in variants]
        found = [Option(source, variants, 0, match)]
        if is_fused and match:
            found += [Option(scaled, variants, 1, match) for scaled in _with_scaled_queries(cell, source)]
        return found

    def _variants(self, cell: Cell, source: Source, match: RowMatch | None, is_query: bool) -> list[Variant]:
        variants = self._layouts(cell, source.shape, match and match.inputs, is_query)
        if match and match.segments:
            # Such an order could also make up for a wrong choice in the layers before, so it counts twice.
            axis, departures = match.inputs[0].axis, {"listed inputs", ("listed inputs", cell)}
            variants = [
                (tags | departures, replace(layout, segments=match.segments, input_axis=axis))
                for tags, layout in variants
            ]
        groups = [cut.groups for piece in source.pieces() for cut, _ in piece.cuts if cut.groups > 1]
        if groups and not cell.is_attention:
            variants = [(tags | {("groups", groups[0])}, layout) for tags, layout in variants]
        return variants

    def _lacks_bias(self, cell: Cell, recipes: Mapping[Cell, Recipe]) -> bool:
        source = recipes[cell.leader].source if cell.leader and cell.leader in recipes else None
        return source is not None and not any(self._inventory.bias_of(piece.name) for piece in source.pieces())

    def _following(self, cell: Cell, situation: Situation) -> Iterator[Option]:
        """The bias of the layer that the cell's matrix came from. Values cannot place a key's bias, but this does."""
        if cell.leader is None or cell.leader not in situation.recipes:
            return
        recipe = bias_for(cell, situation.recipes[cell.leader], self._inventory)
        if recipe is None or recipe.source is None:
            return
        totals = self._sums(recipe.source) if isinstance(recipe.source, Piece) else []
        found: list[Source] = [source for source in (*totals, recipe.source) if situation.is_free(source)]
        found.sort(key=lambda source: (not is_usual_sum(source), unlikeness(cell, source, situation.taken)))
        for rank, source in enumerate(found):
            yield Option(source, [(frozenset(), recipe.layout)], min(rank, 2), follows=True)


def _departing(option: Option, source: Source, departure: Hashable) -> Option:
    """The option with a reindexed source, in the layouts that take the reindexed axis for the outputs."""
    axis = next(piece.reindex.axis for piece in source.pieces() if piece.reindex)
    variants = [(tags | {departure}, layout) for tags, layout in option.variants if layout.in_out == axis]
    return replace(option, source=source, variants=variants)


@functools.lru_cache(maxsize=4096)
def _parents(module: str) -> tuple[str, ...]:
    """The nearest modules around a numbered one."""
    return tuple(prefix or ROOT for prefix in itertools.islice(prefixes(module), 3))


def _cost(cell: Cell, source: Source, tensor: Tensor, match: RowMatch | None) -> int:
    """The cost of a source whose module is ready."""
    if isinstance(source, Combined) and source.how == "stack":
        return 0
    if not is_usual_sum(source):
        return 1
    is_part = isinstance(source, Piece) and bool(source.cuts)
    if cell.product is None:
        return int(is_part and (cell.is_vector or tensor.is_layer) and not is_recurrent(source))
    if match is None:
        # A plain layer applies its weight to its input, so another operand speaks against it, but for patches.
        is_same_sort = (len(source.shape) > 2) == bool(cell.product.window)
        return 2 if tensor.is_layer and is_same_sort else 0
    # The other parts of a fused layer must have somewhere to go.
    return int(is_part and tensor.is_layer and sum(sibling.size for sibling in cell.siblings) < tensor.size)


def _may_be_fused(cell: Cell, source: Source) -> bool:
    """Whether the cell may make queries, keys and values at once."""
    if cell.product is None or len(source.shape) != 2:
        return False
    if any(sibling.is_attention for sibling in cell.siblings if sibling is not cell):
        return False
    if isinstance(source, Combined):
        return len(source.members) == 3
    return max(source.shape) == 3 * min(source.shape) and source.reindex is None


def _with_scaled_queries(cell: Cell, source: Source) -> Iterator[Source]:
    if isinstance(source, Piece):
        axis = source.shape.index(max(source.shape))
        cut = Cut(axis, (source.shape[axis] // 3,) * 3)
        source = Combined("concat", tuple(source.part(cut, index) for index in range(3)), axis)
    query, *rest = source.members
    if isinstance(query, Piece):
        for power in (-0.5, 0.5):
            yield replace(source, members=(replace(query, scale=Scale(cell.head, power)), *rest))
