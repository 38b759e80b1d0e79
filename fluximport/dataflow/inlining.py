"""Flattening a jaxpr into a `Graph`: entering each call, loop, branch and `shard_map`.

There are two depths. An outline has one turn of each loop and one device of each `shard_map`, so it is cheap for a
model of any size, and shows where axes go. An unrolled graph has every turn and every device, and can be run.
A primitive that is not known here becomes one node, whatever it holds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from fluximport.dataflow import shards
from fluximport.dataflow.graph import Graph, Shape
from fluximport.dataflow.scans import scan_counts
from fluximport.dataflow.shards import Devices, PerDevice

Program = ClosedJaxpr | Jaxpr
# A `while` that runs longer than this stays one node.
_MOST_UNROLLED_TURNS = 1024


def outline(program: Program) -> Graph:
    """The graph of a program, with one turn of each loop and every branch."""
    graph = Graph()
    graph.inputs = [graph.add_value(_shape(variable)) for variable in _jaxpr(program).invars]
    inline(program, graph, unrolls=False)
    return graph


def inline(program: Program, graph: Graph, *, unrolls: bool) -> None:
    """Add the program's operations to a graph that has only its inputs so far, and set its outputs."""
    results = _Inliner(graph, Devices(), unrolls).program(program, [(value,) for value in graph.inputs])
    graph.outputs = [value for (value,) in results]


