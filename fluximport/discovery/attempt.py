"""One bounded, backtracking search for the recipes that meet one goal.

Say that the goal is the operand of attention's output projection, and that `q`, `k` and `v` are open. Each has
options, and each option has a cost that says how unlikely it is. The attempt goes depth first, in rounds:

    allowance 0    q = q_proj, k = k_proj, v = v_proj, all in their plainest layouts       the operand differs
    allowance 1    q = q_proj with its rotary pairs interleaved, the rest plain            the operand differs
                   the same, and k = k_proj interleaved too                                the operand matches

Interleaving `k` was free, because a path pays for each assumption only once. What an earlier block used at the same
place is free too, so the later blocks of a model are met in the first round.

PyTorch records no operand for a matrix that is applied inside a larger module. So where a goal is not met, its own
matrix is filled as well, and the next goal may confirm both.
"""

import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fluximport.discovery import goals
from fluximport.discovery.axis_orders import Assumptions
from fluximport.discovery.evaluation import Trial
from fluximport.discovery.levels import Level, Levels
from fluximport.discovery.options import Option
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.recipes import Piece, Recipe, Source, names_in
from fluximport.discovery.rows import RowMatch
from fluximport.discovery.solution import GoalMatch, NoSolution, Solution, WeightChoice
from fluximport.discovery.sources import Situation
from fluximport.discovery.state import SearchState
from fluximport.discovery.weights import ModelWeight, mask_of

_MOST_COST = 7
# An option of this cost or more is unlikely: its tensor or its layout goes against the evidence so far.
_UNLIKELY = 2

# The bounds on an attempt, in the units of `Trial.work`. At full effort, the rounds after the first may take
# `_LEAST_WORK`, or the work of the first round times `_MOST_FIRST_ROUNDS` if that is more.
_LEAST_WORK = 160_000
_MOST_FIRST_ROUNDS = 60
_MOST_WORK_OF_FIRST_ROUND = 20 * _LEAST_WORK
_MOST_WORK_PAST_A_MISMATCH = 10_000

# A less likely choice counts as the closest only if it is closer by this factor.
_CLEARLY_CLOSER = 0.7


def attempt(
    problem: SearchProblem,
    state: SearchState,
    goal: Goal,
    effort: float,
    *,
    is_last_resort: bool = False,
    undone: Mapping[ModelWeight, Recipe] | None = None,
) -> Solution | NoSolution:
    """Look for recipes for the open weights behind a goal, with which its values equal PyTorch's.

    Args:
        effort: The share of the full bound on the work.
        is_last_resort: Whether any recorded value meets the goal, even the input of a module whose tensors do not fit
            the goal's matrix. Such an attempt also measures which choices came closest.
        undone: The recipes of weights that were settled and are open again. They are tried first.
    """
    return _Backtracking(problem, state, goal, is_last_resort, undone or {}).run(effort)


@dataclass(frozen=True)
class _Path:
    """The way from the root of the search tree to one of its nodes."""

    allowance: int
    """The cost that further choices may have in all."""
    reached: frozenset[str]
    """The PyTorch modules whose input some JAX value on the way equals."""
    choices: tuple[WeightChoice, ...] = ()
    assumptions: Assumptions = frozenset()
    """The assumptions that are paid for."""
    has_passed_a_goal: bool = False

    @property
    def depth(self) -> int:
        return len(self.choices)


