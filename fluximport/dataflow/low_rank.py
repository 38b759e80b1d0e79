"""Finding LoRA factors in a program, with their scale, the layer's `alpha / rank`. No leaf holds that number.

Each value that comes from a kernel and two factors is followed as a term: a number, some leaves and an input.

    x @ kernel + bias      1 * x * kernel
    (4 * x) @ a @ b        4 * x * a * b

Where those two are added, the scale is the ratio of their numbers, here 4. Names play no part.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.links import links_of
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import OperandAxes, operand_axes
from fluximport.rules.model import KernelUpdate, Slot

_KERNEL, _A, _B = frozenset({"kernel"}), frozenset({"a"}), frozenset({"b"})
_UPDATE = _A | _B
_SUM = _KERNEL | _UPDATE
# Between a product and the sum that ends a LoRA layer, a bias and a residual may be added.
_MOST_SUMS = 3


class _LoraTerm(NamedTuple):
    """A number, times some of the three leaves, times some activations."""

    number: float
    leaves: frozenset[str]
    inputs: tuple[int, ...] = ()
    """The activations that it was multiplied by. With none, it is still a weight."""
    order: tuple[int, ...] = ()
    """For a weight, a number for each axis. They rise from its inputs to its outputs, however it was transposed."""

    @property
    def is_layer_output(self) -> bool:
        """Whether the input has met both the kernel and its update, so that there is no more to follow."""
        return self.leaves == _SUM and bool(self.inputs)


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
    terms = {
        value: _LoraTerm(1, leaves, order=tuple(range(len(graph.shapes[value]))))
        for leaves, value in ((_KERNEL, kernel), (_A, a), (_B, b))
    }
    sums: list[tuple[_LoraTerm, _LoraTerm]] = []
    sum_behind: dict[int, int] = {}
    for node in _nodes_after(graph, terms):
        followed = [terms[value] for value in node.operands if value in terms]
        by_leaves = {term.leaves: term for term in followed}
        if node.kind is Kind.ADD and by_leaves.keys() == {_KERNEL, _UPDATE}:
            base = by_leaves[_KERNEL]
            sum_behind[node.results[0]] = len(sums)
            sums.append((base, by_leaves[_UPDATE]))
            if not base.inputs:  # The sum is still a weight.
                terms[node.results[0]] = base._replace(leaves=_SUM)
            continue
        earlier = [sum_behind[value] for value in node.operands if value in sum_behind]
        if node.kind is Kind.ADD and earlier and by_leaves.keys() == {_UPDATE}:
            # The caller of a LoRA layer adds its update once more, to scale it.
            base, update = sums[earlier[0]]
            again = by_leaves[_UPDATE]
            sums[earlier[0]] = base, again._replace(number=update.number + again.number)
            sum_behind[node.results[0]] = earlier[0]
            continue
        result = _result_of(graph, node, terms)
        if result is None:
            if not all(term.inputs for term in followed):
                return None  # A weight has another use, which a merged kernel would change.
        elif not result.is_layer_output:
            terms.update(dict.fromkeys(node.results, result))
    return _common_scale(sums, terms.values())


def _common_scale(sums: Sequence[tuple[_LoraTerm, _LoraTerm]], terms: Iterable[_LoraTerm]) -> float | None:
    """The one ratio of update to kernel in all their sums, if every input of the kernel gets the update too."""
    for base, update in sums:
        if base.inputs != update.inputs or _ranking(base.order) != _ranking(update.order):
            return None
    updated_inputs = {base.inputs[:1] for base, _ in sums}
    for term in terms:
        if term.leaves == _KERNEL and term.inputs and term.inputs[:1] not in updated_inputs:
            return None
    scales = {update.number / base.number for base, update in sums}
    return scales.pop() if len(scales) == 1 else None


def _nodes_after(graph: Graph, terms: Mapping[int, _LoraTerm]) -> Iterator[Node]:
    """The nodes that take a followed value, in the order in which they run. The caller adds to `terms` meanwhile."""
    waiting = [node.results[0] for value in terms for node in graph.users.get(value, ())]
    heapq.heapify(waiting)
    visited = set()
    while waiting:
        node = graph.makers[heapq.heappop(waiting)]
        if node in visited:
            continue
        visited.add(node)
        yield node
        for value in node.results:
            if value in terms:
                for user in graph.users.get(value, ()):
                    heapq.heappush(waiting, user.results[0])


def _ranking(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _result_of(graph: Graph, node: Node, terms: Mapping[int, _LoraTerm]) -> _LoraTerm | None:
    """The node's result as a term, or None if it is none."""
    if node.kind in (Kind.REARRANGEMENT, Kind.SLICE):
        term = terms.get(node.operands[0])
        return _rearranged(graph, node, term) if term and not term.inputs else term
    if node.kind is Kind.ADD:
        return _with_bias([terms[value] for value in node.operands if value in terms])
    if scaling := _scaling(graph, node):
        operand, number = scaling
        return terms[operand]._replace(number=terms[operand].number * number)
    if node.kind is Kind.MATMUL:
        left, right = (terms.get(value) or _input(graph, value) for value in node.operands)
        return _multiplied(left, right, *operand_axes(graph, node))
    return None


