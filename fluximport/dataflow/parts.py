"""Into which parts a program divides the features that a product gives.

    qkv = x @ w                               # [9, 24]
    q, k, v = jnp.split(qkv, 3, axis=-1)      # slices take a third
    k = k.reshape(9, 1, 8)                    # a reshape makes a single part of 8 features

A single part moves no element, so no values show where a second one would go.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from fluximport.dataflow.graph import Graph, Node, Shape
from fluximport.dataflow.primitives import Kind

_MOST_NODES = 60
# Batch, tokens, key heads, the query heads of each, and features.
_RANK_OF_GROUPED_HEADS = 5
_CHOOSES_ITS_WIDTH = (Kind.SLICE, Kind.CONCATENATE, Kind.LOOKUP, Kind.GROUPED_MATMUL)


class FeatureParts:
    """What happens to the result of one node, on its way to the next products."""

    def __init__(self, graph: Graph, start: Node) -> None:
        self._graph = graph
        self._start = start
        self._shape = graph.shapes[start.results[0]]

    def is_sliced_into(self, count: int) -> bool:
        """Whether the program takes one of `count` equal parts of the result."""
        size = math.prod(self._shape)
        for node in self._nodes:
            before, after = self._shapes_of(node)
            if node.kind in (Kind.SLICE, Kind.LOOKUP) and math.prod(before) == math.prod(after) * count == size:
                return True
        return False

    @property
    def is_sliced(self) -> bool:
        return any(node.kind is Kind.SLICE for node in self._nodes)

    @property
    def combines_parts_feature_by_feature(self) -> bool:
        """Whether the program could not run with parts of unequal lengths, as `gate * up` could not."""
        cuts = [node for node in self._nodes if self._cuts_features(node)]
        parts = [part for node in cuts if node.operands[0] == cuts[0].operands[0] for part in node.results]
        return len(parts) > 1 and self._values_as_wide_as(parts[0]).issuperset(parts)

    @cached_property
    def single_parts(self) -> set[int]:
        """For each reshape that divides the features and counts 1 of something: the length of its last axis."""
        lengths = set()
        for node in self._nodes:
            before, after = self._shapes_of(node)
            is_first_reshape = node.primitive == "reshape" and len(after) > len(before) == len(self._shape) > 0
            if is_first_reshape and after.count(1) > before.count(1) and 1 in _last_axes(after, before[-1])[:-1]:
                lengths.add(after[-1])
        return lengths

    def has_head_axes(self, outer: int, inner: int, head: int) -> bool:
        """Whether some value has its heads along two axes of these lengths, before or after the tokens."""
        for node in self._nodes:
            shape = self._shapes_of(node)[1]
            if len(shape) <= _RANK_OF_GROUPED_HEADS and shape[-3:] == (outer, inner, head):
                return True
            if len(shape) == _RANK_OF_GROUPED_HEADS and (*shape[1:3], shape[4]) == (outer, inner, head):
                return True
        return self._shape[-3:] == (outer, inner, head) and len(self._shape) > 3

    @property
    def is_tiled(self) -> bool:
        return any(node.primitive == "tile" for node in self._nodes)

    def _cuts_features(self, node: Node) -> bool:
        """Whether the node takes some of the features, and not some of the tokens."""
        before, after = self._shapes_of(node)
        return node.kind is Kind.SLICE and before[-1:] != after[-1:]

    def _values_as_wide_as(self, start: int) -> set[int]:
        """The values that operations on single features join to this one, so that all have one number of features."""
        graph, width = self._graph, self._graph.shapes[start][-1:]
        found, waiting = {start}, [start]
        while waiting:
            value = waiting.pop()
            for node in (graph.makers.get(value), *graph.users.get(value, ())):
                if node is None or node.is_product or node.kind in _CHOOSES_ITS_WIDTH:
                    continue
                joined = {each for each in (*node.operands, *node.results) if graph.shapes[each][-1:] == width}
                waiting += joined - found
                found |= joined
        return found

    def _shapes_of(self, node: Node) -> tuple[Shape, Shape]:
        return self._graph.shapes[node.operands[0]], self._graph.shapes[node.results[0]]

    @cached_property
    def _nodes(self) -> list[Node]:
        found = [self._start]
        for node in found:
            users = (user for result in node.results for user in self._graph.users.get(result, ()))
            found += [user for user in dict.fromkeys(users) if not user.is_product and user not in found]
            if len(found) > _MOST_NODES:
                break
        return found[1:]


def _last_axes(shape: Sequence[int], size: int) -> Sequence[int]:
    """As many of the last axes as hold no more than `size` elements."""
    start = len(shape)
    while start > 0 and math.prod(shape[start - 1 :]) <= size:
        start -= 1
    return shape[start:]
