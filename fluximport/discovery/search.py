"""Filling a model's weights in the order of its data flow, one confirmed operand after another.

For `relu(x @ a + b) @ c`, the first goal is `c`, the first matrix whose operand rests on unfilled weights. An `Attempt`
tries tensors and layouts for `a` and `b`, until `relu(x @ a + b)` equals the input of one of PyTorch's layers. Those
two are then settled. The last goal is the model's output, which settles `c`.

A goal that no choice meets leaves `UnmatchedWeights`, and the search goes on behind it from PyTorch's recorded values.
The search has no say in the verdict, so its tolerances only decide which rules the checker gets to see.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from fluximport.discovery.alternatives import Alternative, alternatives_of, error_with, is_as_good, is_same_function
from fluximport.discovery.attempt import Attempt, Settings, Solution
from fluximport.discovery.progress import Progress
from fluximport.discovery.recipes import Recipe
from fluximport.discovery.unmatched import UnmatchedWeights, cut_before, stand_ins
from fluximport.discovery.weights import ModelWeight

# The first is for rounding in float32. With the others the search gets past a small fault, such as another GELU, so
# that the checker has whole rules and can name that fault.
_TOLERANCES = (5e-5, 3e-3, 5e-2)
# Shares of the full effort of an attempt.
_GLANCE, _QUICK, _FAIR = 0.02, 0.05, 0.25
# How many of the latest solutions are undone, at first and at last, where a goal cannot be met.
_REOPENED = (2, 12)
_MOST_IMPROVEMENTS = 8
_MOST_GOALS_IN_A_GAP = 3


@dataclass
class Search:
    progress: Progress
    report: Callable[[int], None]
    """Called with the number of weights that are settled."""
    tolerance: float = _TOLERANCES[0]
    gaps: list[UnmatchedWeights] = field(default_factory=list)
    unrefuted: list[Alternative] = field(default_factory=list)
    """The alternatives that did as well as the solution where they were tried."""
    _history: list[tuple[int, frozenset[str]]] = field(default_factory=list)
    """The weights that were settled, and the modules that were ready, before each solution."""
    _failed: set[Hashable] = field(default_factory=set)
    """The goals that could not be met, without the numbers of their blocks."""

    @property
    def is_exact(self) -> bool:
        """Whether every goal was met within rounding."""
        return not self.gaps and self.tolerance == _TOLERANCES[0]

    def run(self) -> None:
        """Leave the confirmed recipes in the evaluator."""
        progress = self.progress
        while progress.unsettled():
            goal = progress.next_goal()
            attempt, solution = self._solve(goal)
            if solution is None:
                solution = self._go_past(goal, attempt)
            if solution is not None:
                self._settle(solution)
            self.report(progress.settled.bit_count())
        progress.values.clear()
        progress.evaluator.forget()
        progress.evaluator.recipes = progress.settled_recipes()

    def _solve(self, goal: ModelWeight | None) -> tuple[Attempt, Solution | None]:
        """The best solution for a goal or, where there is none, the attempt that came closest."""
        first, solution = self._attempt(goal, Settings(self.tolerance, _QUICK))
        if solution:
            return first, solution
        # What failed in one block will fail in the next, so it gets no long search again.
        if _place_of(goal) in self._failed:
            return self._attempt(goal, Settings(self.tolerance, _GLANCE, is_last_resort=True))

        # A wrong choice is far off, except in attention, whose scores may hardly matter. So outside attention, a
        # close solution points to a fault in the model, which no longer search would mend.
        close = self._attempt(goal, Settings(_TOLERANCES[-1], _GLANCE))[1]
        if first.ran_out and (close is None or any(weight.head for weight in close.weights)):
            solution = self._attempt(goal, Settings(self.tolerance))[1]
        if solution is None and close is None:
            solution = self._reopen(goal)
        for tolerance in _TOLERANCES[_TOLERANCES.index(self.tolerance) + 1 :]:
            if solution is None:
                solution = self._attempt(goal, Settings(tolerance, _FAIR))[1]
                self.tolerance = tolerance if solution else self.tolerance
        if solution is None:
            return self._attempt(goal, Settings(self.tolerance, _FAIR, is_last_resort=True))
        return first, solution

    def _attempt(
        self, goal: ModelWeight | None, settings: Settings, earlier: Mapping[ModelWeight, Recipe] | None = None
    ) -> tuple[Attempt, Solution | None]:
        self.progress.drop_spent_values()
        attempt = Attempt(self.progress, goal, settings, earlier or {})
        return attempt, attempt.run()

    def _reopen(self, goal: ModelWeight | None) -> Solution | None:
        """Search again with the last few solutions undone, since two parallel branches look alike until they meet."""
        progress = self.progress
        settled, ready, recipes = progress.settled, progress.ready, progress.settled_recipes()
        for count in sorted({min(count, len(self._history)) for count in _REOPENED} - {0}):
            progress.settled, progress.ready = self._history[-count]
            if solution := self._attempt(goal, Settings(self.tolerance, _FAIR), recipes)[1]:
                del self._history[-count:]
                self.unrefuted = [
                    r for r in self.unrefuted if all(weight.bit & progress.settled for weight in r.weights)
                ]
                return solution
            progress.drop_spent_values()
            progress.settled, progress.ready, progress.evaluator.recipes = settled, ready, dict(recipes)
        return None

    def _go_past(self, goal: ModelWeight | None, failed: Attempt) -> Solution | None:
        """Leave a gap, with one of PyTorch's values for what its weights would give. Return the solution behind it."""
        progress = self.progress
        self._failed.add(_place_of(goal))
        self._history.clear()
        guesses = {step.weight: recipe for step, recipe in failed.closest or () if step.weight}
        progress.habits.update({step.place: recipe for step, recipe in failed.closest or ()})
        settled, ready = progress.settled, progress.ready
        for end in progress.goals()[:_MOST_GOALS_IN_A_GAP]:
            cut = cut_before(end, progress)
            if cut is None:
                continue
            weights = progress.unsettled(behind=cut)
            for array in stand_ins(cut, progress):
                progress.give_up(weights)
                progress.stand_in(cut, array, self.tolerance)
                following = progress.next_goal()
                if solution := self._attempt(following, Settings(self.tolerance, _GLANCE, is_last_resort=True))[1]:
                    self.gaps.append(UnmatchedWeights(goal, weights, guesses, failed.unfilled))
                    progress.reserve({weight: guesses[weight] for weight in weights if weight in guesses})
                    return solution
                progress.take_back(cut, weights)
                progress.settled, progress.ready = settled, ready
        behind = goal.product.operand if goal and goal.product else None
        self.gaps.append(UnmatchedWeights(goal, progress.unsettled(behind), guesses, failed.unfilled))
        progress.give_up(progress.unsettled())
        return None

    def _settle(self, solution: Solution) -> None:
        progress = self.progress
        self.unrefuted += self._improve(solution)
        self._history.append((progress.settled, progress.ready))
        for step in solution.steps:
            assert step.weight is not None
            progress.habits[step.place] = progress.evaluator.recipes[step.weight]
            progress.settled |= step.weight.bit
        if solution.goal is None:
            # What is left reaches the outputs only through a gap, so no value can place it.
            progress.give_up(progress.unsettled())
        progress.ready = solution.ready
        progress.evaluator.forget()

    def _improve(self, solution: Solution) -> list[Alternative]:
        """Move to any alternative that does clearly better. Return those that do as well."""
        progress = self.progress
        errors: list[tuple[float, Alternative]] = []
        for _ in range(_MOST_IMPROVEMENTS):
            errors = [
                (error_with(alternative, solution, progress), alternative)
                for alternative in alternatives_of(solution, progress)
            ]
            # A scale or an offset can soften a fault, such as another epsilon, without being right.
            fair = [
                (error, alternative)
                for error, alternative in errors
                if alternative.recipes and not alternative.is_arithmetic
            ]
            error, best = min(fair, key=lambda pair: pair[0], default=(math.inf, None))
            if best is None or is_as_good(solution.error, error):
                break
            progress.evaluator.recipes.update(best.recipes)
            progress.evaluator.run(solution.nodes, progress.values)
            solution.error = error
        ties = [alternative for error, alternative in errors if is_as_good(error, solution.error)]
        return [
            alternative
            for alternative in ties
            if not (alternative.may_be_same and is_same_function(alternative, solution, progress))
        ]


def _place_of(goal: ModelWeight | None) -> Hashable:
    return goal and goal.place
