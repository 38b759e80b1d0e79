"""Which axes a matrix product, a convolution or a concatenation joins."""

from typing import NamedTuple

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind


class OperandAxes(NamedTuple):
    """What a product does with the axes of one operand.

    In `einsum("bij,bjk->bik", x, w)`, `w` has `summed=(1,)`, `batch={0: 0}` and `free={2: 2}`.
    """

    summed: tuple[int, ...]
    """The axes that are summed over. Each meets the one at the same place in the other operand's `summed`."""
    free: dict[int, int]
    """The axes that only this operand supplies, each with the axis of the result that it becomes."""
    batch: dict[int, int]
    """The same for the axes that both operands share."""
    window: tuple[int, ...] = ()
    """For a convolution, the axes of the map's positions or of the kernel's window, in the order that they meet."""
    groups: tuple[int, ...] = ()
    """For a grouped product, the axes along which each row picks its matrix."""


def operand_axes(graph: Graph, node: Node) -> tuple[OperandAxes, OperandAxes]:
    """The axes of the left and the right operand of a matrix product, a grouped product or a convolution."""
    if node.kind is Kind.CONVOLUTION:
        numbers = node.params["dimension_numbers"]
        examples, channels, *positions = numbers.lhs_spec
        outputs, inputs, *window = numbers.rhs_spec
        return (
            OperandAxes((channels,), {examples: numbers.out_spec[0]}, {}, tuple(positions)),
            OperandAxes((inputs,), {outputs: numbers.out_spec[1]}, {}, tuple(window)),
        )

    if node.kind is Kind.GROUPED_MATMUL:
        numbers = node.params["ragged_dot_dimension_numbers"]
        (summed, batch), groups = numbers.dot_dimension_numbers, [(), tuple(numbers.rhs_group_dimensions)]
    else:
        (summed, batch), groups = node.params["dimension_numbers"], [(), ()]
    # The result has the batch axes, then the left operand's free axes, then the right one's.
    sides, start = [], len(batch[0])
    for side, operand in enumerate(node.operands[:2]):
        taken = (*summed[side], *batch[side], *groups[side])
        free = [axis for axis in range(len(graph.shapes[operand])) if axis not in taken]
        sides.append(OperandAxes(tuple(summed[side]), _placed(free, start), _placed(batch[side], 0), (), groups[side]))
        start += len(free)
    return sides[0], sides[1]


def _placed(axes: list[int], start: int) -> dict[int, int]:
    return {axis: place for place, axis in enumerate(axes, start)}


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
    if node.kind is Kind.CONVOLUTION and side == 0:
        return None
    sides = operand_axes(graph, node)
    own, other = sides[side], sides[1 - side]
    summed = list(zip(other.summed, own.summed, strict=True))
    outputs = {place: axis for axis, place in own.free.items()}
    return ProductAxes(node.operands[1 - side], summed, outputs, window_in_map_order(own, other), group_count(node))


def window_in_map_order(kernel: OperandAxes, feature_map: OperandAxes) -> tuple[int, ...]:
    """A kernel's axes of its window, in the order of the map's axes that they meet. JAX lists them in any order."""
    return tuple(axis for _, axis in sorted(zip(feature_map.window, kernel.window, strict=True)))


def group_count(node: Node) -> int:
    """Into how many groups a convolution divides its channels. Any other node has one."""
    return int(node.params["feature_group_count"]) if node.kind is Kind.CONVOLUTION else 1


def window_settings(node: Node) -> dict[str, str]:
    """The strides, padding and dilation of a convolution, for a message. Any other node has none."""
    if node.kind is not Kind.CONVOLUTION:
        return {}
    names = {"strides": "window_strides", "padding": "padding", "dilation": "rhs_dilation"}
    return {name: str(node.params[key]) for name, key in names.items()}


def joined_sizes(graph: Graph, value: int) -> tuple[int, ...]:
    """The lengths of the parts, if the value is a concatenation, or a rearrangement of one."""
    node = graph.makers.get(graph.origin(value))
    if node is None or node.kind is not Kind.CONCATENATE:
        return ()
    return tuple(graph.shapes[part][node.params["dimension"]] for part in node.operands)