def _with_bias(addends: Sequence[_LoraTerm]) -> _LoraTerm | None:
    """The one followed term of a sum, if it is a layer's output, to which a bias or a residual may be added."""
    term = addends[0]
    return term if len(addends) == 1 and term.inputs and term.leaves in (_KERNEL, _UPDATE) else None


def _rearranged(graph: Graph, node: Node, weight: _LoraTerm) -> _LoraTerm | None:
    link = links_of(graph, node)[0]
    rank = len(link.target_shape)
    if link.axes is not None and len(link.axes) == rank:
        sources = sorted(link.axes, key=link.axes.__getitem__)
        return weight._replace(order=tuple(weight.order[axis] for axis in sources))
    # After a reshape, the order is known only if the axes still had the leaf's own.
    is_in_order = link.only_moves and list(weight.order) == sorted(weight.order)
    return weight._replace(order=tuple(range(rank))) if is_in_order else None


def _multiplied(left: _LoraTerm, right: _LoraTerm, left_axes: OperandAxes, right_axes: OperandAxes) -> _LoraTerm | None:
    """A matrix product, if it is a step of `x @ kernel` or of `x @ a @ b`. A square matrix would also fit turned."""
    if not left.leaves.isdisjoint(right.leaves):
        return None
    order = [-1] * len(left_axes.batch)
    for own, other, own_axes, other_axes in [
        (left, right, left_axes, right_axes),
        (right, left, right_axes, left_axes),
    ]:
        if own.inputs:
            continue
        free = _free_order(own, other, own_axes, other_axes)
        if free is None:
            return None
        order += free
    inputs = left.inputs + right.inputs
    return _LoraTerm(left.number * right.number, left.leaves | right.leaves, inputs, () if inputs else tuple(order))


def _free_order(weight: _LoraTerm, other: _LoraTerm, axes: OperandAxes, other_axes: OperandAxes) -> list[int] | None:
    """The order of a weight's axes that a product leaves, or None if the weight is not used as a LoRA layer's is."""
    if weight.leaves == _B:
        is_expected = other.leaves == _A
    else:
        is_expected = not other.leaves or (weight.leaves, other.leaves) == (_A, _B)
    summed = [weight.order[axis] for _, axis in sorted(zip(other_axes.summed, axes.summed, strict=True))]
    free = [weight.order[axis] for axis in axes.free]
    # `a` meets `b` with its outputs. Otherwise a weight is met at its inputs.
    inputs, outputs = (free, summed) if other.leaves == _B else (summed, free)
    is_turned = bool(inputs and outputs) and max(inputs) > min(outputs)
    if not is_expected or is_turned or summed != sorted(summed):
        return None
    # In `a @ b`, the axes that are left of `b` come after those of `a`.
    offset = max(other.order, default=0) + 1 if weight.leaves == _B else 0
    return [number + offset for number in free]


def _input(graph: Graph, value: int) -> _LoraTerm:
    """An activation, with the numbers that it was just multiplied by set apart."""
    total, value = 1.0, graph.origin(value)
    while (node := graph.makers.get(value)) and (scaling := _scaling(graph, node)):
        total, value = total * scaling[1], graph.origin(scaling[0])
    return _LoraTerm(total, frozenset(), (value,))


def _scaling(graph: Graph, node: Node) -> tuple[int, float] | None:
    """If the node multiplies or divides by one constant number: its other operand, and the factor."""
    if node.kind not in (Kind.MULTIPLY, Kind.DIVIDE):
        return None
    left, right = node.operands
    if number := graph.number(right):
        return left, number if node.kind is Kind.MULTIPLY else 1 / number
    if node.kind is Kind.MULTIPLY and (number := graph.number(left)):
        return right, number
    return None
