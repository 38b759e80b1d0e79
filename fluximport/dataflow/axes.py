"""Where each operation of a graph takes the axes of its operands.

In `y = x.transpose(1, 0)`, the step that makes `y` has one link, from `x`, with the axes {0: 1, 1: 0}.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from fluximport.dataflow.graph import Graph, Node, Shape


@dataclass(eq=False, slots=True)
class Array:
    """One value of the graph."""

    value: int
    shape: Shape


class Link(NamedTuple):
    """How the axes of one operand become those of the result."""

    operand: Array
    axes: Mapping[int, int] | None
    """From an operand's axis to the result's. None for a reshape."""
    shifts: Mapping[int, int] = {}
    """For an operand's axis, the position in the result of its first element."""


class Step(NamedTuple):
    name: str
    params: Mapping[str, Any]
    links: Sequence[Link]
    result: Array


class Dot(NamedTuple):
    """The axes of one operand of a matrix product."""

    contracted: Sequence[int]
    batch: Sequence[int]
    free: Sequence[int]


class Steps:
    """A graph's operations with one step for each result."""

    def __init__(self, graph: Graph) -> None:
        self._arrays = [Array(value, shape) for value, shape in enumerate(graph.shapes)]
        self.inputs = [self._arrays[value] for value in graph.inputs]
        self.all = [step for node in graph.nodes for step in self._steps_of(node)]

    def _steps_of(self, node: Node) -> Iterator[Step]:
        name, params = node.primitive, node.params
        operands = [self._arrays[value] for value in node.operands]
        results = [self._arrays[value] for value in node.results]
        if name == "split":
            starts = accumulate(map(int, params["sizes"]), initial=0)
            for start, result in zip(starts, results, strict=False):
                yield Step("slice", {}, [Link(operands[0], _same(operands[0]), {params["axis"]: -start})], result)
            return
        if name == "entry":
            name, params = "unstack", {"axis": 0}
        elif name == "pile":
            name, params = "stack", {"axis": 0}
        elif name == "ragged_dot_general":
            numbers = params["ragged_dot_dimension_numbers"]
            name, operands = "dot_general", operands[:2]
            params = {"dimension_numbers": numbers.dot_dimension_numbers, "groups": numbers.rhs_group_dimensions}
        for result in results:
            yield Step(name, params, _links(name, params, operands, result.shape), result)


def _same(array: Array) -> dict[int, int]:
    return {axis: axis for axis in range(len(array.shape))}


def _others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _without(array: Array, axes: Sequence[int]) -> dict[int, int]:
    return {axis: at for at, axis in enumerate(_others(len(array.shape), axes))}


def dot_axes(params: Mapping[str, Any], operands: Sequence[Array]) -> list[Dot]:
    contracted, batch = params["dimension_numbers"]
    # A ragged product chooses one of the right operand's matrices for each row.
    batches = [batch[0], (*batch[1], *params.get("groups", ()))]
    return [
        Dot(inner, outer, _others(len(array.shape), [*inner, *outer]))
        for array, inner, outer in zip(operands, contracted, batches, strict=True)
    ]


def _links(name: str, params: Mapping[str, Any], operands: Sequence[Array], shape: Shape) -> list[Link]:
    if not operands:
        return []
    first = operands[0]
    match name:
        case "reshape" if params.get("dimensions") is None:
            return [Link(first, None)]
        case "reshape" | "conv_general_dilated":
            return [Link(operand, {}) for operand in operands]
        case "transpose":
            return [Link(first, {axis: at for at, axis in enumerate(params["permutation"])})]
        case "broadcast_in_dim":
            return [Link(first, dict(enumerate(params["broadcast_dimensions"])))]
        case "squeeze":
            return [Link(first, _without(first, params["dimensions"]))]
        case "unstack":
            return [Link(first, _without(first, [params["axis"]]))]
        case "stack":
            return [Link(each, dict(enumerate(_others(len(shape), [params["axis"]])))) for each in operands]
        case "concatenate":
            axis = params["dimension"]
            starts = accumulate((operand.shape[axis] for operand in operands), initial=0)
            return [Link(each, _same(each), {axis: start}) for each, start in zip(operands, starts, strict=False)]
        case "slice":
            return [Link(first, _same(first), {axis: -start for axis, start in enumerate(params["start_indices"])})]
        case "pad":
            return [Link(first, _same(first), {axis: low for axis, (low, _, _) in enumerate(params["padding_config"])})]
        case "gather":
            numbers = params["dimension_numbers"]
            kept = _without(first, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
            return [Link(first, dict(zip(kept, numbers.offset_dims, strict=True)))]
        case "dot_general":
            left, right = dot_axes(params, operands)
            shared = len(left.batch)
            places = {axis: at for at, axis in enumerate(right.free, shared + len(left.free))}
            return [
                Link(first, {axis: at for at, axis in enumerate([*left.batch, *left.free])}),
                Link(operands[1], {axis: at for at, axis in enumerate(right.batch[:shared])} | places),
            ]
    if name.startswith(("reduce", "arg")) and len(first.shape) - len(params.get("axes", ())) == len(shape):
        return [Link(first, _without(first, params.get("axes", ())))]
    # What keeps the rank keeps each axis in its place: arithmetic, pooling, sorting and so on.
    return [Link(operand, _same(operand) if len(operand.shape) == len(shape) else {}) for operand in operands]