class _Backtracking:
    """The working memory of one attempt. It changes nothing that it is given."""

    def __init__(
        self,
        problem: SearchProblem,
        state: SearchState,
        goal: Goal,
        is_last_resort: bool,
        undone: Mapping[ModelWeight, Recipe],
    ) -> None:
        self._problem = problem
        self._state = state
        self._is_last_resort = is_last_resort
        self._undone = undone
        self._levels = Levels(problem, state, goal)
        self._trial = Trial(problem.evaluator, {**state.guesses, **state.recipes}, state.values)

        self._taken: dict[str, list[tuple[Piece, ModelWeight]]] = {}
        for weight, recipe in self._trial.recipes.items():
            self._take(weight, recipe)
        self._options = problem.options.without_used(self._taken)
        self._layers = self._options.matrix_owners()
        self._next_layers = [layer for layer in self._layers if layer not in state.reached]
        self._settled_operands: dict[ModelWeight, dict[str, RowMatch]] = {}

        self._work_limit: float = _MOST_WORK_OF_FIRST_ROUND
        self._work_past_a_mismatch = 0.0
        self._needs_more_allowance = False
        self._closest: tuple[WeightChoice, ...] | None = None
        self._least_distance = math.inf
        self._unfilled: ModelWeight | None = None

    def run(self, effort: float) -> Solution | NoSolution:
        for allowance in range(_MOST_COST + 1):
            self._needs_more_allowance = False
            if solution := self._search_round(allowance):
                return solution
            if self._is_out_of_work or not self._needs_more_allowance:
                break
            if allowance == 0:
                first_round = self._trial.work
                self._work_limit = first_round + effort * max(_LEAST_WORK, _MOST_FIRST_ROUNDS * first_round)
        return NoSolution(self._is_out_of_work, self._closest or (), self._next_layers, self._unfilled)

    @property
    def _is_out_of_work(self) -> bool:
        return self._trial.work > self._work_limit

    def _search_round(self, allowance: int) -> Solution | None:
        """Visit every path that this allowance covers, depth first."""
        # For each depth, the paths that are still to visit. A goal may lie behind more weights than Python can recurse.
        stack = [iter([_Path(allowance, self._state.reached)])]
        while stack and not self._is_out_of_work:
            path = next(stack[-1], None)
            if path is None:
                stack.pop()
                continue
            outcome = self._visit(path)
            if isinstance(outcome, Solution):
                return outcome
            stack.append(outcome)
        return None

    def _visit(self, path: _Path) -> Solution | Iterator[_Path]:
        """Run the nodes at the end of a path. Return the solution if a goal is met there, and else the paths below."""
        level = self._levels.at(path.depth)
        path = self._run_level(level, path)
        if level.is_goal and not path.has_passed_a_goal:
            self._note_if_closest(level.weight, path)
        if level.weight is None:
            return self._solution_at_outputs(path) or iter(())

        matches = self._match_operand(level.weight)
        situation = Situation(self._taken, self._trial.recipes, path.reached, matches, path.allowance)
        options = self._options.of(level.weight, situation)
        self._trial.work += len(options)
        if level.is_goal and (solution := self._solution_at_operand(level.weight, options, matches, path)):
            return solution
        if not options and self._closest is None:
            self._unfilled = level.weight
        return self._enter_each(level, options, path)

    def _run_level(self, level: Level, path: _Path) -> _Path:
        """Run the level's nodes, and add to the path the modules that were given one of their results."""
        self._trial.run(level.nodes)
        self._trial.work += 10 + len(level.nodes)
        reached = goals.modules_reached_by(self._problem, self._trial, level.nodes, self._state.tolerance)
        return replace(path, reached=path.reached | reached) if reached else path

    def _enter_each(self, level: Level, options: Sequence[Option], path: _Path) -> Iterator[_Path]:
        """Yield each longer path while its last choice is in place in the trial."""
        for longer in self._longer_paths(level, options, path):
            choice, work_before = longer.choices[-1], self._trial.work
            ignores_a_mismatch = _ignores_a_mismatch(level, options, cost=path.allowance - longer.allowance)
            if ignores_a_mismatch and self._work_past_a_mismatch > _MOST_WORK_PAST_A_MISMATCH:
                break
            self._trial.fill(choice.weight, choice.recipe)
            self._take(choice.weight, choice.recipe)
            yield longer
            self._release(choice.recipe)
            if ignores_a_mismatch:
                self._work_past_a_mismatch += self._trial.work - work_before

    def _longer_paths(self, level: Level, options: Sequence[Option], path: _Path) -> Iterator[_Path]:
        """The path with each choice for the level's weight that its allowance covers, the likeliest first."""
        weight = level.weight
        assert weight is not None
        is_undone = weight in self._undone

        def longer(recipe: Recipe, cost: int, assumptions: Assumptions, repeats_earlier_block: bool) -> _Path:
            choice = WeightChoice(weight, recipe, options, level.place, repeats_earlier_block)
            return _Path(
                allowance=path.allowance - cost,
                reached=self._reached_with(choice, path.reached),
                choices=(*path.choices, choice),
                assumptions=path.assumptions | assumptions,
                has_passed_a_goal=path.has_passed_a_goal or level.is_goal,
            )

        precedent = self._undone[weight] if is_undone else self._state.by_place.get(level.place)
        first = _recipe_like(precedent, options, needs_same_source=is_undone)
        if first is not None:
            yield longer(first, 0, frozenset(), repeats_earlier_block=not is_undone)

        # A recipe that was confirmed once is changed only at a cost.
        least_cost = 1 if is_undone and first is not None else 0
        for option in options:
            for assumptions, layout in option.variants:
                cost = max(option.cost + len(assumptions - path.assumptions), least_cost)
                if cost > path.allowance:
                    self._needs_more_allowance = True
                elif (recipe := Recipe(option.source, layout, option.follows)) != first:
                    yield longer(recipe, cost, assumptions, repeats_earlier_block=False)

    def _reached_with(self, choice: WeightChoice, reached: frozenset[str]) -> frozenset[str]:
        """The reached modules, and the module of the chosen tensor if that is a vector.

        A tensor of an unreached module has a cost. Were each of a batch norm's four vectors to pay it, no allowance
        would cover the norm. So only the first does, and its module then counts as reached.
        """
        if not choice.weight.is_vector:
            return reached
        owners = {self._problem.inventory.tensors[name].owner for name in names_in(choice.recipe.source)}
        return reached if owners <= reached else reached | owners

    def _take(self, weight: ModelWeight, recipe: Recipe) -> None:
        if recipe.source is not None:
            for piece in recipe.source.pieces():
                self._taken.setdefault(piece.name, []).append((piece, weight))

    def _release(self, recipe: Recipe) -> None:
        """Undo the latest `_take`."""
        if recipe.source is not None:
            for piece in recipe.source.pieces():
                self._taken[piece.name].pop()

    def _match_operand(self, weight: ModelWeight) -> dict[str, RowMatch]:
        """The modules whose input is the value that this matrix is applied to."""
        if weight.product is None:
            return {}
        if weight in self._settled_operands:
            return self._settled_operands[weight]
        operand = self._trial.value(weight.product.operand)
        self._trial.work += 5 + len(self._layers) / 2 + operand.size / 2000
        matches = self._problem.activations.match_operand(operand, weight.product, self._layers, self._state.tolerance)
        if not self._problem.weights.depends_on(weight.product.operand, ~self._state.settled):
            self._settled_operands[weight] = matches
        return matches

    def _solution_at_operand(
        self, goal: ModelWeight, options: Sequence[Option], matches: Mapping[str, RowMatch], path: _Path
    ) -> Solution | None:
        """The goal is met if its operand is the input of a module that has a tensor for the goal's matrix."""
        assert goal.product is not None
        candidates = [option.match for option in options if option.match]
        if self._is_last_resort:
            candidates += matches.values()
        if not candidates or not self._scales_are_confirmed(path):
            return None
        best = min(candidates, key=lambda match: match.error)
        # `concat(a, b)` with the weights of `a` and `b` swapped also matches, once its features are put in another
        # order. So a match that needs a listed order of features counts as unlikely, and waits for a later round.
        if best.segments and path.allowance < _UNLIKELY:
            self._needs_more_allowance = True
            return None
        return self._solution(goals.match_at_operand(goal.product, best), path)

    def _solution_at_outputs(self, path: _Path) -> Solution | None:
        problem, trial, tolerance = self._problem, self._trial, self._state.tolerance
        trial.work += sum(20 + trial.value(value).size / 500 for value in problem.outputs.values)
        if not self._scales_are_confirmed(path):
            return None
        match = goals.match_at_outputs(problem, trial, tolerance)
        if match is None and self._is_last_resort:
            unconfirmed = mask_of(choice.weight for choice in path.choices)
            nodes = self._levels.nodes_down_to(path.depth)
            match = goals.match_at_last_layers(problem, trial, nodes, unconfirmed, tolerance)
        return self._solution(match, path) if match else None

    def _scales_are_confirmed(self, path: _Path) -> bool:
        return goals.scales_are_confirmed(self._problem, self._trial, path.choices, self._state.tolerance)

    def _solution(self, match: GoalMatch, path: _Path) -> Solution:
        """The part of the path that the match confirms. A choice that it does not depend on stays open."""
        weights = self._problem.weights
        confirmed = weights.behind(match.values)
        still_open = ~(confirmed | self._state.settled)
        choices = [choice for choice in path.choices if choice.weight.bit & confirmed]
        nodes = self._levels.nodes_down_to(path.depth)
        nodes = [node for node in nodes if not weights.depends_on(node.results[0], still_open)]
        is_at_outputs = self._levels.at(path.depth).weight is None
        return Solution(choices, nodes, self._trial, match, path.reached, is_at_outputs)

    def _note_if_closest(self, goal: Goal, path: _Path) -> None:
        """Keep the first path that comes to the goal or, as a last resort, the one that comes closest to meeting it."""
        distance = math.inf
        if self._is_last_resort and not any(map(_may_soften_a_fault, path.choices)):
            distance = goals.distance_to_goal(self._problem, self._trial, goal, self._next_layers)
        if self._closest is None or distance < _CLEARLY_CLOSER * self._least_distance:
            self._closest, self._least_distance = path.choices, distance


