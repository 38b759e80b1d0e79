"""Running parts of the model's graph with a choice of recipes for its weights."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fluximport.dataflow.execution import as_working
from fluximport.dataflow.graph import Node
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import inside
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Read, Recipe
from fluximport.discovery.weights import ModelWeight, ModelWeights
from fluximport.parity.recording import Array
from fluximport.rules.model import Slot

# One unit of work is about the time of one NumPy call, or of a pass over this many elements.
_ELEMENTS_PER_UNIT = 10_000
_MOST_CACHED_BYTES = 128 << 20


class Evaluator:
    """Makes the array of a weight from a recipe.

    Args:
        own_values: Gives a leaf's values where no recipe does: those of the user's rules, or else the initial ones.
    """

    def __init__(
        self, graph: UnrolledGraph, weights: ModelWeights, inventory: Inventory, own_values: Callable[[Slot], Any]
    ) -> None:
        self.graph = graph
        self.weights = weights
        self.inventory = inventory
        self._own_values = own_values
        self._own_leaves: dict[Slot, Array] = {}
        self._cache: dict[ModelWeight, tuple[Recipe, Array]] = {}

    def make(self, weight: ModelWeight, recipe: Recipe, read: Read | None = None) -> Array:
        """The weight's array. `read` gives other values for the checkpoint's tensors."""
        if recipe.source is not None:
            return recipe.make(weight.shape, read or self.inventory.read)
        if weight.slot not in self._own_leaves:
            self._own_leaves[weight.slot] = as_working(self._own_values(weight.slot))
        return inside(self._own_leaves[weight.slot], weight.box)

    def cached(self, weight: ModelWeight, recipe: Recipe) -> Array:
        """The same as `make`, but the latest array of each weight is kept while there is room."""
        if weight not in self._cache or self._cache[weight][0] is not recipe:
            if sum(array.nbytes for _, array in self._cache.values()) > _MOST_CACHED_BYTES:
                self.forget()
            self._cache[weight] = recipe, self.make(weight, recipe)
        return self._cache[weight][1]

    def forget(self) -> None:
        """Free the arrays that were made and the tensors that were read."""
        self._cache.clear()
        self.inventory.forget()


class Trial:
    """The graph's values under one choice of recipes, as far as they have been computed.

    A trial copies the mappings that it is given, so it never changes the state that it starts from.

    Attributes:
        recipes: The recipe of each weight that is filled. A weight without one counts as zeros.
        values: The results of the nodes that have run, by number.
        work: How much has been computed. The search is bounded by this count and not by a clock, so that it gives
            the same result on every machine.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        recipes: Mapping[ModelWeight, Recipe],
        values: Mapping[int, Any],
        arrays: Mapping[ModelWeight, Array] | None = None,
    ) -> None:
        self.evaluator = evaluator
        self.recipes = dict(recipes)
        self.values = dict(values)
        self.work = 0.0
        self._arrays = arrays or {}

    def with_arrays(self, arrays: Mapping[ModelWeight, Array]) -> "Trial":
        """A copy in which some weights hold these arrays. The values that depend on them must be run again."""
        return Trial(self.evaluator, self.recipes, self.values, arrays)

    def with_recipes(self, recipes: Mapping[ModelWeight, Recipe]) -> "Trial":
        """A copy in which some weights have these recipes. The values that depend on them must be run again."""
        return Trial(self.evaluator, {**self.recipes, **recipes}, self.values)

    def fill(self, weight: ModelWeight, recipe: Recipe) -> None:
        self.recipes[weight] = recipe
        self.work += 3 + weight.size / _ELEMENTS_PER_UNIT

    def array(self, weight: ModelWeight) -> Array:
        if weight in self._arrays:
            return self._arrays[weight]
        if weight in self.recipes:
            return self.evaluator.cached(weight, self.recipes[weight])
        return np.zeros(weight.shape, np.float32 if weight.is_float else weight.slot.dtype)

    def value(self, number: int) -> Any:
        """A constant, a view of a weight, or the result of a node that has run."""
        graph = self.evaluator.graph
        if number in graph.constants:
            return graph.constants[number]
        if number in graph.views:
            weight = self.evaluator.weights.of_view[number]
            return graph.views[number].of(self.array(weight), weight.box)
        return self.values[number]

    def run(self, nodes: Iterable[Node]) -> None:
        """Add the results of these nodes to `values`."""
        graph = self.evaluator.graph
        for node in nodes:
            results = graph.run(node, [self.value(operand) for operand in node.operands])
            self.values.update(zip(node.results, results, strict=True))
            self.work += _work_of(node, graph)

    def run_from_input(self, wanted: Iterable[int]) -> None:
        """Compute these values from the model's input, and hold no other for longer than it is needed."""
        kept = set(wanted)
        nodes = self.evaluator.graph.ancestors(kept)
        last_user = {operand: node for node in nodes for operand in node.operands}
        for node in nodes:
            self.run([node])
            for operand in node.operands:
                if last_user[operand] is node and operand not in kept:
                    self.values.pop(operand, None)


def _work_of(node: Node, graph: UnrolledGraph) -> float:
    elements: float = math.prod(graph.shapes[node.results[0]])
    if node.is_product:
        # For [m, k] @ [k, n], the root of the three sizes' product is m * k * n. BLAS does ten of those per element.
        left, right = (math.prod(graph.shapes[operand]) for operand in node.operands)
        elements += math.sqrt(elements * left * right) / 10
    return 1 + elements / _ELEMENTS_PER_UNIT
