"""The outline of a program: a graph with one turn of each loop, every branch, and one device of each `shard_map`.

An outline cannot be run, but it shows where axes go, and it is cheap for a model of any size.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from fluximport.dataflow.graph import Graph, Program, Shape
from fluximport.dataflow.primitives import COPIES
from fluximport.dataflow.walking import Walker, jaxpr_of, scan_operands, shape_of, while_operands


def outline(program: Program) -> Graph:
    graph = Graph()
    graph.inputs = [graph.add_value(shape_of(variable)) for variable in program.jaxpr.invars]
    graph.outputs = _Outliner(graph).walk(program, graph.inputs)
    return graph


class _Outliner(Walker[int]):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def constant(self, array: Any, shape: Shape) -> int:
        return self._graph.add_constant(array, shape)

    def operation(self, equation: JaxprEqn, operands: Sequence[int]) -> Sequence[int]:
        name = equation.primitive.name
        if not equation.outvars:
            return []
        if name in COPIES and len(operands) > 1:
            return operands  # One node for all would make each result depend on every operand.
        shapes = [shape_of(variable) for variable in equation.outvars]
        return self._graph.add_node(name, equation.params, operands, shapes, equation)

    def entry(self, stack: int, index: int) -> int:
        return self._graph.add_node("entry", {"index": index}, [stack], [self._graph.shapes[stack][1:]])[0]

    def pile(self, entries: Sequence[int], shape: Shape) -> int:
        return self._graph.add_node("pile", {}, entries, [shape])[0]

    def turns(self, length: int) -> range:
        return range(1)

    def scan(self, equation: JaxprEqn, operands: Sequence[int]) -> Sequence[int]:
        results = super().scan(equation, operands)
        assert results is not None
        first_carry = scan_operands(equation.params, operands).carry
        carried = len(first_carry)
        # One turn's carry is the next one's, so it has the same order going in and coming out.
        return [*self._joined([results[:carried], first_carry]), *results[carried:]]

    def while_loop(self, equation: JaxprEqn, operands: Sequence[int]) -> Sequence[int]:
        _, for_body, carry = while_operands(equation.params, operands)
        return self._joined([self.walk(equation.params["body_jaxpr"], [*for_body, *carry]), carry])

    def cond(self, equation: JaxprEqn, operands: Sequence[int]) -> Sequence[int]:
        return self._joined([self.walk(branch, operands[1:]) for branch in equation.params["branches"]])

    def shard_map(self, equation: JaxprEqn, operands: Sequence[int]) -> Sequence[int]:
        body = equation.params["jaxpr"]
        self._graph.mesh_axes.update(equation.params["mesh"].shape.items())
        shares = self._resized(operands, jaxpr_of(body).invars)
        return self._resized(self.walk(body, shares), equation.outvars)

    def _joined(self, outcomes: Sequence[Sequence[int]]) -> list[int]:
        """For each result, a value that stands for that result of any of the outcomes."""
        return [
            self._graph.add_node("join", {}, options, [self._graph.shapes[options[0]]])[0]
            for options in zip(*outcomes, strict=True)
        ]

    def _resized(self, values: Sequence[int], variables: Sequence[Any]) -> list[int]:
        """The values with the shapes of these variables."""
        results = []
        for value, variable in zip(values, variables, strict=True):
            if self._graph.shapes[value] != shape_of(variable):
                (value,) = self._graph.add_node("resize", {}, [value], [shape_of(variable)])
            results.append(value)
        return results