def _ignores_a_mismatch(level: Level, options: Sequence[Option], cost: int) -> bool:
    """Whether a choice of this cost goes on below a goal although PyTorch recorded another operand for it.

    An option costs nothing if its layer's input equals the operand, or was not recorded. So if every option has a
    cost, the operand differs from the recorded inputs, and a choice above is most likely wrong. Going on from there
    seldom helps, and gets only a small share of the work.
    """
    return level.is_goal and cost >= _UNLIKELY and all(option.cost for option in options)


def _may_soften_a_fault(choice: WeightChoice) -> bool:
    """Outside attention, a scale or an offset that brings a goal closer may only hide the fault that is to be named."""
    layout = choice.recipe.layout
    return bool(layout.scale or layout.offset) and not choice.weight.head


def _recipe_like(precedent: Recipe | None, options: Sequence[Option], *, needs_same_source: bool) -> Recipe | None:
    """The first likely option that can take the precedent's layout, and has its source or that of another block."""
    if precedent is None:
        return None
    likely = [option for option in options if option.cost < _UNLIKELY]
    if any(option.match for option in options):
        likely = [option for option in likely if option.match]
    for option in likely:
        if needs_same_source:
            is_alike = option.source == precedent.source
        else:
            is_alike = _without_numbers(option.source) == _without_numbers(precedent.source)
        if is_alike and any(layout == precedent.layout for _, layout in option.variants):
            return Recipe(option.source, precedent.layout, option.follows)
    return None


def _without_numbers(source: Source | None) -> Hashable:
    """What a source has in common with its counterpart in another block."""
    if source is None:
        return None
    return tuple((re.sub(r"\d+", "", piece.name), piece.treatment) for piece in source.pieces())
