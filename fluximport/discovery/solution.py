"""What an attempt returns: the choices that meet its goal, or else the ones that came closest."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from fluximport.dataflow.graph import Node
from fluximport.discovery.evaluation import Trial
from fluximport.discovery.options import Option
from fluximport.discovery.recipes import Recipe
from fluximport.discovery.weights import ModelWeight


@dataclass(frozen=True)
class WeightChoice:
    """The recipe that an attempt chose for one weight."""

    weight: ModelWeight
    recipe: Recipe
    options: Sequence[Option]
    """All that it was chosen from."""
    place: Hashable
    """What the choice has in common with the same choice in another block."""
    repeats_earlier_block: bool


@dataclass(frozen=True)
class GoalMatch:
    """Values of the graph, each paired with the one that PyTorch recorded."""

    values: Sequence[int]
    error_of: Callable[[Trial], float]
    """How far those values are from PyTorch's in a trial that has computed them."""


@dataclass(frozen=True)
class Solution:
    """Choices with which a goal's values equal PyTorch's."""

    choices: Sequence[WeightChoice]
    """The choices that the matched values depend on, and so confirm."""
    nodes: Sequence[Node]
    """The nodes that ran with those choices, in order."""
    trial: Trial
    """Holds the results of those nodes."""
    match: GoalMatch
    reached: frozenset[str]
    """The PyTorch modules whose input some JAX value so far equals."""
    is_at_outputs: bool

    @property
    def error(self) -> float:
        return self.match.error_of(self.trial)

    @property
    def recipes(self) -> dict[ModelWeight, Recipe]:
        return {choice.weight: choice.recipe for choice in self.choices}

    def with_recipes(self, recipes: Mapping[ModelWeight, Recipe]) -> "Solution":
        """The solution with other recipes for some of its weights, and with the values that those give."""
        trial = self.trial.with_recipes(recipes)
        trial.run(self.nodes)
        choices = [replace(choice, recipe=trial.recipes[choice.weight]) for choice in self.choices]
        return replace(self, choices=choices, trial=trial)


@dataclass(frozen=True)
class NoSolution:
    """An attempt that did not meet its goal."""

    ran_out_of_work: bool
    """Whether some choices were left untried for lack of time."""
    closest: Sequence[WeightChoice]
    """The choices that came closest. There are none if some weight had no option at all."""
    next_layers: Sequence[str]
    """The PyTorch layers whose inputs those choices were measured against."""
    unfilled: ModelWeight | None
    """The furthest weight that had no option, if no choices came to the goal."""
