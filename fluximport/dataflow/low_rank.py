"""Reading a LoRA layer's scale, its `alpha / rank`, from the program. No leaf holds it.

Each value that comes from the layer's three leaves is followed as a product: a number, some leaves and an input.

    x @ kernel + bias      1 * x * kernel
    (4 * x) @ a @ b        4 * x * a * b

Where those two are added, the scale is the ratio of their numbers, here 4.
"""

import heapq
from typing import NamedTuple

import numpy as np

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind

_KERNEL, _UPDATE = frozenset({"kernel"}), frozenset({"a", "b"})


class _Product(NamedTuple):
    number: float
    leaves: frozenset[str]
    inputs: tuple[int, ...] = ()


def update_scale(graph: Graph, kernel: int, a: int, b: int) -> float | None:
    """The number by which the program multiplies `a @ b` before adding it to `kernel`. None if it does not show."""
    products = {value: _Product(1, frozenset({name})) for name, value in (("kernel", kernel), ("a", a), ("b", b))}
    scales = set()
    # Nodes are visited by the number of their first result, which is the order in which they run.
    waiting = [node.results[0] for value in products for node in graph.users.get(value, ())]
    heapq.heapify(waiting)
    visited = set()
    while waiting:
        node = graph.makers[heapq.heappop(waiting)]
        if node in visited:
            continue
        visited.add(node)
        known = {products[value].leaves: products[value] for value in node.operands if value in products}
        if node.kind is Kind.ADD and known.keys() == {_KERNEL, _UPDATE}:
            base, update = known[_KERNEL], known[_UPDATE]
            scales.add(update.number / base.number if base.inputs == update.inputs else None)
        elif (product := _result_of(graph, node, products)) is not None:
            for value in node.results:
                products[value] = product
                for user in graph.users.get(value, ()):
                    heapq.heappush(waiting, user.results[0])
    return scales.pop() if len(scales) == 1 else None


def _result_of(graph: Graph, node: Node, products: dict[int, _Product]) -> _Product | None:
    """The node's result as a product, or None if it is none."""
    followed = [products[value] for value in node.operands if value in products]
    if node.kind in (Kind.REARRANGEMENT, Kind.SLICE):
        return products.get(node.operands[0])
    if node.kind is Kind.ADD:
        # A bias.
        return followed[0] if len(followed) == 1 else None
    if scaling := _scaling(graph, node):
        operand, number = scaling
        return products[operand]._replace(number=products[operand].number * number)
    if node.is_product:
        left, right = (products.get(value) or _input(graph, value) for value in node.operands)
        if left.leaves.isdisjoint(right.leaves):
            return _Product(left.number * right.number, left.leaves | right.leaves, left.inputs + right.inputs)
    return None


def _input(graph: Graph, value: int) -> _Product:
    """An activation, with the numbers that it was just multiplied by set apart."""
    total, value = 1.0, graph.origin(value)
    while (node := graph.makers.get(value)) and (scaling := _scaling(graph, node)):
        total, value = total * scaling[1], graph.origin(scaling[0])
    return _Product(total, frozenset(), (value,))


def _scaling(graph: Graph, node: Node) -> tuple[int, float] | None:
    """If the node multiplies or divides by one constant number: its other operand, and the factor."""
    if node.kind not in (Kind.MULTIPLY, Kind.DIVIDE):
        return None
    left, right = node.operands
    if number := _number(graph, right):
        return left, number if node.kind is Kind.MULTIPLY else 1 / number
    if node.kind is Kind.MULTIPLY and (number := _number(graph, left)):
        return right, number
    return None


def _number(graph: Graph, value: int) -> float | None:
    origin = graph.origin(value)
    constant = graph.constants.get(origin)
    return float(np.asarray(constant)) if constant is not None and not graph.shapes[origin] else None
