"""What may fill a cell at one point of the search, the likeliest first.

Names and PyTorch's order of calls only order the options. Values decide among them.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import Factor, flat, in_leaf_order, regroup, size_of
from fluximport.discovery import sources
from fluximport.discovery.cells import Cell
from fluximport.discovery.features import feature_shape
from fluximport.discovery.hints import Taken, is_recurrent, role_of, unlikeness
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.layouts import Variant, layouts
from fluximport.discovery.recipes import Combined, Cut, Layout, Piece, Recipe, Scale, Source, mapped
from fluximport.discovery.rows import RowMatch
from fluximport.patterns import prefixes

_UNREADY_MODULES = 3


@dataclass(frozen=True)
class Option:
    """A source, with the layouts that it may take. `cost` says how unlikely it is."""

    source: Source | None
    variants: Sequence[Variant]
    cost: int = 0
    match: RowMatch | None = None
    """Set if the source's module was given the very operand that the cell is applied to."""
    follows: bool = False


class Options:
    def __init__(self, graph: UnrolledGraph, inventory: Inventory) -> None:
        self._inventory = inventory
        self._features = functools.cache(lambda cell: feature_shape(graph, cell))
        self._layouts = functools.cache(lambda cell, *rest: layouts(cell, rest[0], self._features(cell), *rest[1:]))
        self._parts = functools.cache(self._parts_of)
        self.available: list[Tensor] = []
        self._matrices: list[Tensor] = []

    def restrict(self, taken: Taken) -> None:
        """Leave out the tensors that are used up for good."""
        left = [t for t in self._inventory.usable if sum(_size(piece) for piece, _ in taken.get(t.name, ())) < t.size]
        self.available, self._matrices = left, [tensor for tensor in left if tensor.data.ndim > 1]

    def matrix_owners(self) -> list[str]:
        return list(dict.fromkeys(tensor.owner for tensor in self._matrices))

    def of(
        self, cell: Cell, taken: Taken, recipes: Mapping[Cell, Recipe], ready: Set[str], seen: Mapping[str, RowMatch]
    ) -> list[Option]:
        """`ready` modules have an input that some JAX value equals. For those `seen`, it is the cell's operand."""
        is_float = cell.slot.dtype.kind not in "iub"
        pool = [t for t in (self._matrices if cell.product else self.available) if t.is_float == is_float]
        if cell.product and cell.size == max(cell.shape, default=1):
            pool = [tensor for tensor in self.available if tensor.is_float]
        near = [tensor for tensor in pool if tensor.owner in ready or tensor.owner in seen]
        others = [t for t in pool if t.size == cell.size and t.owner not in ready and t.owner not in seen]
        others = [tensor for tensor in others if _is_free(tensor.piece, taken)]
        owners = list(dict.fromkeys(tensor.owner for tensor in others))[:_UNREADY_MODULES]

        found = list(self._following(cell, taken, recipes))
        extra = 2 if found else 0
        ranked = list(self._near(cell, self._sources(cell, near, pool, ready, seen), near, taken, seen))
        for tensor in others:
            if tensor.owner in owners and (variants := self._layouts(cell, tensor.data.shape, None, False)):
                ranked.append(Option(tensor.piece, variants, 3 if cell.product else 2))
        ranked.sort(key=lambda option: (option.cost, option.match is None, unlikeness(cell, option.source, taken)))
        found += [replace(option, cost=option.cost + extra + (at > 0)) for at, option in enumerate(ranked)]
        if cell.slot.has_initial:
            own = Option(None, [(frozenset(), Layout(()))], 2)
            if not cell.slot.required or not is_float or self._lacks_bias(cell, recipes):
                return [replace(own, cost=0), *(replace(option, cost=option.cost + 1) for option in found)]
            found += [] if cell.product else [own]
        return found

    def _sources(
        self, cell: Cell, near: list[Tensor], pool: list[Tensor], ready: Set[str], seen: Mapping[str, RowMatch]
    ) -> list[Source]:
        """Those of exactly the cell's size."""
        found: list[Source] = [tensor.piece for tensor in near if tensor.size == cell.size]
        if not cell.is_vector or cell.node.kind is not Kind.MULTIPLY:
            found += [part for t in near if not cell.is_vector or t.data.ndim == 1 for part in self._parts(cell, t)]
        if cell.is_vector:
            totals = [*map(self._summed, found), *(self._fused_gru_bias(t.piece) for t in near if t.size == cell.size)]
            return [*dict.fromkeys(total for total in totals if total), *found]
        # An expert's own input is only some of the tokens, so the module around the experts vouches for it.
        inside = [t for t in pool if t.size < cell.size and not ready.isdisjoint(_parents(t.owner))]
        vouched = {tensor.name: tensor for tensor in near + inside}
        stacks = sources.stacks(list(vouched.values()), cell, self._inventory)
        # A product takes modules that run side by side. Only the vectors of all layers are ever used at once.
        found += [s for s in stacks if not cell.product or all(piece.name in vouched for piece in s.pieces())]
        joinable = [t for t in near if t.owner in seen or not t.is_layer] if cell.product else []
        return [*found, *sources.concatenations(joinable, cell.size, sources.head_counts(self._features(cell)))]

    def _near(
        self, cell: Cell, fitting: list[Source], near: list[Tensor], taken: Taken, seen: Mapping[str, RowMatch]
    ) -> Iterator[Option]:
        resized = [tensor.piece for tensor in near if tensor.size != cell.size and not cell.is_vector]
        has_named_query = any(role_of(source) == "q" for source in fitting)
        has_exact_fit = False
        for at, source in enumerate([*fitting, *resized]):
            is_exact = at < len(fitting)
            if not _is_free(source, taken) or (has_exact_fit and not is_exact):
                continue
            tensors = [self._inventory.tensors[piece.name] for piece in source.pieces()]
            match = next((seen[tensor.owner] for tensor in tensors if tensor.owner in seen), None)
            is_query = role_of(source) == "q" if has_named_query else at == 0
            is_fused = cell.head > 0 and _may_be_fused(cell, source)
            variants = self._layouts(cell, source.shape, match and match.inputs, is_query and not is_fused)
            if match and match.segments:
                axis = match.inputs[0].axis
                variants = [
                    (tags, replace(layout, segments=match.segments, input_axis=axis)) for tags, layout in variants
                ]
            groups = [cut.groups for piece in source.pieces() for cut, _ in piece.cuts if cut.groups > 1]
            if groups and not cell.is_attention:
                variants = [(tags | {("groups", groups[0])}, layout) for tags, layout in variants]
            if not variants or (cell.product and not is_exact and match is None):
                continue
            # Only a vocabulary is commonly padded, and a matrix over the vocabulary comes last.
            cost = _doubt(cell, source, tensors[0], match) or int(
                not is_exact and bool(cell.product) and not cell.is_last
            )
            has_exact_fit |= is_exact and match is not None and not cost
            yield Option(source, variants, cost, None if cost else match)
            if is_fused and match:
                yield from (Option(scaled, variants, 1, match) for scaled in _with_scaled_queries(cell, source))

    def _parts_of(self, cell: Cell, tensor: Tensor) -> list[Piece]:
        siblings = cell.siblings if cell.product and len(cell.siblings) <= 6 else []
        counts = [count for sibling in siblings for count in sources.head_counts(self._features(sibling))]
        # Attention's parts take turns by key head, if at all.
        if keys := [size_of(other.product.outputs) // other.head for other in siblings if other.product and other.head]:
            counts = [max(min(keys), 1)]
        return list(sources.parts(tensor.piece, cell.size, [sibling.size for sibling in siblings], counts))

    def _summed(self, source: Source) -> Source | None:
        """PyTorch's recurrent layers have two biases where most others have one."""
        if not isinstance(source, Piece) or not re.search(r"bias_[ih]h[^.]*$", source.name):
            return None
        before, _, after = source.name.rpartition("bias_")
        pair = tuple(replace(source, name=f"{before}bias_{kind}{after[2:]}") for kind in ("ih", "hh"))
        return Combined("sum", pair) if all(piece.name in self._inventory.tensors for piece in pair) else None

    def _fused_gru_bias(self, piece: Piece) -> Source | None:
        """One bias for a GRU's three gates. The last gate's hidden bias stays out, as the reset gate multiplies it."""
        if "bias_ih" not in piece.name or piece.shape[0] % 3:
            return None
        gates = [piece.part(Cut(0, (piece.shape[0] // 3,) * 3), index) for index in range(3)]
        first, second = map(self._summed, gates[:2])
        return Combined("concat", (first, second, gates[2])) if first and second else None

    def _lacks_bias(self, cell: Cell, recipes: Mapping[Cell, Recipe]) -> bool:
        source = recipes[cell.leader].source if cell.leader and cell.leader in recipes else None
        return source is not None and not any(self._inventory.bias_of(piece.name) for piece in source.pieces())

    def _following(self, cell: Cell, taken: Taken, recipes: Mapping[Cell, Recipe]) -> Iterator[Option]:
        """The bias of the layer that the cell's matrix came from. Values cannot place a key's bias, but this does."""
        recipe = self.bias_for(cell, recipes[cell.leader]) if cell.leader and cell.leader in recipes else None
        if recipe is None or recipe.source is None:
            return
        bias = recipe.source
        fused = self._fused_gru_bias(bias) if isinstance(bias, Piece) and not bias.cuts else None
        found = [source for source in (self._summed(bias), fused, bias) if source and _is_free(source, taken)]
        found.sort(key=lambda source: unlikeness(cell, source, taken))
        for at, source in enumerate(found):
            yield Option(source, [(frozenset(), recipe.layout)], at, follows=True)

    def bias_for(self, cell: Cell, matrix: Recipe) -> Recipe | None:
        assert cell.leader is not None and cell.leader.product is not None
        layout, out_axis = matrix.layout, int(matrix.layout.in_out)

        def bias(piece: Piece) -> Piece | None:
            tensor = self._inventory.bias_of(piece.name)
            if tensor is None or tensor.data.ndim != 1 or any(cut.axis != out_axis for cut, _ in piece.cuts):
                return None
            if piece.cuts and tensor.size != piece.whole[out_axis]:
                return None
            cuts = tuple((cut._replace(axis=0), index) for cut, index in piece.cuts)
            return Piece(tensor.name, tensor.data.shape, cuts, piece.scale)

        source = _along_first_axis(mapped(matrix.source, bias)) if matrix.source else None
        axes = {factor.axis for factor in cell.leader.product.outputs}
        outputs = [factor for factor in layout.order if factor.axis in axes]
        if source is None or _size(source) != size_of(outputs):
            return None
        stored = in_leaf_order(outputs)
        groups = regroup(cell.factors, [factor.size for factor in stored])
        if groups is None and len(cell.factors) == len(outputs) == 1:
            groups = [(Factor(cell.factors[0].axis, 1, outputs[0].size),)]
        if groups is None:
            return None
        order = flat(groups[stored.index(factor)] for factor in outputs)
        return Recipe(source, Layout(order, scale=layout.scale), follows=True)


def _along_first_axis(source: Source | None) -> Source | None:
    if not isinstance(source, Combined):
        return source
    return replace(source, axis=0, members=tuple(_along_first_axis(member) or member for member in source.members))


def _size(source: Source) -> int:
    return math.prod(source.shape)


def _is_free(source: Source, taken: Taken) -> bool:
    return not any(piece.overlaps(other) for piece in source.pieces() for other, _ in taken.get(piece.name, ()))


@functools.lru_cache(maxsize=4096)
def _parents(module: str) -> tuple[str, ...]:
    """The nearest modules around a numbered one."""
    return tuple(itertools.islice(prefixes(module), 3))


def _doubt(cell: Cell, source: Source, tensor: Tensor, match: RowMatch | None) -> int:
    """The cost of a source whose module is ready."""
    if isinstance(source, Combined) and source.how == "stack":
        return 0
    is_part = isinstance(source, Piece) and bool(source.cuts)
    if cell.product is None:
        return int(is_part and (cell.is_vector or tensor.is_layer) and not is_recurrent(source))
    if match is None:
        # A plain layer applies its weight to its input, so another operand speaks against it, but for patches.
        return 2 * (tensor.is_layer and (len(source.shape) > 2) == bool(cell.product.window))
    # The other parts of a fused layer must have somewhere to go.
    return int(is_part and tensor.is_layer and sum(sibling.size for sibling in cell.siblings) < tensor.size)


def _may_be_fused(cell: Cell, source: Source) -> bool:
    """Whether the cell may make queries, keys and values at once."""
    if cell.product is None or len(source.shape) != 2:
        return False
    is_alone = not any(sibling.head or sibling.is_value for sibling in cell.siblings if sibling is not cell)
    count = len(source.members) if isinstance(source, Combined) else 3 * (max(source.shape) == 3 * min(source.shape))
    return is_alone and count == 3


def _with_scaled_queries(cell: Cell, source: Source) -> Iterator[Source]:
    if isinstance(source, Piece):
        axis = source.shape.index(max(source.shape))
        cut = Cut(axis, (source.shape[axis] // 3,) * 3)
        source = Combined("concat", tuple(source.part(cut, index) for index in range(3)), axis)
    query, *rest = source.members
    if isinstance(query, Piece):
        for power in (-0.5, 0.5):
            yield replace(source, members=(replace(query, scale=Scale(cell.head, power)), *rest))
