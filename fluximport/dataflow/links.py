"""Where each operation takes the axes of its operands. Whatever follows an axis through a graph goes by these links.

y = x.transpose(1, 0)          a link from x to y, with axes={0: 1, 1: 0}
y = x[:, 4:]                   axes={0: 0, 1: 1} and shifts={1: -4}
y = x.sum(0)                   axes={1: 0}
y = concatenate([a, b], 0)     a link from each, and that from b has shifts={0: len(a)}
y = x.reshape(-1)              axes=None, since the elements keep their order and only the shapes say more
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluximport.dataflow.graph import Graph, Node, Shape
from fluximport.dataflow.primitives import COPIES, Kind
from fluximport.dataflow.products import operand_axes


class Link(NamedTuple):
    """How the axes of one value, an operand, become those of another, a result."""

    source: int
    target: int
    source_shape: Shape
    target_shape: Shape
    axes: Mapping[int, int] | None
    """The target's axis for each axis of the source that it keeps. It is None for a reshape."""
    shifts: Mapping[int, int] = {}
    """For an axis of the source, the place in the target of its first element. A slice makes that negative."""
    steps: Mapping[int, int] = {}
    """For an axis of the source of which the target has only every n-th element, that n."""
    flipped: Sequence[int] = ()
    """The axes of the source that the target has in reverse."""
    only_moves: bool = False
    """Whether the target holds elements of the source and nothing else, at just the places that the link says."""

    def reversed(self) -> "Link":
        """The link from the target back to the source."""
        ends = (self.target, self.source, self.target_shape, self.source_shape)
        if self.axes is None:
            return Link(*ends, None)
        shifts = {self.axes[axis]: -shift for axis, shift in self.shifts.items() if axis in self.axes}
        axes = {place: axis for axis, place in self.axes.items()}
        return Link(*ends, axes, shifts, only_moves=self.transposes)

    @property
    def transposes(self) -> bool:
        """Whether the link only moves elements, and puts some axes in another order."""
        places = [place for _, place in sorted((self.axes or {}).items())]
        return self.only_moves and places != sorted(places)

    def size_after(self, axis: int) -> int:
        """The length in the target of an axis of the source. An axis that is dropped has one entry left."""
        assert self.axes is not None
        return self.target_shape[self.axes[axis]] if axis in self.axes else 1

    def keeps_whole(self, axis: int) -> bool:
        """Whether the target has all of an axis of the source, with each entry at the same index."""
        return self.size_after(axis) == self.source_shape[axis] and not self.shifts.get(axis)


def links_of(graph: Graph, node: Node) -> list[Link]:
    """The links from a node's operands to its results. An operand that only gives indices has none."""
    if not node.operands:
        return []
    if node.primitive in COPIES:
        return [_in_place(graph, *pair, only_moves=True) for pair in zip(node.operands, node.results, strict=False)]
    if node.primitive in _LINKS:
        return _LINKS[node.primitive](graph, node)
    if _is_reduction(graph, node):
        axes = _without(graph.shapes[node.operands[0]], node.params["axes"])
        return [_link(graph, node.operands[0], result, axes) for result in node.results]
    # Whatever keeps the rank is taken to keep each axis in its place: arithmetic, pooling, sorting and the unknown.
    return [_in_place(graph, operand, result) for result in node.results for operand in node.operands]


def looked_up_indices(graph: Graph, node: Node) -> tuple[int, list[int]] | None:
    """The axis and the indices, if the node takes a constant list of entries along one axis of its first operand."""
    if node.kind is not Kind.LOOKUP or graph.constants.get(node.operands[1]) is None:
        return None
    numbers = node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or numbers.collapsed_slice_dims != numbers.start_index_map:
        return None
    return numbers.start_index_map[0], np.ravel(graph.constants[node.operands[1]]).tolist()


def _link(graph: Graph, source: int, target: int, axes: Mapping[int, int] | None, **details: Any) -> Link:
    return Link(source, target, graph.shapes[source], graph.shapes[target], axes, **details)


def _in_place(graph: Graph, source: int, target: int, **details: Any) -> Link:
    """The link that leaves each axis where it is. It keeps none if the ranks differ."""
    rank = len(graph.shapes[source])
    axes = {axis: axis for axis in range(rank)} if rank == len(graph.shapes[target]) else {}
    return _link(graph, source, target, axes, **details)


def _without(shape: Shape, dropped: Iterable[int]) -> dict[int, int]:
    """The new place of each axis that is left when these are dropped."""
    kept = sorted(set(range(len(shape))) - set(dropped))
    return {axis: place for place, axis in enumerate(kept)}


def _moved(graph: Graph, node: Node, axes: Mapping[int, int] | None, **details: Any) -> list[Link]:
    """The one link of a node that only moves the elements of its first operand."""
    return [_link(graph, node.operands[0], node.results[0], axes, only_moves=True, **details)]


