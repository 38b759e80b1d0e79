"""A JAX program as one flat list of operations, with no call, loop or branch left in it.

`relu(x @ w)` has these nodes, where the numbers stand for values:

    inputs 0 (x) and 1 (w), constant 3 (zero)
    dot_general(0, 1) -> 2
    max(2, 3) -> 4

Four operations are not JAX's own. `entry` takes one turn's entry of an array that a loop runs over, and `pile` stacks
what the turns gave. `join` stands for any one of its operands, and `resize` for one device's share of an array.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from fluximport.dataflow.primitives import INPUT_NAME, KINDS, Kind

Program = ClosedJaxpr
"""What `jax.make_jaxpr` gives. Other packages only hand it on."""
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
    callers: Sequence[JaxprEqn] = ()
    """The calls and loops around it, outermost first. Only an `Evaluation` notes them."""

    @cached_property
    def kind(self) -> Kind:
        return KINDS.get(self.primitive, Kind.OTHER)

    @cached_property
    def is_product(self) -> bool:
        """Whether the node is a plain matrix product or a convolution."""
        return self.kind in (Kind.MATMUL, Kind.CONVOLUTION)

    @property
    def is_example(self) -> bool:
        """Whether the node gives one of the model's example arrays, as `uses.as_input` marks them."""
        return self.primitive == "name" and self.params["name"] == INPUT_NAME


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
        self.mesh_axes: set[tuple[str, int]] = set()
        """In an outline, the name and the size of each axis of the mesh of any `shard_map`."""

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
        self._append(Node(primitive, params, operands, results, equation))
        return results

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.results, node))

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

    def descendants(self, values: Iterable[int]) -> set[int]:
        """These values, and all that depend on any of them."""
        found = set(values)
        for node in self.nodes:
            if not found.isdisjoint(node.operands):
                found.update(node.results)
        return found

    def origin(self, value: int) -> int:
        """The value before the rearrangements that made this one."""
        while (node := self.makers.get(value)) and node.kind is Kind.REARRANGEMENT:
            value = node.operands[0]
        return value

    def number(self, value: int) -> float | None:
        """The real number that a value is, or that it repeats, if that is a constant."""
        origin = self.origin(value)
        constant = self.constants.get(origin)
        if constant is None or math.prod(self.shapes[origin]) != 1 or isinstance(constant, jax.core.Tracer):
            return None
        dtype = getattr(constant, "dtype", np.dtype(float))
        is_real = isinstance(dtype, np.dtype) and dtype.kind != "c"
        return float(np.asarray(constant).item()) if is_real else None

    def epsilon_before(self, node: Node) -> float | None:
        """The number that is added just before a node, if the node is a square root."""
        addition = self.makers.get(self.origin(node.operands[0])) if node.kind is Kind.ROOT else None
        if addition is None or addition.kind is not Kind.ADD:
            return None
        return self._smallest_addend(addition)

    def _smallest_addend(self, addition: Node) -> float | None:
        # With one token, a constant variance is a single number too.
        numbers = [number for number in map(self.number, addition.operands) if number is not None]
        return float(f"{min(numbers):.3g}") if numbers else None
