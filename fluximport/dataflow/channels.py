"""Finding the arrays that a program treats as feature maps, and which of their axes are the channels.

No array says that it is an image. Five kinds of operation show it, here on `x` of shape [batch, 8, 8, 3]:

    conv(x)                      a convolution names its axes
    max_pool(x, (2, 2))          a window slides over the positions, and leaves the channels alone
    x * rsqrt(variance)          a batch, group or instance norm has one statistic for all positions of a channel
    resize(x, (n, 4, 4, 3))      an input is resized, padded or cropped, and keeps its last axis
    x * scale[None, None, None]  an input is scaled or shifted by channel, or has a layer norm

PyTorch does each of these with the channels first. The last two count only for an input with four axes or more, before
any layer has mixed its features, since attention does the same to its heads. An input that is only flattened shows
nothing, and needs nothing: both frameworks then take the same array.

A dense layer at each position shows nothing either, unless the checkpoint has a convolution for it.
"""

from collections.abc import Mapping, Sequence, Set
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


def maps_without_convolution(graph: Graph, kernels: Set[int]) -> dict[int, MapAxes]:
    """The values that something other than a convolution shows to be maps.

    `kernels` are the leaves that the program multiplies as matrices, and that are convolutions in PyTorch.
    """
    examples = _examples(graph)
    from_leaves = graph.descendants(graph.inputs)
    images = _images(graph, examples, from_leaves)
    layers = [node.results[0] for node in graph.nodes if node.is_product or node.kind is Kind.LOOKUP]
    deviations = _deviations(graph, graph.descendants([*examples, *layers]), from_leaves)
    found = {}
    for node in graph.nodes:
        result = node.results[0]
        axes = _pooled(node) or _convolved(graph, node, kernels)
        if (deviation := _deviation_applied_by(node, deviations)) is not None:
            axes = _normalized(graph, result, deviation, deviations[deviation], images.get(result))
        if axes is None and result in images:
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


def _images(graph: Graph, examples: Set[int], from_leaves: Set[int]) -> dict[int, Shape]:
    """The values that come from an input image through no layer that mixes features, each with the image's shape."""
    products = {node.results[0] for node in graph.nodes if node.is_product}
    unmixed = graph.descendants(examples) - graph.descendants(products & from_leaves)
    found = {value: graph.shapes[value] for value in examples if _is_image(graph.shapes[value])}
    for node in graph.nodes:
        result = node.results[0]
        if result not in unmixed:
            continue
        if images := [found[operand] for operand in node.operands if operand in found]:
            found.update(dict.fromkeys(node.results, images[0]))
        elif (
            node.primitive == "reshape" and _is_image(graph.shapes[result]) and len(graph.shapes[node.operands[0]]) <= 2
        ):
            found[result] = graph.shapes[result]  # An image may come in as one long vector.
    return found


def _is_image(shape: Shape) -> bool:
    return len(shape) >= _IMAGE_RANK and min(shape[-3:]) > 1


def _deviations(graph: Graph, activations: Set[int], from_leaves: Set[int]) -> dict[int, Shape]:
    """The roots of statistics, and what is made from one before it meets an activation, with the root's shape."""
    found: dict[int, Shape] = {}
    for node in graph.nodes:
        result = node.results[0]
        roots = [found[operand] for operand in node.operands if operand in found]
        others = [operand for operand in node.operands if operand not in found]
        if node.kind is Kind.ROOT and (result in activations or result in from_leaves):
            found[result] = graph.shapes[result]
        elif roots and not node.is_product and activations.isdisjoint(others):
            found.update(dict.fromkeys(node.results, roots[0]))
    return found


def _deviation_applied_by(node: Node, deviations: Mapping[int, Shape]) -> int | None:
    """The deviation that a node multiplies or divides an activation by."""
    if node.kind not in (Kind.MULTIPLY, Kind.DIVIDE) or node.results[0] in deviations:
        return None
    return next((operand for operand in node.operands if operand in deviations), None)


def _pooled(node: Node) -> MapAxes | None:
    if not node.primitive.startswith("reduce_window"):
        return None
    windows = list(zip(node.params["window_dimensions"], node.params["window_strides"], strict=True))
    pooled = [axis for axis, window in enumerate(windows) if window != (1, 1)]
    last = len(windows) - 1
    if pooled and last not in pooled:
        return MapAxes(tuple(range(pooled[0], last)), (last,))
    if pooled and pooled[0] > 0:
        # The channels are first, and the model may still move them last before it flattens, as Keras does.
        return MapAxes(tuple(range(pooled[0], last + 1)), (pooled[0] - 1,))
    return None


def _convolved(graph: Graph, node: Node, kernels: Set[int]) -> MapAxes | None:
    """The result of a product with one of `kernels`, which gives the last axis."""
    if not kernels or node.kind is not Kind.MATMUL:
        return None
    weight, last = node.operands[1], len(graph.shapes[node.results[0]]) - 1
    while (maker := graph.makers.get(weight)) and maker.kind in (Kind.REARRANGEMENT, Kind.SLICE):
        weight = maker.operands[0]
    return MapAxes(tuple(range(1, last)), (last,)) if weight in kernels and last > 1 else None


def _normalized(graph: Graph, result: int, deviation: int, statistic: Shape, image: Shape | None) -> MapAxes | None:
    """The axes of a norm's result, going by which of them share a deviation.

    `statistic` is the shape of that before any scale joins it, and `image` that of the input, if the result is one.
    """
    shape, varying = graph.shapes[result], _long_axes(graph.shapes[deviation])
    if shape == image and statistic == (*shape[:-1], 1):
        return _with_channels_last(shape)  # Each pixel is normalized by itself.
    shared = [axis for axis in _long_axes(shape) if axis > 0 and axis not in varying]
    if not varying or not shared:
        return None
    if shared[0] > varying[-1]:
        return _with_channels_first(varying[-1], shared)
    if shape == image and shared == [1] and len(shape) == _IMAGE_RANK:
        return None  # Each pixel is normalized by itself, with the channels first.
    positions = tuple(axis for axis in shared if axis < varying[-1])
    return MapAxes(positions, tuple(range(positions[-1] + 1, len(shape))))


def _with_channels_first(channels: int, positions: Sequence[int]) -> MapAxes | None:
    # One axis of positions would look just like the features of a layer norm, and axis 0 is the batch.
    return MapAxes(tuple(positions), (channels,)) if len(positions) > 1 and channels > 0 else None


def _with_channels_last(shape: Shape) -> MapAxes:
    last = len(shape) - 1
    return MapAxes((last - 2, last - 1), (last,))


def _prepared_image(graph: Graph, node: Node, first_shape: Shape) -> MapAxes | None:
    """The node's result, if it is an input that was resized, or that meets a vector with an entry for each channel."""
    shape = graph.shapes[node.results[0]]
    if len(shape) < _IMAGE_RANK:
        return None
    axes, last = _with_channels_last(shape), len(shape) - 1
    if node.kind in _ARITHMETIC:
        operands = [graph.shapes[operand] for operand in node.operands]
        if shape in operands and any(_long_axes(operand) == [last] for operand in operands):
            return axes
    if len(shape) != len(first_shape) or (shape[0], shape[last]) != (first_shape[0], first_shape[last]):
        return None
    sides = [(shape[axis], first_shape[axis]) for axis in axes.positions]
    is_resized = all(new < old for new, old in sides) or all(new > old for new, old in sides)
    return axes if is_resized else None
