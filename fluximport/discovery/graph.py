"""A model's program as one flat list of operations, with its calls inlined and its scans unrolled.

Whatever depends on no weight is computed at once. Whatever only rearranges a weight becomes a `View`.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from fluximport.dataflow.scans import scan_counts
from fluximport.discovery.primitives import as_working, runner
from fluximport.discovery.views import COPIES, Shape, View
from fluximport.tensors import is_floating

PRODUCTS = ("dot_general", "conv_general_dilated")
REARRANGEMENTS = COPIES | {"reshape", "transpose", "squeeze", "broadcast_in_dim"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}


@dataclass(eq=False)
class Node:
    """One operation. Values go by number, and a node's results have higher numbers than its operands."""

    primitive: str
    operands: Sequence[int]
    results: Sequence[int]
    run: Callable[..., list[Any]]
    params: Mapping[str, Any] = field(default_factory=dict)


class Graph:
    """`leaves` has a constant or a whole `View` for each input of the program."""

    def __init__(self, program: ClosedJaxpr, leaves: Sequence[Any]) -> None:
        self.shapes: list[Shape] = []
        self.constants: dict[int, Any] = {}
        self.views: dict[int, View] = {}
        self.nodes: list[Node] = []
        self.dtypes: set[np.dtype[Any]] = set()
        """The floating types that the model computes in."""
        self.epsilons: dict[int, float] = {}
        """The constants that are added just before a square root, by the sum's value. Some sums have no node."""
        self._addends: dict[int, float] = {}
        self._scans = itertools.count()
        self._runners: dict[int, Callable[..., list[Any]]] = {}
        inputs = [self._view(leaf) if isinstance(leaf, View) else self._constant(leaf) for leaf in leaves]
        with np.errstate(all="ignore"):
            self.outputs = self._inline(program, inputs)
        self.makers = {result: node for node in self.nodes for result in node.results}
        self.nodes = self.ancestors(self.outputs)
        self.users: dict[int, list[Node]] = {}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                self.users.setdefault(operand, []).append(node)
        live = {*self.users, *self.outputs}
        self.views = {value: view for value, view in self.views.items() if value in live}
        self.constants = {value: array for value, array in self.constants.items() if value in live}

    def ancestors(self, values: Iterable[int], is_known: Callable[[int], bool] = lambda _: False) -> list[Node]:
        """The nodes that must run to give these values, in order."""
        found: set[Node] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if (node := self.makers.get(value)) and node not in found and not is_known(value):
                found.add(node)
                waiting += node.operands
        return sorted(found, key=lambda node: node.results[0])

    def origin(self, value: int) -> int:
        """The value before the rearrangements that made this one."""
        while (node := self.makers.get(value)) and node.primitive in REARRANGEMENTS:
            value = node.operands[0]
        return value

    def _value(self, shape: Sequence[int]) -> int:
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def _constant(self, array: Any) -> int:
        value = self._value(np.shape(array))
        self.constants[value] = as_working(array)
        return value

    def _view(self, view: View) -> int:
        value = self._value(view.shape)
        self.views[value] = view
        return value

    def _node(
        self,
        primitive: str,
        operands: Sequence[int],
        shapes: Sequence[Shape],
        run: Callable[..., list[Any]],
        params: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if all(operand in self.constants for operand in operands):
            return [self._constant(array) for array in run(*(self.constants[operand] for operand in operands))]
        results = [self._value(shape) for shape in shapes]
        self.nodes.append(Node(primitive, operands, results, run, params or {}))
        return results

    def _inline(self, program: ClosedJaxpr | Jaxpr, inputs: Sequence[int]) -> list[int]:
        jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._constant, constants), *inputs], strict=True))

        def read(var: Any) -> int:
            aval = var.aval
            return self._constant(np.asarray(var.val, aval.dtype)) if isinstance(var, Literal) else values[var]

        for equation in jaxpr.eqns:
            if equation.outvars:
                results = self._equation(equation, [read(var) for var in equation.invars])
                values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, operands: list[int]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        shapes: list[Shape] = [getattr(var.aval, "shape", ()) for var in equation.outvars]
        if name in _CALLS:
            return self._inline(params.get("jaxpr") or params.get("call_jaxpr") or params["fun_jaxpr"], operands)
        if name == "scan" and params["length"]:
            return self._scan(params, operands, shapes)
        if name == "cond":
            return self._cond(params["branches"], operands, shapes)
        dtype = getattr(equation.outvars[0].aval, "dtype", None)
        if isinstance(dtype, np.dtype) and is_floating(dtype):
            self.dtypes.add(dtype)
        if operands and operands[0] in self.views and (views := self._rearranged(name, params, operands, shapes)):
            return [self._view(view) for view in views]
        if id(equation) not in self._runners:
            self._runners[id(equation)] = runner(equation)
        results = self._node(name, operands, shapes, self._runners[id(equation)], params)
        self._note_epsilon(name, operands, results[0])
        return results

    def _note_epsilon(self, name: str, operands: Sequence[int], result: int) -> None:
        if name == "add":
            numbers = [self.constants[x] for x in operands if x in self.constants and np.size(self.constants[x]) == 1]
            if numbers and numbers[0].dtype.kind == "f":
                # With one token, a constant variance is a single number too.
                self._addends[result] = float(f"{min(float(number.flat[0]) for number in numbers):.3g}")
        elif name in ("rsqrt", "sqrt", "pow") and operands[0] in self._addends:
            self.epsilons[operands[0]] = self._addends[operands[0]]

    def _rearranged(self, name: str, params: Mapping[str, Any], operands: list[int], shapes: list[Shape]) -> list[View]:
        view, others = self.views[operands[0]], operands[1:]
        views: list[View | None] = []
        if name == "split":
            for start, shape in zip(itertools.accumulate([0, *params["sizes"]]), shapes, strict=False):
                views.append(view.cut([start * (axis == params["axis"]) for axis in range(len(shape))], shape))
        elif name == "dynamic_slice" and all(other in self.constants for other in others):
            starts = np.clip([self.constants[other] for other in others], 0, np.subtract(view.shape, shapes[0]))
            views.append(view.cut(starts.tolist(), shapes[0]))
        elif not others:
            views.append(view.after(name, params, shapes[0]))
        return [] if None in views else [view for view in views if view]

    def _scan(self, params: Mapping[str, Any], operands: list[int], shapes: list[Shape]) -> list[int]:
        fixed, carried = scan_counts(params)
        carry, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
        scan = next(self._scans)
        steps = {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            entries = [self._entry(value, index, scan) for value in scanned]
            results = self._inline(params["jaxpr"], [*operands[:fixed], *carry, *entries])
            carry, steps[index] = results[:carried], results[carried:]
        columns = zip(*(steps[index] for index in sorted(steps)), strict=True)
        return carry + [
            self._node("stack", column, [shape], lambda *arrays: [np.stack(arrays)])[0]
            for column, shape in zip(columns, shapes[carried:], strict=True)
        ]

    def _entry(self, value: int, index: int, scan: int) -> int:
        if value in self.views and (view := self.views[value].step_of_scan(index, scan)):
            return self._view(view)
        return self._node("index", [value], [self.shapes[value][1:]], lambda array: [array[index, ...]])[0]

    def _cond(self, branches: Sequence[ClosedJaxpr], operands: list[int], shapes: list[Shape]) -> list[int]:
        which, *inputs = operands
        if which in self.constants:
            return self._inline(branches[int(self.constants[which])], inputs)
        columns = zip(*(self._inline(branch, inputs) for branch in branches), strict=True)
        return [
            self._node("cond", [which, *column], [shape], lambda index, *cases: [cases[int(index)]])[0]
            for column, shape in zip(columns, shapes, strict=True)
        ]
