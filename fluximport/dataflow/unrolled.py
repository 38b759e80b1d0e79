"""A model's graph with every loop unrolled, ready to be run with one choice of weights after another.

Two kinds of operation get no node. Whatever depends on no weight, such as a mask or the input itself, is computed at
once and becomes a constant. Whatever only rearranges a weight becomes a `LeafView`. So in `x @ w[2].T` the one node is
the product, of a constant and a view.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from fluximport.dataflow import shards
from fluximport.dataflow.execution import as_working, runner
from fluximport.dataflow.graph import Graph, Node, Program, Shape
from fluximport.dataflow.links import links_of
from fluximport.dataflow.primitives import COPIES, Kind
from fluximport.dataflow.shards import Devices, PerDevice
from fluximport.dataflow.views import LeafView, joined_views
from fluximport.dataflow.walking import Walker, shape_of


class UnrolledGraph(Graph):
    """`leaves` has a constant or a whole `LeafView` for each input of the program.

    Attributes:
        views: The values that are only a rearranged part of a leaf.
        epsilons: The constants that are added just before a square root, by the sum's value. Some sums have no node.
        backward_scans: The numbers of the scans that start at their last entry.
        divided_by: For each leaf and axis that a `shard_map` divides, the axes of the mesh that do, with their sizes.
    """

    def __init__(self, program: Program, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.views: dict[int, LeafView] = {}
        self.epsilons: dict[int, float] = {}
        self.backward_scans: set[int] = set()
        self.divided_by: dict[tuple[int, int], dict[str, int]] = {}
        self._addends: dict[int, float] = {}
        self._runners: dict[int, Callable[..., list[Any]]] = {}
        self.inputs = [self._add_leaf(leaf) for leaf in leaves]
        with np.errstate(all="ignore"):
            results = _Unroller(self, Devices()).walk(program, [(value,) for value in self.inputs])
        self.outputs = [value for (value,) in results]
        self.keep_only(self.outputs)

    def run(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """The node's results for these arrays."""
        if node.equation is None:
            return runner(node)(*operands)
        # All turns of a loop share their equations.
        key = id(node.equation)
        if key not in self._runners:
            self._runners[key] = runner(node)
        return self._runners[key](*operands)

    def runs_backwards(self, view: LeafView, axis: int) -> bool:
        """Whether the scan that a view is an entry of takes this axis of the leaf from its end."""
        is_backward_scan = dict(view.scans).get(axis) in self.backward_scans
        return is_backward_scan != (axis in view.flipped)

    def keep_only(self, outputs: Sequence[int]) -> None:
        """Drop the nodes, views and constants that these values do not need."""
        self.nodes = self.ancestors(outputs)
        vars(self).pop("users", None)  # It is cached.
        live = {*self.users, *outputs}
        self.views = {value: view for value, view in self.views.items() if value in live}
        self.constants = {value: array for value, array in self.constants.items() if value in live}

    def add_constant(self, array: Any, shape: Shape) -> int:
        return super().add_constant(as_working(array), shape)

    def _add_leaf(self, leaf: Any) -> int:
        if not isinstance(leaf, LeafView):
            return self.add_constant(leaf, np.shape(leaf))
        value = self.add_value(leaf.shape)
        self.views[value] = leaf
        return value

    def _append(self, node: Node) -> None:
        """Note the node's results as views or as constants if they are, and else append it."""
        if views := self._views_from(node):
            self.views.update(views)
            return
        self._note_epsilon(node)
        if all(operand in self.constants for operand in node.operands):
            arrays = self.run(node, [self.constants[operand] for operand in node.operands])
            self.constants.update(zip(node.results, map(as_working, arrays), strict=True))
        else:
            super()._append(node)

    def _views_from(self, node: Node) -> dict[int, LeafView]:
        """The view that each result of the node is, or nothing unless all of them are views."""
        if not node.operands or node.operands[0] not in self.views:
            return {}
        if node.kind is Kind.CONCATENATE and all(operand in self.views for operand in node.operands):
            joined = joined_views([self.views[operand] for operand in node.operands], node.params["dimension"])
            return {node.results[0]: joined} if joined else {}
        views = {}
        for link in links_of(self, node):
            view = self.views[link.source].after(link) if link.only_moves else None
            if view is not None and node.primitive == "entry":
                view = view.in_scan(self.views[link.source].leaf_axis(0), node.params["scan"])
            if view is None:
                return {}
            views[link.target] = view
        return views

    def _note_epsilon(self, node: Node) -> None:
        if node.kind is Kind.ADD and (addend := self._smallest_addend(node)) is not None:
            self._addends[node.results[0]] = addend
        elif node.kind is Kind.ROOT and node.operands[0] in self._addends:
            self.epsilons[node.operands[0]] = self._addends[node.operands[0]]


