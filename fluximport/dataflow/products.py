"""Which axes a matrix product, a convolution or a concatenation joins."""

from typing import NamedTuple

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind


class ProductAxes(NamedTuple):
    """The axes of a product in which one operand is the weight."""

    operand: int
    """The other operand."""
    summed: list[tuple[int, int]]
    """Each axis of the other operand that is summed over, with the axis of the weight that meets it."""
    outputs: dict[int, int]
    """For each axis of the result that only the weight supplies, the axis of the weight."""
    window: tuple[int, ...] = ()
    groups: int = 1


def product_axes(graph: Graph, node: Node, weight: int) -> ProductAxes | None:
    """How the node uses this value as a matrix or as a convolution's kernel, or None if it does not."""
    if not node.is_product or len(set(node.operands)) != 2:
        return None
    side = list(node.operands).index(weight)
    operand, numbers = node.operands[1 - side], node.params["dimension_numbers"]
    if node.kind is Kind.CONVOLUTION:
        if side == 0:
            return None
        outputs, inputs, *window = numbers.rhs_spec
        summed = [(numbers.lhs_spec[1], inputs)]
        groups = node.params["feature_group_count"]
        return ProductAxes(operand, summed, {numbers.out_spec[1]: outputs}, tuple(window), groups)

    contracted, batch = numbers
    free = [axis for axis in range(len(graph.shapes[weight])) if axis not in (*contracted[side], *batch[side])]
    # The result has the batch axes, then the left operand's free axes, then the right one's.
    start = len(batch[side]) if side == 0 else len(graph.shapes[node.results[0]]) - len(free)
    summed = list(zip(contracted[1 - side], contracted[side], strict=True))
    return ProductAxes(operand, summed, dict(enumerate(free, start)))


def joined_sizes(graph: Graph, value: int) -> tuple[int, ...]:
    """The lengths of the parts, if the value is a concatenation, or a rearrangement of one."""
    node = graph.makers.get(graph.origin(value))
    if node is None or node.kind is not Kind.CONCATENATE:
        return ()
    return tuple(graph.shapes[part][node.params["dimension"]] for part in node.operands)
