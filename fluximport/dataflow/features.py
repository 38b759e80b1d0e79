"""Where a model divides the features that a weight gives: into heads, rotary pairs or a feature map.

Each element is replaced by the number of its feature, and the model's own reshapes and slices are run on those numbers.
For 8 features, `y.reshape(2, 4)[:, ::2]` gives [[0, 2], [4, 6]], whose steps of 4 and 2 show two heads of two pairs.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import COPIES, Kind
from fluximport.dataflow.products import ProductAxes
from fluximport.dataflow.unrolled import UnrolledGraph

Numbers = NDArray[np.int32]
_MOVES = (Kind.REARRANGEMENT, Kind.SLICE, Kind.LOOKUP)
_MOST_VALUES = 48


def numbered_outputs(graph: UnrolledGraph, node: Node, axes: ProductAxes) -> Numbers:
    """The result of a product, with the number of the output feature in place of each element."""
    shape = graph.shapes[node.results[0]]
    sizes = [size if axis in axes.outputs else 1 for axis, size in enumerate(shape)]
    return np.broadcast_to(np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes), shape)


def feature_runs(graph: UnrolledGraph, value: int, numbers: Numbers) -> Iterator[list[int]]:
    """The features along each axis of each array near `value`, whose own features are `numbers`."""
    for array in _follow(graph, value, numbers):
        for axis, size in enumerate(array.shape):
            if size > 1:
                yield array[tuple(slice(None) if other == axis else 0 for other in range(array.ndim))].tolist()


def _follow(graph: UnrolledGraph, start: int, numbers: Numbers) -> Iterator[Numbers]:
    found, waiting = {start: numbers}, [start]
    for value in itertools.islice(waiting, _MOST_VALUES):
        numbers = found[value]
        if not numbers.size:
            continue
        yield numbers
        for other, others in (*_forwards(graph, value, numbers), *_backwards(graph, value, numbers)):
            if other not in found and other not in graph.views:
                found[other] = others
                waiting.append(other)


def _forwards(graph: UnrolledGraph, value: int, numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    for node in graph.users.get(value, ()):
        first, *others = node.operands
        if node.kind not in _MOVES:
            is_elementwise = not node.is_product and graph.shapes[node.results[0]] == numbers.shape
            if is_elementwise:
                yield node.results[0], numbers
        elif first == value and all(other in graph.constants for other in others):
            moved = graph.run(node, [numbers, *(graph.constants[other] for other in others)])
            for result, array in zip(node.results, moved, strict=True):
                yield result, np.nan_to_num(array).astype(np.int32, copy=False)


def _backwards(graph: UnrolledGraph, value: int, numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """A norm may come after the flatten that ordered its features."""
    maker = graph.makers.get(value)
    if maker is None or maker.is_product:
        return
    for operand in maker.operands:
        shape = graph.shapes[operand]
        is_elementwise = shape == numbers.shape and (maker.kind not in _MOVES or maker.primitive in COPIES)
        if is_elementwise or maker.primitive == "reshape":
            yield operand, numbers.reshape(shape)
