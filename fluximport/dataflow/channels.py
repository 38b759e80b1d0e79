"""Finding the arrays that a program treats as feature maps, and which of their axes are the channels.

No array says that it is an image. Five kinds of operation show it, here on `x` of shape [batch, 8, 8, 3]:

    conv(x)                      a convolution names its axes
    max_pool(x, (2, 2))          a window slides over the positions, and leaves the channels alone
    x * rsqrt(variance)          a batch, group or instance norm has one statistic for all positions of a channel
    resize(x, (n, 4, 4, 3))      an input is resized, padded or cropped, and keeps its last axis
    x * scale[None, None, None]  an input is scaled or shifted channel by channel

PyTorch does each of these with the channels first. The last two count only for an input with four axes or more, before
any layer has mixed its features, since attention does the same to its heads. An input that is only flattened shows
nothing, and needs nothing: both frameworks then take the same array.
"""

from collections.abc import Set
from typing import NamedTuple

from fluximport.dataflow.graph import Graph, Node, Shape
from fluximport.dataflow.primitives import Kind

_IMAGE_RANK = 4
"""A batch, two axes of positions, and the channels."""
_ARITHMETIC = (Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE)


class MapAxes(NamedTuple):
    """The axes of a feature map."""

    positions: tuple[int, ...]
    channels: tuple[int, ...]
    """One axis, or two while a group norm has the groups apart."""


def convolution_maps(node: Node) -> tuple[MapAxes, MapAxes]:
    """The axes of the map that a convolution takes, and of the one that it gives."""
    numbers = node.params["dimension_numbers"]
    # Each spec has the axis of the batch, that of the channels, and then those of the positions.
    taken, given = (MapAxes(tuple(spec[2:]), (spec[1],)) for spec in (numbers.lhs_spec, numbers.out_spec))
    return taken, given


def maps_without_convolution(graph: Graph) -> dict[int, MapAxes]:
    """The values that something other than a convolution shows to be channels-last maps."""
    examples = _examples(graph)
    images = _images(graph, examples)
    layers = [node.results[0] for node in graph.nodes if node.is_product or node.kind is Kind.LOOKUP]
    deviations = _deviations(graph, activations=graph.descendants([*examples, *layers]))
    found = {}
    for node in graph.nodes:
        result = node.results[0]
        axes = _pooled(node) or _normalized(graph, node, deviations)
        if axes is None and result in images and len(graph.shapes[result]) >= _IMAGE_RANK:
            axes = _prepared_image(graph, node, images[result])
        if axes is not None:
            found[result] = axes
    return found


def _examples(graph: Graph) -> set[int]:
    """The model's example arrays. One that could not be marked is a constant, like a mask or a table."""
    marked = {node.results[0] for node in graph.nodes if node.is_example}
    return marked or {value for value in graph.constants if len(_long_axes(graph.shapes[value])) > 1}


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _images(graph: Graph, examples: Set[int]) -> dict[int, Shape]:
    """The values that come from an input image through no layer that mixes features, each with the input's shape."""
    from_leaves = graph.descendants(graph.inputs)
    products = [node.results[0] for node in graph.nodes if node.is_product]
    mixed = graph.descendants(from_leaves.intersection(products))
    found = {value: graph.shapes[value] for value in examples if _is_image(graph.shapes[value])}
    for node in graph.nodes:
        result = node.results[0]
        if result in mixed:
            continue
        if images := [found[operand] for operand in node.operands if operand in found]:
            found.update(dict.fromkeys(node.results, images[0]))
        elif node.primitive == "reshape" and node.operands[0] in examples and _is_image(graph.shapes[result]):
            found[result] = graph.shapes[result]  # An image may come in as one long vector.
    return found


def _is_image(shape: Shape) -> bool:
    return len(shape) >= _IMAGE_RANK and min(shape[-3:]) > 1


def _deviations(graph: Graph, activations: Set[int]) -> set[int]:
    """The square roots, and what is made from one before it meets the activation that it normalizes."""
    found: set[int] = set()
    for node in graph.nodes:
        others = [operand for operand in node.operands if operand not in found]
        has_root = len(others) < len(node.operands)
        if node.primitive in ("sqrt", "rsqrt") or (has_root and not node.is_product and activations.isdisjoint(others)):
            found.update(node.results)
    return found


def _pooled(node: Node) -> MapAxes | None:
    if not node.primitive.startswith("reduce_window"):
        return None
    windows = list(zip(node.params["window_dimensions"], node.params["window_strides"], strict=True))
    pooled = [axis for axis, window in enumerate(windows) if window != (1, 1)]
    last = len(windows) - 1
    if not pooled or last in pooled:
        return None
    return MapAxes(tuple(range(pooled[0], last)), (last,))


def _normalized(graph: Graph, node: Node, deviations: Set[int]) -> MapAxes | None:
    """The map that a node divides by a deviation, if its positions share that and its channels come after them."""
    result = node.results[0]
    roots = [operand for operand in node.operands if operand in deviations]
    if node.kind not in (Kind.MULTIPLY, Kind.DIVIDE) or len(roots) != 1 or result in deviations:
        return None
    shape, varying = graph.shapes[result], _long_axes(graph.shapes[roots[0]])
    positions = [axis for axis in _long_axes(shape) if 0 < axis < max(varying, default=0) and axis not in varying]
    if not positions:
        return None
    return MapAxes(tuple(positions), tuple(range(positions[-1] + 1, len(shape))))


def _prepared_image(graph: Graph, node: Node, first_shape: Shape) -> MapAxes | None:
    """The node's result, if it is an input that was resized, or that meets a vector with an entry for each channel."""
    shape = graph.shapes[node.results[0]]
    last = len(shape) - 1
    axes = MapAxes((last - 2, last - 1), (last,))
    if node.kind in _ARITHMETIC:
        operands = [graph.shapes[operand] for operand in node.operands]
        if shape in operands and any(_long_axes(operand) == [last] for operand in operands):
            return axes
    if len(shape) != len(first_shape) or (shape[0], shape[last]) != (first_shape[0], first_shape[last]):
        return None
    sides = [(shape[axis], first_shape[axis]) for axis in axes.positions]
    is_resized = all(new < old for new, old in sides) or all(new > old for new, old in sides)
    return axes if is_resized else None
