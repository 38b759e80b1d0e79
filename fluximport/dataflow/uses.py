"""Reading from a program how a model uses each leaf. Only shapes are followed, so a model of any size is cheap.

Each leaf is followed through the operations that prepare it, until it meets an activation. In

    flatten(conv(x)) @ w[i].T

the slice shows that axis 0 of `w` is stepped through, the product sums over its axis 2 and gives its axis 1, and a
feature map lies along that axis 2. Here a factor's `axis` is an axis of the leaf.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fluximport.dataflow.attention import Attention
from fluximport.dataflow.factors import Labels, axes_in, flat, follow_loosely, labelled, size_of, sole_axis
from fluximport.dataflow.feature_maps import FeatureMapFinder, FoundMap
from fluximport.dataflow.graph import Graph, Node, Program
from fluximport.dataflow.links import Link, links_of
from fluximport.dataflow.low_rank import low_rank_updates
from fluximport.dataflow.outline import outline
from fluximport.dataflow.primitives import INPUT_NAME, Kind
from fluximport.dataflow.products import group_count, operand_axes, window_in_map_order
from fluximport.rules.model import Slot, Traced
from fluximport.rules.uses import Axes, FeatureMap, Product, Side, Use

_PRODUCTS = (Kind.MATMUL, Kind.GROUPED_MATMUL, Kind.CONVOLUTION)


def as_input(array: Any) -> Any:
    """Mark an example array in the program being traced, where it would pass for a constant."""
    # Integers are ids or lengths, which a model may read in Python, unless they have the axes of an image.
    if not jnp.issubdtype(array.dtype, jnp.floating) and array.ndim < 4:
        return array
    return checkpoint_name(jnp.zeros(array.shape, array.dtype), INPUT_NAME)


def uses_in(program: Program, slots: Sequence[Slot]) -> Traced:
    """The use of each leaf that the program reads. It has one input for each slot."""
    graph = outline(program)
    follower = _LeafFollower(graph, slots, frozenset())
    return Traced(
        follower.uses,
        head_sizes=set(Attention(graph, follower.weights).head_sizes.values()),
        mesh_axes=graph.mesh_axes,
        low_rank_updates=partial(low_rank_updates, graph, slots),
        uses_with_kernels=lambda kernels: _LeafFollower(graph, slots, kernels).uses,
    )


class _LeafInArray(NamedTuple):
    """A leaf, as it lies in an array that is made from it."""

    slot: Slot
    labels: Labels
    reordered: frozenset[int] = frozenset()
    """The leaf's axes whose entries the model has put in another order."""
    is_flipped: bool = False

    def axes(self, along: Iterable[int]) -> Axes:
        """The leaf's axes that lie along these axes of the array."""
        return tuple(dict.fromkeys(axes_in(flat(self.labels[axis] for axis in along))))

    @property
    def spanned(self) -> list[int]:
        """The array's axes along which the leaf lies."""
        return [axis for axis, label in enumerate(self.labels) if axes_in(label)]

    def after(self, link: Link) -> "_LeafInArray":
        labels = follow_loosely(self.labels, link)
        reordered = set(self.axes(link.flipped))
        if link.transposes:
            # An axis that was split before a transpose may come together again in another order.
            axes = axes_in(flat(labels))
            reordered |= {axis for axis in axes if axes.count(axis) > 1}
        return _LeafInArray(self.slot, labels, self.reordered | reordered, self.is_flipped != bool(link.flipped))