class _Inliner:
    """Each variable has one value for each device. Outside a `shard_map` that is a single value."""

    def __init__(self, graph: Graph, devices: Devices, unrolls: bool) -> None:
        self._graph = graph
        self._devices = devices
        self._unrolls = unrolls

    def program(self, program: Program, operands: Sequence[PerDevice]) -> list[PerDevice]:
        jaxpr = _jaxpr(program)
        values: dict[Any, PerDevice] = dict(zip(jaxpr.invars, operands, strict=True))
        constants = program.consts if isinstance(program, ClosedJaxpr) else [None] * len(jaxpr.constvars)
        for variable, array in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self._constant(array, variable)

        def read(variable: Any) -> PerDevice:
            if isinstance(variable, Literal):
                return self._constant(np.asarray(variable.val, getattr(variable.aval, "dtype", None)), variable)
            return values[variable]

        for equation in jaxpr.eqns:
            if equation.outvars:
                results = self._equation(equation, [read(variable) for variable in equation.invars])
                values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, operands: list[PerDevice]) -> list[PerDevice]:
        name = equation.primitive.name
        results: list[PerDevice] | None = None
        if name == "scan":
            results = self._scan(equation, operands)
        elif name == "while":
            results = self._while(equation, operands)
        elif name == "cond":
            results = self._cond(equation, operands)
        elif name == "shard_map":
            results = self._shard_map(equation, operands)
        elif (called := called_program(equation)) is not None:
            results = self.program(called, operands)
        elif self._unrolls:
            results = shards.collective(self._graph, self._devices, equation, operands)
        if results is None:
            shapes = [_shape(variable) for variable in equation.outvars]
            results = self._node(name, equation.params, operands, shapes, equation)
        return results

    def _constant(self, array: Any, variable: Any) -> PerDevice:
        return (self._graph.add_constant(array, _shape(variable)),) * self._devices.count

    def _node(
        self,
        primitive: str,
        params: dict[str, Any],
        operands: Sequence[PerDevice],
        shapes: Sequence[Shape],
        equation: JaxprEqn | None = None,
    ) -> list[PerDevice]:
        """Add an operation for each device. Devices that have the same operands share one."""
        by_device = [tuple(operand[device] for operand in operands) for device in range(self._devices.count)]
        made = {own: self._graph.add_node(primitive, params, own, shapes, equation) for own in dict.fromkeys(by_device)}
        return list(zip(*(made[own] for own in by_device), strict=True))

    def _known(self, operand: PerDevice) -> int | None:
        """An integer or a flag, if it is a constant that all devices share."""
        if self._unrolls and len(set(operand)) == 1 and operand[0] in self._graph.constants:
            return int(self._graph.constants[operand[0]])
        return None

    def _scan(self, equation: JaxprEqn, operands: list[PerDevice]) -> list[PerDevice] | None:
        params, counts = equation.params, scan_counts(equation.params)
        if not params["length"]:
            return None
        fixed = operands[: counts.constants]
        first_carry = operands[counts.constants : counts.constants + counts.carried]
        scanned = operands[counts.constants + counts.carried :]
        indices = range(params["length"] if self._unrolls else 1)
        loop = len(self._graph.shapes)  # A number that no other loop has.

        carry, stacked = first_carry, {}
        for index in reversed(indices) if params["reverse"] else indices:
            entries = [self._entry(operand, index, loop) for operand in scanned]
            results = self.program(params["jaxpr"], [*fixed, *carry, *entries])
            carry, stacked[index] = results[: counts.carried], results[counts.carried :]
        if not self._unrolls:
            # One turn's carry is the next one's, so it has the same order going in and coming out.
            carry = [self._joined(pair) for pair in zip(carry, first_carry, strict=True)]

        piles: list[PerDevice] = []
        for number, variable in enumerate(equation.outvars[counts.carried :]):
            piles += self._node("pile", {}, [stacked[index][number] for index in indices], [_shape(variable)])
        return carry + piles

    def _entry(self, operand: PerDevice, index: int, loop: int) -> PerDevice:
        shape = self._graph.shapes[operand[0]][1:]
        return self._node("entry", {"index": index, "loop": loop}, [operand], [shape])[0]

    def _joined(self, options: Sequence[PerDevice]) -> PerDevice:
        return self._node("join", {}, options, [self._graph.shapes[options[0][0]]])[0]

    def _while(self, equation: JaxprEqn, operands: list[PerDevice]) -> list[PerDevice] | None:
        params = equation.params
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        for_test, for_body, carry = operands[:body_start], operands[body_start:carry_start], operands[carry_start:]
        if not self._unrolls:
            return self.program(params["body_jaxpr"], [*for_body, *carry])
        for _ in range(_MOST_UNROLLED_TURNS):
            goes_on = self._known(self.program(params["cond_jaxpr"], [*for_test, *carry])[0])
            if goes_on is None:
                break  # The number of turns depends on the weights.
            if not goes_on:
                return carry
            carry = self.program(params["body_jaxpr"], [*for_body, *carry])
        return None

    def _cond(self, equation: JaxprEqn, operands: list[PerDevice]) -> list[PerDevice]:
        branches, (which, *inputs) = equation.params["branches"], operands
        if (index := self._known(which)) is not None:
            return self.program(branches[index], inputs)
        by_result = zip(*(self.program(branch, inputs) for branch in branches), strict=True)
        if not self._unrolls:
            return [self._joined(options) for options in by_result]
        shapes = [_shape(variable) for variable in equation.outvars]
        return [
            self._node("select_n", {}, [which, *options], [shape])[0]
            for options, shape in zip(by_result, shapes, strict=True)
        ]

    def _shard_map(self, equation: JaxprEqn, operands: list[PerDevice]) -> list[PerDevice]:
        body = equation.params["jaxpr"]
        if not self._unrolls:
            inner = [self._resized(*pair) for pair in zip(operands, _jaxpr(body).invars, strict=True)]
            return [self._resized(*pair) for pair in zip(self.program(body, inner), equation.outvars, strict=True)]
        mapping = shards.ShardMap(self._graph, self._devices, equation)
        results = _Inliner(self._graph, mapping.inner, unrolls=True).program(body, mapping.shares(operands))
        return mapping.wholes(results)

    def _resized(self, operand: PerDevice, variable: Any) -> PerDevice:
        if self._graph.shapes[operand[0]] == _shape(variable):
            return operand
        return self._node("resize", {}, [operand], [_shape(variable)])[0]


def _jaxpr(program: Program) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def _shape(variable: Any) -> Shape:
    return tuple(getattr(variable.aval, "shape", ()))


def called_program(equation: JaxprEqn) -> Program | None:
    """The program that the equation merely calls, as `jit`, `remat` and a custom derivative do.

    A call goes by its form, and not by its name: its program takes and gives what the equation does. That leaves out
    the function of a `reduce`, which works on single numbers, and a kernel, which works on references.
    """
    outside = [_shape(variable) for variable in (*equation.invars, *equation.outvars)]
    for key in ("jaxpr", "call_jaxpr", "fun_jaxpr", "call"):
        program = equation.params.get(key)
        if isinstance(program, Jaxpr | ClosedJaxpr):
            jaxpr = _jaxpr(program)
            inside = [_shape(variable) for variable in (*jaxpr.invars, *jaxpr.outvars)]
            if inside == outside and len(jaxpr.invars) == len(equation.invars):
                return program
    return None
