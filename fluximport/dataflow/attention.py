"""Recognising attention, by a product of two activations that leads to a softmax.

This is the one finder of head sizes, for the layout checks and for discovery alike:

    scores = einsum("qnh,knh->nqk", q, k)    # sums over a head, so it shows the head's size
    probabilities = softmax(scores * scale + mask)
    result = einsum("nqk,knh->qnh", probabilities, v)
"""

import itertools
import math
from collections.abc import Iterator, Set

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import operand_axes

_MOST_STEPS_FROM_WEIGHT = 60
_MOST_STEPS_FROM_SOFTMAX = 16


class Attention:
    """The attention layers of a graph. `weights` are the values that are made from leaves, and from no activation."""

    def __init__(self, graph: Graph, weights: Set[int]) -> None:
        self._graph = graph
        self._weights = weights
        self.head_sizes = {node: self._summed_size(node) for node in self._score_products()}
        """The size of a head, for each product of queries and keys."""

    def role_of(self, use: Node) -> tuple[int, bool]:
        """The size of a head if this use of a weight makes queries or keys, and whether it makes only values."""
        is_value = False
        for node, value in self._takers(use):
            if node in self.head_sizes:
                return self.head_sizes[node], False
            if self._multiplies_activations(node):
                left, right = node.operands
                is_value |= self._is_softmax(right if left == value else left)
        return 0, is_value

    def _multiplies_activations(self, node: Node) -> bool:
        return node.kind is Kind.MATMUL and self._weights.isdisjoint(node.operands)

    def _score_products(self) -> set[Node]:
        """The products of two activations whose result reaches an exponential before any other product."""
        found: set[Node] = set()
        behind: dict[int, set[Node]] = {}
        for node in self._graph.nodes:
            if self._multiplies_activations(node):
                behind[node.results[0]] = {node}
            elif not node.is_product:
                products = {product for operand in node.operands for product in behind.get(operand, ())}
                if node.kind is Kind.EXP:
                    found |= products
                elif products:
                    behind.update(dict.fromkeys(node.results, products))
        return found

    def _summed_size(self, product: Node) -> int:
        left, _ = operand_axes(self._graph, product)
        shape = self._graph.shapes[product.operands[0]]
        return math.prod(shape[axis] for axis in left.summed)

    def _takers(self, start: Node) -> Iterator[tuple[Node, int]]:
        """The nodes after this one, up to and including the next products, each with the value that it takes."""
        reached = list(start.results)
        for value in itertools.islice(reached, _MOST_STEPS_FROM_WEIGHT):
            for node in self._graph.users.get(value, ()):
                yield node, value
                if not node.is_product:
                    reached += [result for result in node.results if result not in reached]

    def _is_softmax(self, value: int) -> bool:
        for _ in range(_MOST_STEPS_FROM_SOFTMAX):
            node = self._graph.makers.get(value)
            if node is None or node.is_product:
                return False
            if node.kind is Kind.EXP:
                return True
            value = node.operands[0]
        return False
