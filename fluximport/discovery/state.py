"""All that the search knows between two goals. A state is never changed: each step returns the next one."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fluximport.dataflow.graph import Node
from fluximport.discovery.alternatives import Alternative
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.recipes import Recipe
from fluximport.discovery.solution import Solution
from fluximport.discovery.weights import ModelWeight, WeightMask, mask_of
from fluximport.verification.limits import LIMIT

MOST_UNDONE = 12
"""How many of the latest solutions can be undone."""


@dataclass(frozen=True)
class UnmatchedWeights:
    """Weights for which no choice makes the operand of `goal`, or the model's output, equal to PyTorch's."""

    goal: Goal
    weights: Sequence[ModelWeight]
    guesses: Mapping[ModelWeight, Recipe]
    """The recipes that came closest, if there was one for every weight."""
    unfilled: ModelWeight | None
    """Otherwise, the weight that no tensor fits."""


@dataclass(frozen=True)
class SearchState:
    """A weight is open until it is settled, either with a confirmed recipe or as unmatched."""

    tolerance: float
    """The relative error up to which two values count as equal."""
    reached: frozenset[str]
    """The PyTorch modules whose input some JAX value so far equals. Their tensors are tried first."""
    settled: WeightMask = 0
    recipes: Mapping[ModelWeight, Recipe] = field(default_factory=dict)
    """The confirmed recipes."""
    ties: tuple[Alternative, ...] = ()
    """The alternatives that did as well as the confirmed recipes, at the goal where they were tried."""
    unmatched: tuple[UnmatchedWeights, ...] = ()
    guesses: Mapping[ModelWeight, Recipe] = field(default_factory=dict)
    """What some unmatched weights most likely hold. Later weights leave those tensors alone."""
    by_place: Mapping[Hashable, Recipe] = field(default_factory=dict)
    """The latest recipe at each place in a block, which the next block tries first."""
    values: Mapping[int, Any] = field(default_factory=dict)
    """The values of the graph that depend on no open weight, and that are still needed."""
    finished: frozenset[Node] = frozenset()
    """The nodes that need not run again."""
    history: tuple["SearchState", ...] = ()
    """The state before each of the latest solutions, each without a history of its own."""

    def open_weights(self, problem: SearchProblem, behind: Iterable[int] | None = None) -> list[ModelWeight]:
        """The open weights in the order of their use: all of them, or those that the values `behind` depend on."""
        if behind is None:
            return problem.weights.among(~self.settled)
        return problem.weights.among(problem.weights.behind(behind) & ~self.settled)

    def goals(self, problem: SearchProblem) -> list[Goal]:
        """The matrices whose operands depend on open weights, in order, and at last the model's outputs."""
        weights = problem.weights
        matrices = [w for w in weights.all if w.product and weights.depends_on(w.product.operand, ~self.settled)]
        return [*matrices, None]

    def with_solution(self, problem: SearchProblem, solution: Solution, ties: Iterable[Alternative]) -> "SearchState":
        """The state in which the solution's weights are settled."""
        settled = self.settled | mask_of(solution.recipes)
        if solution.is_at_outputs:
            # Any other weight reaches the outputs only through unmatched ones, so no value can place it.
            settled = mask_of(problem.weights.all)
        computed = {result: solution.trial.values[result] for node in solution.nodes for result in node.results}
        finished = self.finished.union(solution.nodes)
        return replace(
            self,
            reached=solution.reached,
            settled=settled,
            recipes={**self.recipes, **solution.recipes},
            ties=(*self.ties, *ties),
            by_place={**self.by_place, **{choice.place: choice.recipe for choice in solution.choices}},
            values=_still_needed(problem, {**self.values, **computed}, finished),
            finished=finished,
            history=(*self.history, replace(self, history=()))[-MOST_UNDONE:],
        )

    def undone(self, count: int) -> "SearchState":
        """The state before the last `count` solutions. The tolerance and what the blocks have in common are kept."""
        earlier = self.history[-count]
        return replace(earlier, history=self.history[:-count], tolerance=self.tolerance, by_place=self.by_place)


def initial_state(problem: SearchProblem, tolerance: float) -> SearchState:
    """Every weight is open. The modules that take the model's input, or no activation at all, are reached."""
    reached = set(problem.activations.modules_without_input)
    # A scan over the input leaves only its slices in the graph, so no constant would equal a recurrent layer's input.
    calls = problem.activations.recording.calls
    reached |= {call.module for call in calls if call.input_reads and not any(call.input_reads)}
    for constant in problem.graph.constants.values():
        reached |= problem.activations.modules_given(constant, LIMIT)
    return SearchState(tolerance, frozenset(reached))


def _still_needed(problem: SearchProblem, values: Mapping[int, Any], finished: frozenset[Node]) -> dict[int, Any]:
    """The outputs among these values, and the operands of nodes that have yet to run."""
    users, outputs = problem.graph.users, set(problem.outputs.values)
    return {
        value: array
        for value, array in values.items()
        if value in outputs or not finished.issuperset(users.get(value, ()))
    }
