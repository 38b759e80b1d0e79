"""Running parts of the graph with the weights that have been chosen so far."""

import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from fluximport.dataflow.execution import as_working
from fluximport.dataflow.graph import Node
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import inside
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Read, Recipe
from fluximport.discovery.weights import ModelWeight, ModelWeights
from fluximport.parity.recording import Array
from fluximport.rules.model import Slot

Values = MutableMapping[int, Any]
_ELEMENTS_PER_UNIT = 10_000
_MOST_BYTES = 128 << 20


class Evaluator:
    """`work` grows with what was computed, in units of about one small operation. It is what bounds a search."""

    def __init__(
        self, graph: UnrolledGraph, weights: ModelWeights, inventory: Inventory, own: Callable[[Slot], Any]
    ) -> None:
        self.graph, self.weights, self.inventory = graph, weights, inventory
        self.recipes: dict[ModelWeight, Recipe] = {}
        self.work = 0.0
        self._own = own
        self._owned: dict[Slot, Array] = {}
        self._made: dict[ModelWeight, tuple[Recipe, Array]] = {}

    def make(self, weight: ModelWeight, recipe: Recipe, read: Read | None = None) -> Array:
        self.work += 3 + weight.size / _ELEMENTS_PER_UNIT
        if recipe.source is None:
            if weight.slot not in self._owned:
                self._owned[weight.slot] = as_working(self._own(weight.slot))
            return inside(self._owned[weight.slot], weight.box)
        return recipe.make(weight.shape, read or self.inventory.read)

    def array(self, weight: ModelWeight) -> Array:
        recipe = self.recipes[weight]
        if weight not in self._made or self._made[weight][0] is not recipe:
            if sum(array.nbytes for _, array in self._made.values()) > _MOST_BYTES:
                self.forget()
            self._made[weight] = recipe, self.make(weight, recipe)
        return self._made[weight][1]

    def forget(self) -> None:
        self._made.clear()
        self.inventory.forget()

    def get(self, value: int, values: Values, instead: Mapping[ModelWeight, Array] | None = None) -> Any:
        if value in self.graph.constants:
            return self.graph.constants[value]
        if (weight := self.weights.of_view.get(value)) is None:
            return values[value]
        return self.graph.views[value].of(
            instead[weight] if instead and weight in instead else self.array(weight), weight.box
        )

    def run(self, nodes: Iterable[Node], values: Values, instead: Mapping[ModelWeight, Array] | None = None) -> None:
        """Add the nodes' results to `values`. `instead` has other arrays for some weights."""
        shapes = self.graph.shapes
        for node in nodes:
            results = self.graph.run(node, [self.get(operand, values, instead) for operand in node.operands])
            values.update(zip(node.results, results, strict=True))
            size = math.prod(shapes[node.results[0]])
            if node.is_product:
                size += int(math.sqrt(size * math.prod(map(math.prod, (shapes[o] for o in node.operands)))) / 10)
            self.work += 1 + size / _ELEMENTS_PER_UNIT

    def compute(self, wanted: Iterable[int], instead: Mapping[ModelWeight, Array] | None = None) -> dict[int, Any]:
        """These values from the model's input, holding no other for longer than it is needed."""
        wanted = list(wanted)
        nodes = self.graph.ancestors(wanted)
        last_use = {operand: node for node in nodes for operand in node.operands if operand not in wanted}
        values: dict[int, Any] = {}
        for node in nodes:
            self.run([node], values, instead)
            for operand in node.operands:
                if last_use.get(operand) is node:
                    values.pop(operand, None)
        return {value: self.get(value, values, instead) for value in wanted}
