"""Where a model divides the features that a weight gives: into heads, rotary pairs or a feature map.

The features are numbered, and followed through the model's own reshapes and slices. For 8 features,
`y.reshape(2, 4)[:, ::2]` has the runs [0, 4] and [0, 2] along its two axes, which show two heads of two pairs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fluximport.dataflow.factors import NO_AXIS, Factor, Factors, Labels, follow, labelled
from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.links import Link, links_of, looked_up_indices
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import product_axes
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import LeafView

_FEATURES = 0
"""The `axis` of the factors that count features."""
_MOVES = (Kind.REARRANGEMENT, Kind.SLICE, Kind.LOOKUP)
_MOST_VALUES = 48
# How many elementwise operations, such as a bias and an activation, may lie between a product and its split.
_MOST_STEPS_BEFORE_A_SPLIT = 6


class _Numbered(NamedTuple):
    """Which feature each element of an array belongs to."""

    labels: Labels
    first: int = 0
    """The feature of its first element."""

    def run(self, axis: int) -> Sequence[int]:
        """The features along an axis, at the start of every other axis."""
        return _features_along(self.labels[axis], self.first)

    def features(self) -> set[int]:
        """The features that the array has."""
        counting = tuple(factor for label in self.labels for factor in label if factor.axis != NO_AXIS)
        return set(_features_along(counting, self.first))

    def after(self, link: Link) -> "_Numbered":
        skipped = [_features_along(self.labels[axis], 0)[-shift] for axis, shift in link.shifts.items() if shift < 0]
        return _Numbered(follow(self.labels, link), self.first + sum(skipped))


def _features_along(label: Factors, first: int) -> Sequence[int]:
    """The feature of each entry of an axis."""
    if len(label) == 1 and label[0].axis != NO_AXIS and label[0].stride:
        # Most axes are of this kind, and a range saves listing their thousands of features.
        return range(first, first + label[0].stride * label[0].size, label[0].stride)
    features = [first]
    for factor in label:
        stride = 0 if factor.axis == NO_AXIS else factor.stride
        features = [feature + index * stride for feature in features for index in range(factor.size)]
    return features


def runs_after_product(graph: UnrolledGraph, node: Node, weight: int) -> Iterator[Sequence[int]]:
    """The output features of a matrix or a kernel, as they lie along each axis of the arrays near its product."""
    if numbered := _numbered_outputs(graph, node, weight):
        yield from _runs(graph, node.results[0], numbered)


def _numbered_outputs(graph: UnrolledGraph, node: Node, weight: int) -> _Numbered | None:
    axes = product_axes(graph, node, weight)
    if axes is None:
        return None
    shape = graph.shapes[node.results[0]]
    labels, stride = list(labelled(shape, {})), 1
    for axis in sorted(axes.outputs, reverse=True):
        labels[axis] = (Factor(_FEATURES, stride, shape[axis]),)
        stride *= shape[axis]
    return _Numbered(tuple(labels))


def runs_after_elementwise(
    graph: UnrolledGraph, node: Node, weight: int, box: Sequence[range]
) -> Iterator[Sequence[int]]:
    """The same for a weight that meets an activation element by element. Its features are the elements of `box`."""
    view, result = graph.views[weight], node.results[0]
    shape = graph.shapes[result]
    if len(view.shape) == len(shape) and all(own in (1, size) for own, size in zip(view.shape, shape, strict=True)):
        broadcast = Link(weight, result, view.shape, shape, {axis: axis for axis in range(len(shape))})
        yield from _runs(graph, result, _numbered_elements(view, box).after(broadcast))


def _numbered_elements(view: LeafView, box: Sequence[range]) -> _Numbered:
    """The elements of a view, numbered in the order of a box of the leaf that holds it."""
    strides = [math.prod(map(len, box[axis + 1 :])) for axis in range(len(box))]

    def numbered(factor: Factor) -> Factor:
        if factor.axis == NO_AXIS:
            return factor
        return Factor(_FEATURES, factor.stride * strides[factor.axis], factor.size)

    first = sum((own.start - held.start) * stride for own, held, stride in zip(view.box, box, strides, strict=True))
    return _Numbered(tuple(tuple(map(numbered, label)) for label in view.axes), first)


class PartialUse(NamedTuple):
    """A computation with only some of a weight's features."""

    node: Node
    operand: int
    features: set[int]


