"""How the model divides a cell's output features, which suggests the orders that a source may keep them in."""

import itertools
from collections.abc import Iterator

import numpy as np

from fluximport.dataflow.features import feature_runs, numbered_outputs
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.products import product_axes
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import size_of
from fluximport.discovery.cells import Cell

_MOST_USES = 4
_MOST_FACTORS = 5


def feature_shape(graph: UnrolledGraph, cell: Cell) -> Shape:
    """The cell's outputs as a product of sizes, from the largest stride to the smallest."""
    strides = set()
    for run in _runs(graph, cell):
        stride = run[1] - run[0]
        if stride > 0:
            strides.add(stride)
            if run[-1] - run[0] == stride * (len(run) - 1):
                strides.add(stride * len(run))

    # Strides that all divide each other are those of one shape. The leaf's own axes come first.
    own = cell.product.outputs if cell.product else cell.factors
    count = size_of(own)
    chain = {1, count, *(size_of(own[at:]) for at in range(len(own)))}
    for stride in sorted(strides):
        fits = stride < count and all(max(stride, other) % min(stride, other) == 0 for other in chain)
        if fits and len(chain) <= _MOST_FACTORS:
            chain.add(stride)
    return tuple(outer // inner for outer, inner in itertools.pairwise(sorted(chain, reverse=True)))


def _runs(graph: UnrolledGraph, cell: Cell) -> Iterator[list[int]]:
    """The cell's features as they lie along each axis of the activations near its first uses."""
    for node, value in cell.uses[:_MOST_USES]:
        result = node.results[0]
        if cell.product is None:
            shape = graph.shapes[result]
            numbers = graph.views[value].of(np.arange(cell.size, dtype=np.int32).reshape(cell.shape), cell.box)
            if numbers.ndim == len(shape) and all(a in (1, b) for a, b in zip(numbers.shape, shape, strict=True)):
                yield from feature_runs(graph, result, np.broadcast_to(numbers, shape))
        elif axes := product_axes(graph, node, value):
            yield from feature_runs(graph, result, numbered_outputs(graph, node, axes))