class _LeafFollower:
    """Goes through a graph once, and notes in `uses` what happens to each leaf."""

    def __init__(self, graph: Graph, slots: Sequence[Slot], kernels: Set[Slot]) -> None:
        self.uses: dict[Slot, Use] = {}
        self._graph = graph
        inputs = dict(zip(slots, graph.inputs, strict=True))
        self._maps = FeatureMapFinder(graph, {inputs[slot] for slot in kernels})
        self._activations: set[int] = set()
        self._leaves: dict[int, dict[Slot, _LeafInArray]] = {}
        for slot, value in inputs.items():
            if slot.places:
                shape = graph.shapes[value]
                labels = labelled(shape, {axis: axis for axis in range(len(shape))})
                self._leaves[value] = {slot: _LeafInArray(slot, labels)}
        for node in graph.nodes:
            self._visit(node)

    @property
    def weights(self) -> set[int]:
        """The values that are made from leaves, and from no activation."""
        return {value for value, leaves in self._leaves.items() if leaves} - self._activations

    def _visit(self, node: Node) -> None:
        if self._makes_activation(node):
            self._activations.update(node.results)
        if self._leaves.keys().isdisjoint(node.operands):
            return
        links = links_of(self._graph, node)
        for side, link in enumerate(links):
            for leaf in self._leaves.get(link.source, {}).values():
                self.uses.setdefault(leaf.slot, Use())
                if node.kind not in _PRODUCTS:
                    self._pass_on(node, link, links, leaf)
                elif node.kind is not Kind.CONVOLUTION or side == 1:
                    self._note_product(node, side, leaf)
                else:
                    # The leaf is the map itself, as a generator's learned input is.
                    self._note_maps(leaf, "each", self._maps.along(link.source, leaf.spanned))

    def _makes_activation(self, node: Node) -> bool:
        if node.kind in _PRODUCTS and not all(operand in self._leaves for operand in node.operands[:2]):
            return True
        # A weight stays a weight when an activation only chooses a part of it, as a router chooses experts.
        operands = node.operands[:1] if node.kind is Kind.LOOKUP else node.operands
        return node.is_example or not self._activations.isdisjoint(operands)

    def _pass_on(self, node: Node, link: Link, links: Sequence[Link], before: _LeafInArray) -> None:
        """Follow a leaf through an operation that is no product."""
        use, leaf = self.uses[before.slot], before.after(link)
        if node.kind in (Kind.SLICE, Kind.LOOKUP):
            use.stepped.update(before.axes(axis for axis in range(len(before.labels)) if link.size_after(axis) == 1))
        if node.kind is Kind.LOOKUP and len(leaf.spanned) < 2 <= len(leaf.slot.shape):
            use.is_looked_up = True
            self._activations.add(link.target)
        elif not self._meets_activation(link, links, leaf.spanned):
            self._keep(link.target, leaf)
            return
        use.is_scale |= node.kind in (Kind.MULTIPLY, Kind.DIVIDE)
        self._note_maps(leaf, "each", self._maps.along(link.target, leaf.spanned))

    def _meets_activation(self, link: Link, links: Sequence[Link], spanned: Sequence[int]) -> bool:
        """Whether another operand is an activation that varies along one of the result's axes that the leaf spans."""
        for other in links:
            if other is link or other.target != link.target or other.source not in self._activations:
                continue
            if any(place in spanned and other.source_shape[axis] > 1 for axis, place in (other.axes or {}).items()):
                return True
        return False

    def _keep(self, value: int, leaf: _LeafInArray) -> None:
        """Of two ways in which a leaf reaches a value, as `w` and its norm do in `w / norm(w)`, keep the fuller."""
        leaves = self._leaves.setdefault(value, {})
        earlier = leaves.get(leaf.slot)
        if leaf.spanned and (earlier is None or len(leaf.spanned) >= len(earlier.axes(earlier.spanned))):
            leaves[leaf.slot] = leaf

    def _note_product(self, node: Node, side: int, leaf: _LeafInArray) -> None:
        sides = operand_axes(self._graph, node)
        own, other = sides[side], sides[1 - side]
        # These lead from the axes of the other operand, and of the result, to those of the weight.
        inputs = dict(sorted(zip(other.summed, own.summed, strict=True)))
        outputs = {place: axis for axis, place in own.free.items()}
        product = Product(leaf.axes(inputs.values()), leaf.axes(own.free), leaf.axes([*own.batch, *own.groups]))
        if node.kind is Kind.CONVOLUTION:
            product = product._replace(
                window=leaf.axes(window_in_map_order(own, other)),
                input_dilation=tuple(node.params["lhs_dilation"]),
                groups=group_count(node),
                is_flipped=leaf.is_flipped,
            )
        self.uses[leaf.slot].products.append(product)
        self._note_maps(leaf, "input", self._maps_on_weight(node.operands[1 - side], inputs))
        self._note_maps(leaf, "output", self._maps_on_weight(node.results[0], outputs))

    def _maps_on_weight(self, value: int, places: Mapping[int, int]) -> list[FoundMap]:
        """The maps along some axes of a value, moved to the axes of the weight that `places` gives for those."""
        found = self._maps.along(value, list(places))
        return [each._replace(axes=tuple(places[axis] for axis in each.axes)) for each in found]

    def _note_maps(self, leaf: _LeafInArray, side: Side, maps: Iterable[FoundMap]) -> None:
        """Note the maps that lie along whole axes of the leaf, unless the model has reordered those itself."""
        noted = self.uses[leaf.slot].maps
        for found in maps:
            labels = [leaf.labels[axis] for axis in found.axes if size_of(leaf.labels[axis]) > 1]
            axes = tuple(axis for axis in map(sole_axis, labels) if axis is not None)
            is_whole = list(map(size_of, labels)) == [leaf.slot.shape[axis] for axis in axes]
            feature_map = FeatureMap(side, axes, found.shape, found.start, found.is_shuffle, found.is_row_major)
            if axes and is_whole and leaf.reordered.isdisjoint(axes) and feature_map not in noted:
                noted.append(feature_map)