def partial_uses_of_product(graph: UnrolledGraph, node: Node, weight: int) -> Iterator[PartialUse]:
    """The first computations with each part that the model takes of a product's output features."""
    if numbered := _numbered_outputs(graph, node, weight):
        yield from _partial_uses(graph, node.results[0], numbered, len(numbered.features()))


def partial_uses_of_elements(graph: UnrolledGraph, weight: int, box: Sequence[range]) -> Iterator[PartialUse]:
    """The same for a view of a weight that is no matrix. Its features are the elements of `box`."""
    return _partial_uses(graph, weight, _numbered_elements(graph.views[weight], box), math.prod(map(len, box)))


def _partial_uses(
    graph: UnrolledGraph, value: int, numbered: _Numbered, count: int, steps: int = _MOST_STEPS_BEFORE_A_SPLIT
) -> Iterator[PartialUse]:
    features = numbered.features()
    for node in graph.users.get(value, ()):
        links = [link for link in links_of(graph, node) if link.source == value and 0 not in link.target_shape]
        if node.kind in (Kind.REARRANGEMENT, Kind.SLICE):
            for link in links:
                yield from _partial_uses(graph, link.target, numbered.after(link), count, steps)
        elif len(features) < count:
            yield PartialUse(node, value, features)
        elif steps and links and _is_elementwise(node, links[0]):
            yield from _partial_uses(graph, links[0].target, numbered, count, steps - 1)


def _runs(graph: UnrolledGraph, start: int, numbered: _Numbered) -> Iterator[Sequence[int]]:
    found, waiting = {start: numbered}, [start]
    listed: set[_Numbered] = set()
    for value in itertools.islice(waiting, _MOST_VALUES):
        # Most values are elementwise results, with the same runs as their operands.
        if found[value] not in listed:
            listed.add(found[value])
            yield from (found[value].run(axis) for axis, size in enumerate(graph.shapes[value]) if size > 1)
        yield from _looked_up_runs(graph, value, found[value])
        yield from _masked_runs(graph, value, found[value])
        for link in (*_forwards(graph, value), *_backwards(graph, value)):
            if link.target not in found and link.target not in graph.views and 0 not in link.target_shape:
                found[link.target] = found[value].after(link)
                waiting.append(link.target)


def _masked_runs(graph: Graph, value: int, numbered: _Numbered) -> Iterator[Sequence[int]]:
    """The two halves of the features that a constant tells apart, where a value was multiplied or selected by it.

    A model may rotate pairs with no slice that shows them: it rolls the features, and multiplies by [-1, 1, -1, 1].
    """
    maker, shape = graph.makers.get(value), graph.shapes[value]
    if maker is None or maker.kind not in (Kind.MULTIPLY, Kind.SELECT):
        return
    for operand in filter(graph.constants.__contains__, maker.operands):
        mask = np.broadcast_to(graph.constants[operand], shape)
        for axis in range(len(shape)):
            line = mask[tuple(slice(None) if other == axis else 0 for other in range(len(shape)))]
            entries, counts = np.unique(line, return_counts=True)
            if len(entries) == 2 and counts[0] == counts[1] > 1:
                for entry in entries:
                    yield np.compress(line == entry, numbered.run(axis)).tolist()


def _looked_up_runs(graph: Graph, value: int, numbered: _Numbered) -> Iterator[Sequence[int]]:
    """The features that lists of indices pick from a value. No factor can describe those."""
    for node in graph.users.get(value, ()):
        lookup = looked_up_indices(graph, node)
        if lookup is None:
            continue
        axis, indices = lookup
        run = numbered.run(axis)
        if len(indices) > 1 and all(0 <= index < len(run) for index in indices):
            yield [run[index] for index in indices]


def _forwards(graph: Graph, value: int) -> Iterator[Link]:
    """The links on from a value, through what moves its elements or works on each of them."""
    for node in graph.users.get(value, ()):
        for link in links_of(graph, node):
            if link.source == value and (node.kind in _MOVES or _is_elementwise(node, link)):
                yield link


def _backwards(graph: Graph, value: int) -> Iterator[Link]:
    """The links back from a value, since a norm may come after the flatten that ordered its features."""
    node = graph.makers.get(value)
    if node is None:
        return
    for link in links_of(graph, node):
        if link.target == value and (link.axes is None or _is_elementwise(node, link)):
            yield link.reversed()


def _is_elementwise(node: Node, link: Link) -> bool:
    return not node.is_product and not link.transposes and link.source_shape == link.target_shape
