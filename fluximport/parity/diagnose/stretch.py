"""The part of a JAX program that stands where a PyTorch layer differs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind
from fluximport.parity.diagnose.agreement import Agreement

_MOVES = (Kind.REARRANGEMENT, Kind.SLICE)


@dataclass(frozen=True)
class Stretch:
    """Operations that lead to no value of PyTorch's, in the order in which they ran."""

    layer: list[Node]
    """Those that apply the layer's own weights, with whatever lies between them. It may have none."""
    before: list[Node]
    """Those between the last values that agree and the first of `following`."""
    following: list[Node]
    """`layer`, or else the next operation that applies a weight. There is none at the model's end."""
    entering: list[int]
    """The activations that enter `following`, or else the model's outputs."""


def find_stretch(agreement: Agreement, leaf_reads: Sequence[int], own: int, upstream: int) -> Stretch:
    """`own` is a mask of the layer's tensors, `upstream` of all behind its output, and `leaf_reads` of each leaf's."""
    graph = agreement.graph
    reads, activations = _follow(graph, leaf_reads)

    def applied_by(node: Node) -> int:
        """The tensors that a node applies to an activation."""
        mask = 0
        for operand in node.operands if node.results[0] in activations else ():
            mask |= 0 if operand in activations else reads.get(operand, 0)
        return mask

    def is_confirmed(value: int) -> bool:
        return graph.makers.get(value) in agreement.confirmed

    suspects = [node for node in graph.ancestors(graph.outputs, is_confirmed) if applied_by(node)]
    # A stacked leaf is applied once in each turn of a loop, and only the first of these turns counts.
    uses, left = [], own
    for node in suspects:
        if applied_by(node) & left:
            uses.append(node)
            left &= ~applied_by(node)
    upstream &= _union(leaf_reads)
    following = uses or [node for node in suspects if not upstream & ~reads[node.results[0]]][:1]

    if following:
        entering = [operand for operand in following[0].operands if operand in activations]
    else:
        entering = [value for value in graph.outputs if not is_confirmed(graph.origin(value))] or graph.outputs
    before = graph.ancestors(entering, is_confirmed)
    earlier = set(before)
    layer = [node for node in graph.ancestors([use.results[0] for use in uses], is_confirmed) if node not in earlier]
    return Stretch(_computing(layer), _computing(before), following, entering)


def _follow(graph: Graph, leaf_reads: Sequence[int]) -> tuple[dict[int, int], set[int]]:
    """The tensors behind each value, and the values that depend on an array which is no leaf, as the input is."""
    reads = dict(zip(graph.inputs, leaf_reads, strict=True))
    activations = {value for value in graph.constants if math.prod(graph.shapes[value]) > 1}
    for node in graph.nodes:
        reads.update(dict.fromkeys(node.results, _union([reads.get(operand, 0) for operand in node.operands])))
        if not activations.isdisjoint(node.operands):
            activations.update(node.results)
    return reads, activations


def _union(masks: Sequence[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union


def _computing(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.kind not in _MOVES]
