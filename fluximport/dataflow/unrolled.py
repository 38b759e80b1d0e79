"""A model's graph with every loop unrolled, ready to be run with one choice of weights after another.

Two kinds of operation get no node. Whatever depends on no weight, such as a mask or the input itself, is computed at
once and becomes a constant. Whatever only rearranges a weight becomes a `View` of its leaf. So in `x @ w[2].T` the one
node is the product, of a constant and a view.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from fluximport.dataflow.execution import as_working, runner
from fluximport.dataflow.graph import Graph, Node, Shape
from fluximport.dataflow.inlining import Program, inline
from fluximport.dataflow.primitives import KINDS, Kind
from fluximport.dataflow.views import View, joined_views


class UnrolledGraph(Graph):
    """`leaves` has a constant or a whole `View` for each input of the program."""

    def __init__(self, program: Program, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.views: dict[int, View] = {}
        self.epsilons: dict[int, float] = {}
        """The constants that are added just before a square root, by the sum's value. Some sums have no node."""
        self._addends: dict[int, float] = {}
        self._runners: dict[int, Callable[..., list[Any]]] = {}
        self.inputs = [
            self._add_view(leaf) if isinstance(leaf, View) else self.add_constant(leaf, np.shape(leaf))
            for leaf in leaves
        ]
        with np.errstate(all="ignore"):
            inline(program, self, unrolls=True)
        self.keep_only(self.outputs)

    def run(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """The node's results for these arrays."""
        if node.equation is None:
            return runner(node.primitive, node.params, None)(*operands)
        # All turns of a loop share their equations.
        key = id(node.equation)
        if key not in self._runners:
            self._runners[key] = runner(node.primitive, node.params, node.equation)
        return self._runners[key](*operands)

    def add_constant(self, array: Any, shape: Shape) -> int:
        return super().add_constant(as_working(array), shape)

    def add_node(
        self,
        primitive: str,
        params: Mapping[str, Any],
        operands: Sequence[int],
        shapes: Sequence[Shape],
        equation: JaxprEqn | None = None,
    ) -> list[int]:
        if operands and operands[0] in self.views:
            views = self._rearranged(primitive, params, operands, shapes)
            if None not in views:
                return [self._add_view(view) for view in views if view]
        if all(operand in self.constants for operand in operands):
            node = Node(primitive, params, operands, (), equation)
            arrays = self.run(node, [self.constants[operand] for operand in operands])
            results = [self.add_constant(array, shape) for array, shape in zip(arrays, shapes, strict=True)]
        else:
            results = super().add_node(primitive, params, operands, shapes, equation)
        self._note_epsilon(KINDS.get(primitive), operands, results[0])
        return results

    def _add_view(self, view: View) -> int:
        value = self.add_value(view.shape)
        self.views[value] = view
        return value

    def _rearranged(
        self, primitive: str, params: Mapping[str, Any], operands: Sequence[int], shapes: Sequence[Shape]
    ) -> list[View | None]:
        """The results of an operation whose first operand is a view. None stands for one that is no view."""
        view, others = self.views[operands[0]], operands[1:]
        if primitive == "split":
            starts = itertools.accumulate(params["sizes"], initial=0)
            return [
                view.cut([start if axis == params["axis"] else 0 for axis in range(len(shape))], shape)
                for start, shape in zip(starts, shapes, strict=False)
            ]
        if primitive == "entry":
            return [view.step_of_scan(params["index"], params["loop"])]
        if primitive == "dynamic_slice" and all(other in self.constants for other in others):
            corner = np.clip([self.constants[other] for other in others], 0, np.subtract(view.shape, shapes[0]))
            return [view.cut(corner.tolist(), shapes[0])]
        if primitive == "concatenate" and all(other in self.views for other in others):
            return [joined_views([self.views[operand] for operand in operands], params["dimension"])]
        if others or len(shapes) > 1:
            return [None]
        return [view.after(primitive, params, shapes[0])]

    def _note_epsilon(self, kind: Kind | None, operands: Sequence[int], result: int) -> None:
        if kind is Kind.ADD:
            numbers = [self.constants[x] for x in operands if x in self.constants and np.size(self.constants[x]) == 1]
            if numbers and numbers[0].dtype.kind == "f":
                # With one token, a constant variance is a single number too.
                self._addends[result] = float(f"{min(float(number.flat[0]) for number in numbers):.3g}")
        elif kind is Kind.ROOT and operands[0] in self._addends:
            self.epsilons[operands[0]] = self._addends[operands[0]]

    def keep_only(self, outputs: Sequence[int]) -> None:
        """Drop the nodes, views and constants that these values do not need."""
        self.nodes = self.ancestors(outputs)
        vars(self).pop("users", None)  # It is cached.
        live = {*self.users, *outputs}
        self.views = {value: view for value, view in self.views.items() if value in live}
        self.constants = {value: array for value, array in self.constants.items() if value in live}
