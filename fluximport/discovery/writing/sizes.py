"""Naming the sizes that no leaf's shape gives, so that an import reads them from the model's data flow.

A flat kernel with rotary pairs needs half the size of a head. Its rule says `h=HEAD / 2`, where the file begins with

    HEAD = fx.size("head", default=8, shapes={"layers.0.q.weight": (32, 32), "layers.0.k.weight": (16, 32)})
"""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from fluximport.dataflow.graph import Shape
from fluximport.dataflow.parts import FeatureParts
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.rules.calls import Expression
from fluximport.rules.model import Model
from fluximport.rules.sizes import ModelSize

Size = int | Expression
"""A size as a rule holds it: a number, or an expression such as `HEAD / 2`."""


class SizeNames:
    """Hands out expressions for sizes. `variables` collects those that the rule file must define."""

    def __init__(
        self,
        recipes: Mapping[ModelWeight, Recipe],
        inventory: Inventory,
        model: Model,
        graph: UnrolledGraph,
        *,
        is_on: bool,
    ) -> None:
        """Unless `is_on`, every size stays a number."""
        self.variables: dict[str, ModelSize] = {}
        self._recipes, self._inventory, self._model, self._graph = recipes, inventory, model, graph
        self._is_on = is_on
        self._parts: dict[ModelWeight, FeatureParts] = {}

    def parts_of(self, weight: ModelWeight) -> FeatureParts:
        """How the model divides the features that this weight makes."""
        if weight not in self._parts:
            self._parts[weight] = FeatureParts(self._graph, weight.node)
        return self._parts[weight]

    def is_head_size(self, number: int) -> bool:
        """Whether `HEAD` can stand for this number, as it can where all the model's heads have that one size."""
        flow = self._model.flow
        return self._is_on and number > 0 and flow is not None and flow.head_sizes == {number}

    def head_taken_by(self, weight: ModelWeight) -> int:
        """The size of the heads, if the weight takes a product of activations, as attention's last does. Else 0."""
        maker = self._graph.makers.get(self._graph.origin(weight.product.operand)) if weight.product else None
        if maker is None or not maker.is_product or not self._graph.views.keys().isdisjoint(maker.operands):
            return 0
        return self._largest_head

    def is_given_unit_axis(self, weight: ModelWeight) -> bool:
        """Whether the model reshapes the leaf to have an axis of length 1, which the leaf itself does not show."""
        return any(() in self._graph.views[view].axes for _, view in weight.uses)

    def is_flipped(self, weight: ModelWeight) -> bool:
        """Whether the model reverses an axis of the leaf before it uses it."""
        return any(self._graph.views[view].flipped for _, view in weight.uses)

    def mesh_axes_along(self, weight: ModelWeight, axis: int) -> dict[str, int]:
        """The axes of the mesh, with their sizes, whose devices each compute with their own share of this axis."""
        view = self._graph.views[weight.uses[0][1]]
        mesh_axes = self._graph.divided_by.get((view.leaf, axis), {})
        # A leaf that is gathered before its use is whole again.
        return mesh_axes if math.prod(mesh_axes.values()) * len(view.box[axis]) == weight.shape[axis] else {}

    def in_heads(self, number: int, head: int) -> Size:
        """The number as a multiple or a fraction of `HEAD` if it can be one, and otherwise as it is."""
        if not self.is_head_size(head):
            return number
        if number == head:
            return Expression("HEAD", self._head(head))
        if number % head == 0:
            return Expression(f"{number // head} * HEAD", number // head * self._head(head))
        if head % number == 0:
            return Expression(f"HEAD / {head // number}", self._head(head) / (head // number))
        return number

    def head_to_the(self, power: float, head: int) -> Expression:
        if self.is_head_size(head):
            return Expression(f"HEAD ** {power}", self._head(head) ** power)
        return Expression(f"{head} ** {power}", head**power)

    def channels_at(self, weight: ModelWeight) -> int | None:
        """The number of channels in the flattened feature maps that the weight meets, if they all have the same."""
        if not self._is_on or not self._has_convolutions or self._model.flow is None:
            return None
        counts = self._model.flow.flattened_channels(weight.slot)
        return counts.pop() if len(counts) == 1 else None

    def channels(self, count: int) -> Expression:
        """The variable for the maps that have this many channels."""
        earlier = {name: value.default for name, value in self.variables.items() if value.name == "channels"}
        name = next((name for name, default in earlier.items() if default == count), None)
        if name is None:
            name = f"CHANNELS_{len(earlier) + 1}" if earlier else "CHANNELS"
            weights = [weight for weight in self._recipes if self.channels_at(weight) == count]
            self.variables[name] = ModelSize("channels", count, self._shapes_of(weights))
        return Expression(name, self.variables[name])

    def _head(self, head: int) -> ModelSize:
        if "HEAD" not in self.variables:
            weights = [weight for weight in self._recipes if weight.head and weight.product]
            self.variables["HEAD"] = ModelSize("head", head, self._shapes_of(weights))
        return self.variables["HEAD"]

    def _shapes_of(self, weights: Iterable[ModelWeight]) -> tuple[tuple[str, Shape], ...]:
        """The shapes of the checkpoint's tensors behind these weights. The first block stands for the others."""
        firsts: dict[str, tuple[str, Shape]] = {}
        for weight in weights:
            for name in names_in(self._recipes[weight].source):
                for stored, shape in stored_shapes(name, self._inventory).items():
                    firsts.setdefault(re.sub(r"\d+", "", stored), (stored, shape))
        return tuple(firsts.values())

    @cached_property
    def _largest_head(self) -> int:
        return max(weight.head for weight in self._recipes)

    @cached_property
    def _has_convolutions(self) -> bool:
        return any(weight.product and weight.product.window for weight in self._recipes)


def stored_shapes(name: str, inventory: Inventory) -> dict[str, Shape]:
    """The checkpoint's own tensors behind a name, which an edit or a merge may have made, with their shapes."""
    tensor = inventory.tensors[name]
    if name in inventory.given.made:
        pending, shapes = [inventory.given.made[name]], {}
        for value in pending:
            pending += value.inputs
            if not value.inputs:
                shapes[value.entries()[0]] = value.shape
        return shapes
    if tensor.parts:
        return {stored: shape for part in tensor.parts for stored, shape in stored_shapes(part, inventory).items()}
    return {tensor.original if tensor.is_alias else name: tuple(tensor.data.shape)}
