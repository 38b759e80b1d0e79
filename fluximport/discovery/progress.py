"""The state of a search between two attempts."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fluximport.discovery.activations import RecordedActivations
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.options import Options
from fluximport.discovery.outputs import Outputs
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import Array


@dataclass
class Progress:
    evaluator: Evaluator
    options: Options
    activations: RecordedActivations
    outputs: Outputs
    ready: frozenset[str]
    """The PyTorch modules that have an input which some JAX value so far equals."""
    settled: int = 0
    """The bits of the weights that the search is done with."""
    given_up: int = 0
    """The bits of those among them that have no recipe."""
    guesses: dict[ModelWeight, Recipe] = field(default_factory=dict)
    """What those weights most likely stand for, which later weights therefore leave alone."""
    values: dict[int, Any] = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)
    """The values that are PyTorch's own, since they rest on weights with no recipe."""
    habits: dict[Hashable, Recipe] = field(default_factory=dict)
    """What filled a weight at the same place in an earlier block."""

    def settled_recipes(self) -> dict[ModelWeight, Recipe]:
        weights = self.evaluator.weights.among(self.settled & ~self.given_up)
        return {weight: self.evaluator.recipes[weight] for weight in weights}

    def unsettled(self, behind: int | None = None) -> list[ModelWeight]:
        """The open weights, or those of them that a value depends on."""
        weights = self.evaluator.weights
        return weights.among(~self.settled if behind is None else weights.masks[behind] & ~self.settled)

    def goals(self) -> list[ModelWeight]:
        """The matrices whose operands rest on open weights, in order."""
        weights = self.evaluator.weights
        return [
            weight for weight in weights.all if weight.product and weights.masks[weight.product.operand] & ~self.settled
        ]

    def next_goal(self) -> ModelWeight | None:
        """The first of the `goals`. None stands for the model's outputs."""
        return next(iter(self.goals()), None)

    def give_up(self, weights: Iterable[ModelWeight]) -> None:
        bits = sum(weight.bit for weight in weights)
        self.settled |= bits
        self.given_up |= bits

    def reserve(self, guesses: Mapping[ModelWeight, Recipe]) -> None:
        """Keep the tensors of these guesses from later weights, unless PyTorch has yet to reach them."""
        tensors = self.evaluator.inventory.tensors
        for weight, recipe in guesses.items():
            if all(tensors[name].owner in self.ready for name in names_in(recipe.source)):
                self.guesses[weight] = recipe

    def stand_in(self, value: int, array: Array, tolerance: float) -> None:
        self.values[value] = array
        self.recorded.add(value)
        self.ready |= self.activations.takers_of(array, tolerance)

    def take_back(self, value: int, weights: Iterable[ModelWeight]) -> None:
        """Undo `give_up` and `stand_in`."""
        bits = sum(weight.bit for weight in weights)
        self.settled &= ~bits
        self.given_up &= ~bits
        self.recorded.remove(value)
        self.drop_spent_values()

    def drop_spent_values(self) -> None:
        """Keep only the values that rest on settled weights, and that something unsettled still takes."""
        masks, users = self.evaluator.weights.masks, self.evaluator.graph.users
        for value in self.values.keys() - self.recorded:
            results = [node.results[0] for node in users.get(value, ())]
            is_needed = any(masks[result] & ~self.settled or result not in self.values for result in results)
            if masks[value] & ~self.settled or not is_needed:
                del self.values[value]
