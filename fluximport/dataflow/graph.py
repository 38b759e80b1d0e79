"""A JAX program as one flat list of operations, with no call, loop or branch left in it.

`relu(x @ w)` has these nodes, where the numbers stand for values:

    inputs 0 (x) and 1 (w), constant 3 (zero)
    dot_general(0, 1) -> 2
    max(2, 3) -> 4

Four operations are not JAX's own. `entry` takes one turn's entry of an array that a loop runs over, and `pile` stacks
what the turns gave. `join` stands for any one of its operands, and `resize` for one device's share of an array.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax.extend.core import JaxprEqn

from fluximport.dataflow.primitives import KINDS, Kind

Shape = tuple[int, ...]


@dataclass(eq=False)
class Node:
    """One operation. Outside this package, ask for its `kind`: `primitive` and `params` change with JAX's releases."""

    primitive: str
    params: Mapping[str, Any]
    operands: Sequence[int]
    results: Sequence[int]
    equation: JaxprEqn | None = None
    """The equation that it comes from, unless it is part of how a loop, a branch or a `shard_map` was flattened."""

    @cached_property
    def kind(self) -> Kind:
        return KINDS.get(self.primitive, Kind.OTHER)

    @cached_property
    def is_product(self) -> bool:
        """Whether the node is a plain matrix product or a convolution."""
        return self.kind in (Kind.MATMUL, Kind.CONVOLUTION)


class Graph:
    """Values go by number, and a node's results have higher numbers than its operands."""

    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self.nodes: list[Node] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.constants: dict[int, Any] = {}
        self.makers: dict[int, Node] = {}
        """The node that gives each value. Inputs and constants have none."""

    def add_value(self, shape: Sequence[int]) -> int:
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def add_constant(self, array: Any, shape: Shape) -> int:
        value = self.add_value(shape)
        self.constants[value] = array
        return value

    def add_node(
        self,
        primitive: str,
        params: Mapping[str, Any],
        operands: Sequence[int],
        shapes: Sequence[Shape],
        equation: JaxprEqn | None = None,
    ) -> list[int]:
        """Append an operation whose results have these shapes, and return the results."""
        results = [self.add_value(shape) for shape in shapes]
        node = Node(primitive, params, operands, results, equation)
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(results, node))
        return results

    @cached_property
    def users(self) -> dict[int, list[Node]]:
        """The nodes that take each value, in order. Ask only once the graph is whole."""
        users: dict[int, list[Node]] = {}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users.setdefault(operand, []).append(node)
        return users

    def ancestors(self, values: Iterable[int], is_known: Callable[[int], bool] = lambda _: False) -> list[Node]:
        """The nodes that must run to give these values, in order."""
        found: set[Node] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            node = self.makers.get(value)
            if node is not None and node not in found and not is_known(value):
                found.add(node)
                waiting += node.operands
        return sorted(found, key=lambda node: node.results[0])

    def origin(self, value: int) -> int:
        """The value before the rearrangements that made this one."""
        while (node := self.makers.get(value)) and node.kind is Kind.REARRANGEMENT:
            value = node.operands[0]
        return value
