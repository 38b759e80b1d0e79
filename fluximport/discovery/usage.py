"""What the JAX model does next with a weight, which says which of PyTorch's recorded uses it may stand for.

In `a, b = jnp.split(x @ w, 2, -1); y = tanh(b) * a`, the second half of the features is used first. If PyTorch has
`tanh(gate(x)) * up(x)`, then `w` is most likely `up` followed by `gate`.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from fluximport.dataflow.factors import size_of
from fluximport.dataflow.features import PartialUse, partial_uses_of_elements, partial_uses_of_product
from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.weights import ModelWeight

# A weight with more is a table, and no model takes that apart into vectors.
_MOST_FEATURES = 1 << 18


def spans_in_order_of_use(graph: UnrolledGraph, weight: ModelWeight) -> list[range]:
    """The runs of a weight's features that the model computes with one by one. There are none if it takes all at once.

    The features of a matrix are its outputs, and those of any other weight are its elements.
    """
    count = size_of(weight.product.outputs) if weight.product else weight.size
    if count > _MOST_FEATURES:
        return []
    first_uses = np.full(count, np.inf)
    for node, operand, features in _partial_uses(graph, weight):
        own = [feature for feature in features if feature < count]
        first_uses[own] = np.minimum(first_uses[own], _time_of(node, operand))
    if not np.isfinite(first_uses).all():
        return []
    bounds = [0, *(np.flatnonzero(np.diff(first_uses)) + 1).tolist(), count]
    spans = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
    return sorted(spans, key=lambda span: first_uses[span.start])


def _partial_uses(graph: UnrolledGraph, weight: ModelWeight) -> Iterator[PartialUse]:
    if weight.product:
        yield from partial_uses_of_product(graph, *weight.uses[0])
    else:
        for view in dict.fromkeys(view for _, view in weight.uses):
            yield from partial_uses_of_elements(graph, view, weight.box)


def _time_of(node: Node, operand: int) -> float:
    """A number that grows with the node's place in the program, and within a node from one operand to the next."""
    return node.results[0] + node.operands.index(operand) / len(node.operands)


def time_of_first_use(graph: UnrolledGraph, weight: ModelWeight) -> float:
    """When the model first computes with a matrix's product, apart from adding a bias."""
    found = _next_computation(graph, weight.node.results[0])
    return math.inf if found is None else _time_of(*found)


def is_followed_by_a_scale(graph: UnrolledGraph, weight: ModelWeight) -> bool:
    """Whether each feature of a matrix's product is next shifted or scaled by a number of its own, as in a norm."""
    assert weight.product is not None
    found = _next_computation(graph, weight.node.results[0])
    if found is None or found[0].kind not in (Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE):
        return False
    node, value = found
    sizes = [math.prod(graph.shapes[graph.origin(other)]) for other in node.operands if other != value]
    return size_of(weight.product.outputs) in sizes


def _next_computation(graph: UnrolledGraph, value: int) -> tuple[Node, int] | None:
    """The first node after a value that does more than move it or add a leaf, with the operand that it takes."""
    while users := graph.users.get(value):
        node = users[0]
        adds_a_leaf = node.kind is Kind.ADD and any(operand in graph.views for operand in node.operands)
        if not (adds_a_leaf or node.kind is Kind.REARRANGEMENT):
            return node, value
        value = node.results[0]
    return None


def is_only_leaf_in_its_sum(graph: UnrolledGraph, weight: ModelWeight) -> bool:
    """Whether a weight is added to activations, and no other leaf is added along with it."""
    node = weight.node
    # Flax's LSTM joins the biases of its gates before it adds them.
    while node.kind in (Kind.CONCATENATE, Kind.REARRANGEMENT, Kind.SLICE) and node.results[0] in graph.users:
        node = graph.users[node.results[0]][0]
    if node.kind is not Kind.ADD:
        return False
    while users := _users_within_a_sum(graph, node.results[0]):
        node = users[0]
    return _count_leaves_among_terms(graph, node) <= 1


def _users_within_a_sum(graph: UnrolledGraph, value: int) -> list[Node]:
    """A value's users, if it is only added to something or moved, or only cut into parts such as gates."""
    users = graph.users.get(value, [])
    is_passed_on = len(users) == 1 and users[0].kind in (Kind.ADD, Kind.REARRANGEMENT)
    return users if is_passed_on or all(user.kind is Kind.SLICE for user in users) else []


def _count_leaves_among_terms(graph: UnrolledGraph, node: Node) -> int:
    count = 0
    for term in node.operands:
        maker = graph.makers.get(term)
        if term in graph.views:
            count += 1
        elif maker and maker.kind in (Kind.ADD, Kind.REARRANGEMENT, Kind.SLICE) and _users_within_a_sum(graph, term):
            count += _count_leaves_among_terms(graph, maker)
    return count


def has_running_variances(graph: UnrolledGraph) -> bool:
    """Whether the model adds an epsilon to any leaf before a square root, as a batch norm that is not folded does."""
    makers = [graph.makers[value] for value in graph.epsilons if value in graph.makers]
    return any(operand in graph.views for node in makers for operand in node.operands)
