"""Recognising attention in a graph, by a product of two activations next to a softmax."""

import itertools
import math
from collections.abc import Iterator

from fluximport.discovery.graph import PRODUCTS, Graph, Node

_MOST_STEPS = 60
_MOST_STEPS_TO_SOFTMAX = 16


def role_in_attention(graph: Graph, use: Node) -> tuple[int, bool]:
    """The size of a head if this use of a weight makes queries or keys, and whether it makes only values."""
    is_value = False
    for node, value in _takers(graph, use, _MOST_STEPS):
        if node.primitive == "dot_general" and graph.views.keys().isdisjoint(node.operands):
            if any(later.primitive == "exp" for later, _ in _takers(graph, node, _MOST_STEPS_TO_SOFTMAX)):
                summed = node.params["dimension_numbers"][0][0]
                return math.prod(graph.shapes[node.operands[0]][axis] for axis in summed), False
            is_value |= _is_softmax(graph, node.operands[node.operands[0] == value])
    return 0, is_value


def _takers(graph: Graph, start: Node, limit: int) -> Iterator[tuple[Node, int]]:
    """The nodes after this one, up to and including the next products, each with the value that it takes."""
    reached = list(start.results)
    for value in itertools.islice(reached, limit):
        for node in graph.users.get(value, ()):
            yield node, value
            if node.primitive not in PRODUCTS:
                reached += [result for result in node.results if result not in reached]


def _is_softmax(graph: Graph, value: int) -> bool:
    for _ in range(_MOST_STEPS_TO_SOFTMAX):
        if (node := graph.makers.get(value)) is None or node.primitive in (*PRODUCTS, "exp"):
            return node is not None and node.primitive == "exp"
        value = node.operands[0]
    return False
