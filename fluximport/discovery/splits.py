"""Where the model divides a weight's features further on: into heads, rotary pairs or a feature map."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from fluximport.discovery.cells import Cell
from fluximport.discovery.graph import PRODUCTS, Graph, Node
from fluximport.discovery.views import Shape, size_of
from fluximport.parity.recording import Array

_MOVES = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "split", "gather", "index"}
_MOST_VALUES = 48
_MOST_FACTORS = 5


def feature_shape(graph: Graph, cell: Cell) -> Shape:
    """The cell's outputs as a product of sizes, from the largest stride to the smallest."""
    count = size_of(cell.product.outputs) if cell.product else cell.size
    strides: dict[int, None] = {}
    for node, value in cell.uses[:4]:
        for numbers in _follow(graph, _numbered(graph, cell, node, value)):
            for axis, size in enumerate(numbers.shape):
                line = numbers[tuple(slice(None) if other == axis else 0 for other in range(numbers.ndim))]
                if size > 1 and (stride := int(line[1] - line[0])) > 0:
                    strides[stride] = None
                    if line[-1] - line[0] == stride * (size - 1):
                        strides[stride * size] = None
    own = cell.product.outputs if cell.product else cell.factors
    chain = {1, count, *(size_of(own[at:]) for at in range(len(own)))}
    for stride in sorted(strides):
        if len(chain) <= _MOST_FACTORS and stride < count and all(max(stride, s) % min(stride, s) == 0 for s in chain):
            chain.add(stride)
    return tuple(a // b for a, b in itertools.pairwise(sorted(chain, reverse=True)))


def _numbered(graph: Graph, cell: Cell, node: Node, value: int) -> dict[int, Array]:
    """The result of a use, with the number of the feature in place of each element."""
    result, view, product = node.results[0], graph.views[value], cell.product
    shape = graph.shapes[result]
    if product is None:
        numbers = view.of(np.arange(cell.size, dtype=np.int32).reshape(cell.shape), cell.box)
        fits = numbers.ndim == len(shape) and all(a in (1, b) for a, b in zip(numbers.shape, shape, strict=True))
        return {result: np.broadcast_to(numbers, shape)} if fits else {}
    if node.primitive != "dot_general":
        spec = node.params["dimension_numbers"].out_spec if node.primitive in PRODUCTS else None
        places = {spec[1]: shape[spec[1]]} if spec else {}
    else:
        side = list(node.operands).index(value)
        summed, batch = (axes[side] for axes in node.params["dimension_numbers"])
        free = [size for axis, size in enumerate(view.shape) if axis not in (*summed, *batch)]
        places = dict(enumerate(free, len(shape) - len(free) if side else len(batch)))
    numbers = np.arange(math.prod(places.values()), dtype=np.int32)
    return {result: np.broadcast_to(numbers.reshape([places.get(axis, 1) for axis in range(len(shape))]), shape)}


def _follow(graph: Graph, found: dict[int, Array]) -> Iterator[Array]:
    waiting = list(found)
    for value in itertools.islice(waiting, _MOST_VALUES):
        numbers = found[value]
        if not numbers.size:
            continue
        yield numbers
        reached = [pair for node in graph.users.get(value, ()) for pair in _forwards(graph, node, value, numbers)]
        # A norm may come after the flatten that ordered its features.
        if (maker := graph.makers.get(value)) and maker.primitive not in PRODUCTS:
            for operand in maker.operands:
                shape = graph.shapes[operand]
                if maker.primitive == "reshape" or (shape == numbers.shape and maker.primitive not in _MOVES):
                    reached.append((operand, numbers.reshape(shape)))
        for other, others in reached:
            if other not in found and other not in graph.views:
                found[other] = others
                waiting.append(other)


def _forwards(graph: Graph, node: Node, value: int, numbers: Array) -> list[tuple[int, Array]]:
    if node.primitive in _MOVES:
        if node.operands[0] != value or not all(other in graph.constants for other in node.operands[1:]):
            return []
        moved = node.run(numbers, *(graph.constants[other] for other in node.operands[1:]))
        return [(result, np.nan_to_num(array)) for result, array in zip(node.results, moved, strict=True)]
    is_elementwise = node.primitive not in PRODUCTS and graph.shapes[node.results[0]] == numbers.shape
    return [(node.results[0], numbers)] if is_elementwise else []