def _is_reduction(graph: Graph, node: Node) -> bool:
    if not node.primitive.startswith(("reduce", "arg")) or "axes" not in node.params:
        return False
    return len(graph.shapes[node.operands[0]]) - len(node.params["axes"]) == len(graph.shapes[node.results[0]])


def _reshape(graph: Graph, node: Node) -> list[Link]:
    if node.params.get("dimensions") is not None:  # It transposes first.
        return [_link(graph, node.operands[0], node.results[0], {})]
    return _moved(graph, node, None)


def _transpose(graph: Graph, node: Node) -> list[Link]:
    return _moved(graph, node, {axis: place for place, axis in enumerate(node.params["permutation"])})


def _broadcast(graph: Graph, node: Node) -> list[Link]:
    return _moved(graph, node, dict(enumerate(node.params["broadcast_dimensions"])))


def _squeeze(graph: Graph, node: Node) -> list[Link]:
    return _moved(graph, node, _without(graph.shapes[node.operands[0]], node.params["dimensions"]))


def _reverse(graph: Graph, node: Node) -> list[Link]:
    return [_in_place(graph, node.operands[0], node.results[0], flipped=node.params["dimensions"], only_moves=True)]


def _slice(graph: Graph, node: Node) -> list[Link]:
    shifts = {axis: -start for axis, start in enumerate(node.params["start_indices"])}
    steps = {axis: step for axis, step in enumerate(node.params["strides"] or ()) if step != 1}
    return [_in_place(graph, node.operands[0], node.results[0], shifts=shifts, steps=steps, only_moves=True)]


def _dynamic_slice(graph: Graph, node: Node) -> list[Link]:
    source, target = node.operands[0], node.results[0]
    starts = [graph.number(start) for start in node.operands[1:]]
    shifts = {}
    for axis, (start, whole, part) in enumerate(zip(starts, graph.shapes[source], graph.shapes[target], strict=True)):
        if start is None:
            return [_in_place(graph, source, target)]
        # JAX moves a slice that would stick out back inside.
        shifts[axis] = -min(max(int(start), 0), whole - part)
    return [_in_place(graph, source, target, shifts=shifts, only_moves=True)]


def _split(graph: Graph, node: Node) -> list[Link]:
    starts = itertools.accumulate(map(int, node.params["sizes"]), initial=0)
    return [
        _in_place(graph, node.operands[0], result, shifts={node.params["axis"]: -start}, only_moves=True)
        for result, start in zip(node.results, starts, strict=False)
    ]


def _unstack(graph: Graph, node: Node) -> list[Link]:
    """Each result is one entry along an axis. An `entry` has just one result, and gives its index."""
    source, axis = node.operands[0], node.params.get("axis", 0)
    axes = _without(graph.shapes[source], [axis])
    return [
        _link(graph, source, result, axes, shifts={axis: -index}, only_moves=True)
        for index, result in enumerate(node.results, node.params.get("index", 0))
    ]


def _stack(graph: Graph, node: Node) -> list[Link]:
    target = node.results[0]
    places = _without(graph.shapes[target], [node.params.get("axis", 0)])
    return [_link(graph, operand, target, dict(enumerate(places))) for operand in node.operands]


def _concatenate(graph: Graph, node: Node) -> list[Link]:
    axis = node.params["dimension"]
    starts = itertools.accumulate((graph.shapes[operand][axis] for operand in node.operands), initial=0)
    return [
        _in_place(graph, operand, node.results[0], shifts={axis: start})
        for operand, start in zip(node.operands, starts, strict=False)
    ]


def _pad(graph: Graph, node: Node) -> list[Link]:
    shifts = {axis: low for axis, (low, _, _) in enumerate(node.params["padding_config"])}
    return [_in_place(graph, node.operands[0], node.results[0], shifts=shifts)]


def _gather(graph: Graph, node: Node) -> list[Link]:
    source, numbers = node.operands[0], node.params["dimension_numbers"]
    kept = _without(graph.shapes[source], [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    return [_link(graph, source, node.results[0], dict(zip(kept, numbers.offset_dims, strict=True)))]


def _product(graph: Graph, node: Node) -> list[Link]:
    return [
        _link(graph, operand, node.results[0], axes.batch | axes.free)
        for operand, axes in zip(node.operands, operand_axes(graph, node), strict=False)
    ]


_LINKS: dict[str, Callable[[Graph, Node], list[Link]]] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "squeeze": _squeeze,
    "rev": _reverse,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _unstack,
    "entry": _unstack,
    "stack": _stack,
    "pile": _stack,
    "concatenate": _concatenate,
    "pad": _pad,
    "gather": _gather,
    "dot_general": _product,
    "ragged_dot_general": _product,
    "conv_general_dilated": _product,
}
