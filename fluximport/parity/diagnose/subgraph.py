"""The part of a JAX program that stands where a PyTorch layer differs.

Say that `h` agrees with PyTorch, and that the output of `fc2` does not, in `y = gelu(h) @ fc2.kernel + fc2.bias`. Then:

    before     the operations of gelu
    entering   the value gelu(h)
    layer      the product and the sum, since they apply the weights of fc2
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind
from fluximport.parity.diagnose.agreement import Agreement

_MOVES = (Kind.REARRANGEMENT, Kind.SLICE)


@dataclass(frozen=True)
class Subgraph:
    """Operations that lead to no value of PyTorch's, in the order in which they ran."""

    layer: list[Node]
    """Those that apply the layer's own weights, with whatever lies between them. It may have none."""
    before: list[Node]
    """Those between the last values that agree and the first of `following`."""
    following: list[Node]
    """`layer`, or else the next operation that applies a weight. There is none at the model's end."""
    entering: list[int]
    """The activations that enter `following`, or else the model's outputs."""


def find_subgraph(agreement: Agreement, leaf_reads: Sequence[int], own: int, upstream: int) -> Subgraph:
    """Find the operations around a PyTorch layer's weights that no agreeing value depends on.

    Args:
        leaf_reads: For each leaf, a mask of the tensors that fill it.
        own: A mask of the layer's own tensors.
        upstream: A mask of all the tensors behind the layer's output.
    """
    graph = agreement.graph
    flow = _TensorReads(graph, leaf_reads)

    def is_confirmed(value: int) -> bool:
        return graph.makers.get(value) in agreement.confirmed

    suspects = [node for node in graph.ancestors(graph.outputs, is_confirmed) if flow.applied_by(node)]
    uses = flow.first_uses(suspects, own)
    following = uses or flow.first_after(suspects, upstream & union(leaf_reads))
    if following:
        entering = [operand for operand in following[0].operands if operand in flow.activations]
    else:
        entering = [value for value in graph.outputs if not is_confirmed(graph.origin(value))] or graph.outputs

    before = graph.ancestors(entering, is_confirmed)
    earlier = set(before)
    behind_uses = graph.ancestors([use.results[0] for use in uses], is_confirmed)
    layer = [node for node in behind_uses if node not in earlier]
    return Subgraph(_computing(layer), _computing(before), following, entering)


class _TensorReads:
    """Which of PyTorch's tensors lie behind each value of a JAX program."""

    def __init__(self, graph: Graph, leaf_reads: Sequence[int]) -> None:
        self._reads = dict(zip(graph.inputs, leaf_reads, strict=True))
        self.activations = {value for value in graph.constants if math.prod(graph.shapes[value]) > 1}
        """The values that depend on an array which is no leaf, as the model's input is."""
        for node in graph.nodes:
            self._reads.update(dict.fromkeys(node.results, self._behind(node.operands)))
            if not self.activations.isdisjoint(node.operands):
                self.activations.update(node.results)

    def applied_by(self, node: Node) -> int:
        """The tensors that a node applies to an activation."""
        if node.results[0] not in self.activations:
            return 0
        return self._behind(operand for operand in node.operands if operand not in self.activations)

    def first_uses(self, nodes: Sequence[Node], tensors: int) -> list[Node]:
        """The first node that applies each tensor. A stacked leaf is applied again in every turn of a loop."""
        uses = []
        unused = tensors
        for node in nodes:
            applied = self.applied_by(node)
            if applied & unused:
                uses.append(node)
                unused &= ~applied
        return uses

    def first_after(self, nodes: Sequence[Node], tensors: int) -> list[Node]:
        """A list of the first node that has all these tensors behind it. It is empty if there is none."""
        for node in nodes:
            if not tensors & ~self._reads[node.results[0]]:
                return [node]
        return []

    def _behind(self, values: Iterable[int]) -> int:
        return union(self._reads.get(value, 0) for value in values)


def union(masks: Iterable[int]) -> int:
    """The mask of the tensors that are in any of these masks."""
    return functools.reduce(operator.or_, masks, 0)


def _computing(nodes: list[Node]) -> list[Node]:
    """The nodes without those that only move or slice values."""
    return [node for node in nodes if node.kind not in _MOVES]
