"""Finding LoRA factors in a program, with their scale, the layer's `alpha / rank`. No leaf holds that number.

Each value that comes from a kernel and two factors is followed as a product: a number, some leaves and an input.

    x @ kernel + bias      1 * x * kernel
    (4 * x) @ a @ b        4 * x * a * b

Where those two are added, the scale is the ratio of their numbers, here 4. Names play no part.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind
from fluximport.rules.model import KernelUpdate, Slot

_KERNEL, _A, _B = frozenset({"kernel"}), frozenset({"a"}), frozenset({"b"})
_UPDATE = _A | _B
_SUM = _KERNEL | _UPDATE
# Between a product and the sum that ends a LoRA layer, a bias and a residual may be added.
_MOST_SUMS = 3


class _Product(NamedTuple):
    number: float
    leaves: frozenset[str]
    inputs: tuple[int, ...] = ()
    """The activations that it was multiplied by. With none, it is still a weight."""
    order: tuple[int, ...] = ()
    """For a weight, a number for each axis. They rise from its inputs to its outputs, however it was transposed."""


def low_rank_updates(graph: Graph, slots: Sequence[Slot], spare: Set[Slot]) -> dict[Slot, KernelUpdate]:
    """Each kernel that the program uses only as `kernel + scale * a @ b`, where `a` and `b` are among `spare`.

    The graph has one input for each of `slots`.
    """
    matrices = {value: slot for value, slot in zip(graph.inputs, slots, strict=True) if len(slot.shape) >= 2}
    factors = {value for value, slot in matrices.items() if slot in spare and slot.places}
    kernels = {value for value, slot in matrices.items() if slot not in spare}
    found = {}
    for a in sorted(factors):
        partners, summands = _neighbours(graph, a)
        for b in sorted(partners & factors - {a}):
            for kernel in sorted(summands & kernels):
                if (scale := _update_scale(graph, kernel, a, b)) is not None:
                    found[matrices[kernel]] = KernelUpdate(matrices[a], matrices[b], scale)
    return found


def _neighbours(graph: Graph, a: int) -> tuple[set[int], set[int]]:
    """The values that may be the second factor after `a`, and those that may be their kernel."""
    partners: set[int] = set()
    summands: set[int] = set()
    waiting = [(a, 2, _MOST_SUMS)]
    while waiting:
        value, products, sums = waiting.pop()
        for node in graph.users.get(value, ()):
            if node.kind is Kind.MATMUL and products:
                for operand in node.operands:
                    partners.update(_sources(graph, operand, products=0, sums=0))
                waiting.append((node.results[0], products - 1, sums))
            elif node.kind is Kind.ADD and sums:
                for operand in set(node.operands) - {value}:
                    summands.update(_sources(graph, operand, products=1, sums=_MOST_SUMS))
                waiting.append((node.results[0], products, sums - 1))
            elif _passed_on(graph, node) == value:
                waiting += [(result, products, sums) for result in node.results]
    return partners, summands


def _sources(graph: Graph, value: int, products: int, sums: int) -> Iterator[int]:
    """The inputs that reach a value through at most so many matrix products and sums."""
    node = graph.makers.get(value)
    if node is None:
        yield value
    elif node.kind is Kind.MATMUL and products:
        for operand in node.operands:
            yield from _sources(graph, operand, products - 1, 0)
    elif node.kind is Kind.ADD and sums:
        for operand in node.operands:
            yield from _sources(graph, operand, products, sums - 1)
    elif (operand_before := _passed_on(graph, node)) is not None:
        yield from _sources(graph, operand_before, products, sums)


def _passed_on(graph: Graph, node: Node) -> int | None:
    """The operand that the node only rearranges, cuts or multiplies by a number."""
    if node.kind in (Kind.REARRANGEMENT, Kind.SLICE):
        return node.operands[0]
    scaling = _scaling(graph, node)
    return scaling[0] if scaling else None


def _update_scale(graph: Graph, kernel: int, a: int, b: int) -> float | None:
    """The number by which the program multiplies `a @ b` wherever it uses `kernel`. None if it does not show."""
    products = {
        value: _Product(1, leaves, order=tuple(range(len(graph.shapes[value]))))
        for leaves, value in ((_KERNEL, kernel), (_A, a), (_B, b))
    }
    scales = set()
    updated_inputs = set()
    for node in _nodes_after(graph, products):
        followed = [products[value] for value in node.operands if value in products]
        known = {product.leaves: product for product in followed}
        result: _Product | None
        if node.kind is Kind.ADD and known.keys() == {_KERNEL, _UPDATE}:
            base, update = known[_KERNEL], known[_UPDATE]
            if base.inputs != update.inputs or _ranking(base.order) != _ranking(update.order):
                return None
            scales.add(update.number / base.number)
            updated_inputs.add(base.inputs)
            result = base._replace(leaves=_SUM)
        else:
            result = _result_of(graph, node, products)
        if result is None:
            if any(not product.inputs for product in followed):
                # A weight has another use, which a merged kernel would change.
                return None
        elif result.leaves != _SUM or not result.inputs:
            products.update(dict.fromkeys(node.results, result))

    kernel_inputs = {product.inputs[:1] for product in products.values() if product.leaves == _KERNEL}
    is_always_updated = kernel_inputs - {()} <= {inputs[:1] for inputs in updated_inputs}
    return scales.pop() if len(scales) == 1 and is_always_updated else None


def _nodes_after(graph: Graph, products: Mapping[int, _Product]) -> Iterator[Node]:
    """The nodes that take a followed value, in the order in which they run. The caller adds to `products` meanwhile."""
    waiting = [node.results[0] for value in products for node in graph.users.get(value, ())]
    heapq.heapify(waiting)
    visited = set()
    while waiting:
        node = graph.makers[heapq.heappop(waiting)]
        if node in visited:
            continue
        visited.add(node)
        yield node
        for value in node.results:
            if value in products:
                for user in graph.users.get(value, ()):
                    heapq.heappush(waiting, user.results[0])


def _ranking(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _result_of(graph: Graph, node: Node, products: Mapping[int, _Product]) -> _Product | None:
    """The node's result as a product, or None if it is none."""
    if node.kind in (Kind.REARRANGEMENT, Kind.SLICE):
        product = products.get(node.operands[0])
        return _rearranged(graph, node, product) if product and not product.inputs else product
    if node.kind is Kind.ADD:
        first, *others = (products[value] for value in node.operands if value in products)
        is_bias = not others and bool(first.inputs) and first.leaves in (_KERNEL, _UPDATE)
        return first if is_bias else None
    if scaling := _scaling(graph, node):
        operand, number = scaling
        return products[operand]._replace(number=products[operand].number * number)
    if node.kind is Kind.MATMUL:
        return _multiplied(node, [products.get(value) or _input(graph, value) for value in node.operands])
    return None


