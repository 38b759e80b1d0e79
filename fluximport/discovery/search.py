"""Filling a model's cells in the order of its data flow, one confirmed operand after another."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fluximport.discovery.attempt import Attempt, Progress, Solution
from fluximport.discovery.cells import Cell
from fluximport.discovery.recipes import Recipe
from fluximport.discovery.rivals import Rival, change_under_noise, error_with, is_as_good, is_same_function, rivals_of

# Within this, a value is taken for PyTorch's with a small fault behind it, so that the search can go on.
_NEAR = 0.05
_FARTHEST = 0.2
_MOST_IMPROVEMENTS = 8


@dataclass
class Difference:
    """The first operand, or the output, that no choice of weights makes equal to PyTorch's."""

    goal: Cell | None
    cells: list[Cell]
    """Those between the last values that agreed and this one."""
    recipes: dict[Cell, Recipe]
    """The closest choice, with all that was settled before it."""
    error: float | None = None
    """Set if it is small enough for the search to go on."""
    unfilled: Cell | None = None


@dataclass
class Search:
    progress: Progress
    tolerance: float
    report: Callable[[int], None]
    """Called with the number of cells that are settled."""
    difference: Difference | None = None
    unrefuted: list[Rival] = field(default_factory=list)
    """The rivals that did as well as the solution where they were tried."""
    _history: list[tuple[int, frozenset[str]]] = field(default_factory=list)
    """The cells that were settled, and the modules that were ready, before each solution."""
    error: float = 0.0
    """That of the latest match."""

    def run(self) -> dict[Cell, Recipe]:
        progress, cells = self.progress, self.progress.evaluator.cells
        goals = [(cell, cells.masks[cell.product.operand]) for cell in cells.all if cell.product]
        while progress.settled != (1 << len(cells.all)) - 1:
            goal = next((cell for cell, behind in goals if behind & ~progress.settled), None)
            if (solution := self._solve(goal)) is None:
                break
            self._settle(solution)
            self.report(progress.settled.bit_count())
        progress.values.clear()
        progress.evaluator.forget()
        progress.evaluator.recipes = progress.settled_recipes()
        return progress.evaluator.recipes

    def _solve(self, goal: Cell | None) -> Solution | None:
        progress = self.progress
        near = min(max(_NEAR, 3 * self.tolerance, 4 * self.error), _FARTHEST)
        if self.difference:
            return self._attempt(goal, near)[1]
        # Rounding errors grow from layer to layer. A fault makes them jump.
        tolerance = max(self.tolerance, min(4 * self.error, 30 * self.tolerance, near / 2))
        # Most goals are met at once, so the ways out come before a long search.
        attempt, solution = self._attempt(goal, tolerance, 0.05)
        if solution:
            return solution
        close = self._attempt(goal, near, 0.02)[1]
        if close and self._is_rounding(close):
            return close
        # A wrong choice is far off, except in attention, whose scores may hardly matter.
        if attempt.ran_out and (close is None or any(step.cell and step.cell.head for step in close.steps)):
            attempt, solution = self._attempt(goal, tolerance)
        for count in (2, 12)[: 1 + (len(self._history) > 2)] if close is None else ():
            solution = solution or self._reopen(goal, tolerance, count)
        if solution:
            return solution
        if goal is None and progress.output_keys:
            # The models may just return their outputs in different orders.
            progress.output_keys = {}
            return self._solve(goal)
        solution = self._attempt(goal, near, 0.25)[1]
        settled = progress.settled_recipes()
        if solution is None:
            tried = attempt.first_try or {}
            unfilled = attempt.unfilled if attempt.first_try is None else None
            self.difference = Difference(goal, list(tried), settled | tried, unfilled=unfilled)
        elif not self._is_rounding(solution):
            tried = {step.cell: progress.evaluator.recipes[step.cell] for step in solution.steps if step.cell}
            self.difference = Difference(solution.goal, list(tried), settled | tried, solution.error)
        return solution

    def _is_rounding(self, solution: Solution) -> bool:
        """Whether these layers magnify the rounding so far into the solution's error, as a sharp softmax can."""
        self._improve(solution)
        noise = max(self.error, self.tolerance / 100)
        return solution.error <= max(self.tolerance, 3 * change_under_noise(noise, solution, self.progress))

    def _attempt(
        self, goal: Cell | None, tolerance: float, effort: float = 1.0, earlier: Mapping[Cell, Recipe] | None = None
    ) -> tuple[Attempt, Solution | None]:
        self._drop_values()
        attempt = Attempt(self.progress, goal, tolerance, effort, earlier or {})
        return attempt, attempt.run()

    def _reopen(self, goal: Cell | None, tolerance: float, count: int) -> Solution | None:
        """Search again with the last few solutions undone, since two parallel branches look alike until they meet."""
        if not self._history:
            return None
        progress = self.progress
        settled, ready = progress.settled, progress.ready
        recipes = progress.settled_recipes()
        progress.settled, progress.ready = self._history[-count:][0]
        if solution := self._attempt(goal, tolerance, 0.2, recipes)[1]:
            del self._history[-count:]
            self.unrefuted = [r for r in self.unrefuted if all(c.bit & progress.settled for c in _cells_of(r))]
            return solution
        self._drop_values()
        progress.settled, progress.ready, progress.evaluator.recipes = settled, ready, recipes
        return None

    def _improve(self, solution: Solution) -> list[Rival]:
        """Move to any rival that does clearly better. Return those that do as well."""
        progress = self.progress
        errors: list[tuple[float, Rival]] = []
        for _ in range(_MOST_IMPROVEMENTS):
            errors = [(error_with(rival, solution, progress), rival) for rival in rivals_of(solution, progress)]
            # A scale or an offset can soften a fault, such as another epsilon, without being right.
            fair = [(e, r) for e, r in errors if r.recipes and not r.is_arithmetic]
            error, best = min(fair, key=lambda pair: pair[0], default=(math.inf, None))
            if best is None or is_as_good(solution.error, error):
                break
            progress.evaluator.recipes.update(best.recipes)
            progress.evaluator.run(solution.nodes, progress.values)
            solution.error = error
        ties = [rival for error, rival in errors if is_as_good(error, solution.error)]
        return [rival for rival in ties if not (rival.may_be_same and is_same_function(rival, solution, progress))]

    def _settle(self, solution: Solution) -> None:
        progress = self.progress
        self.unrefuted += self._improve(solution)
        self.error = solution.error
        self._history.append((progress.settled, progress.ready))
        for step in solution.steps:
            assert step.cell is not None
            recipe = progress.evaluator.recipes[step.cell]
            progress.habits[step.place] = recipe
            progress.settled |= step.cell.bit
        progress.ready = solution.ready
        progress.evaluator.forget()

    def _drop_values(self) -> None:
        """Keep only the values that rest on settled cells, and that something unsettled still takes."""
        progress = self.progress
        masks, users = progress.evaluator.cells.masks, progress.evaluator.graph.users
        for value in list(progress.values):
            takers = users.get(value, ())
            is_needed = any(
                masks[node.results[0]] & ~progress.settled or node.results[0] not in progress.values for node in takers
            )
            if masks[value] & ~progress.settled or not is_needed:
                del progress.values[value]


def _cells_of(rival: Rival) -> list[Cell]:
    return [rival.disturbed] if rival.disturbed else list(rival.recipes)