class _Unroller(Walker[PerDevice]):
    """Each variable has one value for each device. Outside a `shard_map` that is a single value."""

    def __init__(self, graph: UnrolledGraph, devices: Devices) -> None:
        self._graph = graph
        self._devices = devices
        self._scans: list[int] = []
        """A number for each `scan` that the walk is inside, which no other scan has."""

    def constant(self, array: Any, shape: Shape) -> PerDevice:
        return (self._graph.add_constant(array, shape),) * self._devices.count

    def known(self, value: PerDevice) -> int | None:
        constant = self._graph.constants.get(value[0]) if len(set(value)) == 1 else None
        # Under `vmap`, the test of a `while` has an entry for each example.
        return None if constant is None or np.ndim(constant) else int(constant)

    def step(self, equation: JaxprEqn, operands: Sequence[PerDevice]) -> Sequence[PerDevice]:
        return super().step(equation, operands) if equation.outvars else []

    def operation(self, equation: JaxprEqn, operands: Sequence[PerDevice]) -> Sequence[PerDevice]:
        name = equation.primitive.name
        if name in COPIES and len(operands) > 1:
            return operands  # One node for all would make each result depend on every operand.
        exchanged = shards.collective(self._graph, self._devices, equation, operands)
        if exchanged is not None:
            return exchanged
        shapes = [shape_of(variable) for variable in equation.outvars]
        return self._on_each_device(name, equation.params, operands, shapes, equation)

    def scan(self, equation: JaxprEqn, operands: Sequence[PerDevice]) -> Sequence[PerDevice] | None:
        self._scans.append(self._graph.add_value(()))
        if equation.params["reverse"]:
            self._graph.backward_scans.add(self._scans[-1])
        results = super().scan(equation, operands)
        self._scans.pop()
        return results

    def entry(self, stack: PerDevice, index: int) -> PerDevice:
        shape = self._graph.shapes[stack[0]][1:]
        return self._on_each_device("entry", {"index": index, "scan": self._scans[-1]}, [stack], [shape])[0]

    def pile(self, entries: Sequence[PerDevice], shape: Shape) -> PerDevice:
        return self._on_each_device("pile", {}, entries, [shape])[0]

    def cond(self, equation: JaxprEqn, operands: Sequence[PerDevice]) -> Sequence[PerDevice]:
        taken = super().cond(equation, operands)
        if taken is not None:
            return taken
        # The choice depends on the weights, so all branches run, and each result is selected.
        outcomes = [self.walk(branch, operands[1:]) for branch in equation.params["branches"]]
        return [
            self._on_each_device("select_n", {}, [operands[0], *options], [shape_of(variable)])[0]
            for variable, *options in zip(equation.outvars, *outcomes, strict=True)
        ]

    def shard_map(self, equation: JaxprEqn, operands: Sequence[PerDevice]) -> Sequence[PerDevice]:
        mapping = shards.ShardMap(self._graph, self._devices, equation)
        for position, operand in enumerate(operands):
            if view := self._graph.views.get(operand[0]):
                for axis, mesh_axes in mapping.dividing_axes(position).items():
                    self._graph.divided_by.update({(view.leaf, factor.axis): mesh_axes for factor in view.axes[axis]})
        results = _Unroller(self._graph, mapping.inner).walk(equation.params["jaxpr"], mapping.shares(operands))
        return mapping.wholes(results)

    def _on_each_device(
        self,
        primitive: str,
        params: Mapping[str, Any],
        operands: Sequence[PerDevice],
        shapes: Sequence[Shape],
        equation: JaxprEqn | None = None,
    ) -> list[PerDevice]:
        """Add an operation for each device. Devices that have the same operands share one."""
        by_device = [tuple(operand[device] for operand in operands) for device in range(self._devices.count)]
        made = {own: self._graph.add_node(primitive, params, own, shapes, equation) for own in dict.fromkeys(by_device)}
        return list(zip(*(made[own] for own in by_device), strict=True))