def _rearranged(graph: Graph, node: Node, weight: _Product) -> _Product | None:
    before, after = graph.shapes[node.operands[0]], graph.shapes[node.results[0]]
    if node.primitive == "transpose":
        return weight._replace(order=tuple(weight.order[axis] for axis in node.params["permutation"]))
    if node.primitive == "entry":
        return weight._replace(order=weight.order[1:])
    if node.primitive == "reshape" and node.params.get("dimensions") is not None:
        return None
    if before == after:
        return weight
    is_in_order = list(weight.order) == sorted(weight.order)
    return weight._replace(order=tuple(range(len(after)))) if is_in_order else None


def _multiplied(node: Node, operands: Sequence[_Product]) -> _Product | None:
    """A matrix product, if it is a step of `x @ kernel` or of `x @ a @ b`. A square matrix would also fit turned."""
    left, right = operands
    if not left.leaves.isdisjoint(right.leaves):
        return None
    contracted, batch = node.params["dimension_numbers"]
    free_orders = []
    for side, (own, other) in enumerate([(left, right), (right, left)]):
        if own.inputs:
            continue
        if other.leaves != (_A if own.leaves == _B else frozenset()) and (own.leaves, other.leaves) != (_A, _B):
            return None
        inner = [own.order[axis] for _, axis in sorted(zip(contracted[1 - side], contracted[side], strict=True))]
        free = [number for axis, number in enumerate(own.order) if axis not in (*contracted[side], *batch[side])]
        # `a` meets `b` with its outputs. Otherwise a weight is met at its inputs.
        first, last = (free, inner) if other.leaves == _B else (inner, free)
        if inner != sorted(inner) or (first and last and max(first) > min(last)):
            return None
        # In `a @ b`, the axes that are left of `b` come after those of `a`.
        offset = max(other.order, default=0) + 1 if own.leaves == _B else 0
        free_orders += [number + offset for number in free]

    inputs = left.inputs + right.inputs
    order = () if inputs else (*[-1] * len(batch[0]), *free_orders)
    return _Product(left.number * right.number, left.leaves | right.leaves, inputs, order)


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
