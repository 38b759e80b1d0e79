"""Filling a model's weights in the order of its data flow, one goal after another.

A goal is a value that PyTorch recorded too: the operand of a matrix, or the model's output. `relu(x @ a + b) @ c`
takes two steps:

    goal                open weights     met when
    the operand of c    a, b             relu(x @ a + b) equals the input of one of PyTorch's layers
    the output          c                the whole equals PyTorch's output

So each step searches only a few weights, however deep the model is. A step takes a `SearchState` and returns the
next. It makes a quick `attempt` at its goal, and only if that fails does it try, in this order:

1. a longer attempt;
2. undoing the latest solutions, in case one of them was a wrong choice that looked right;
3. a looser tolerance, in case the model has a small fault;
4. improving the closest choices one swap at a time;
5. leaving the weights unmatched, and going on behind them from a value that PyTorch recorded.

The search has no say in the verdict. Its tolerances only decide which rules the checker gets to see.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from fluximport.discovery.alternatives import Alternative
from fluximport.discovery.attempt import attempt
from fluximport.discovery.descent import descend
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.recipes import Recipe
from fluximport.discovery.solution import NoSolution, Solution
from fluximport.discovery.state import MOST_UNDONE, SearchState, UnmatchedWeights, initial_state
from fluximport.discovery.ties import best_solution, recheck_at_outputs
from fluximport.discovery.unmatched import give_up, ways_to_go_on, with_unmatched
from fluximport.discovery.weights import ModelWeight

# The first tolerance is for rounding in float32. With the others the search gets past a small fault, such as another
# GELU, so that the checker has whole rules and can name that fault.
_TOLERANCES = (5e-5, 3e-3, 5e-2)

# The efforts of an attempt, as shares of the full bound on its work.
_LEAST_EFFORT = 0.02
_LOW_EFFORT = 0.05
_MEDIUM_EFFORT = 0.25
_FULL_EFFORT = 1.0


@dataclass(frozen=True)
class SearchResult:
    """The recipes that the values confirm, and what the values leave open."""

    problem: SearchProblem
    recipes: Mapping[ModelWeight, Recipe]
    unmatched: Sequence[UnmatchedWeights]
    ties: Sequence[Alternative]
    """The alternatives that give the model's outputs as well as `recipes` do. Unknown if any weight is unmatched."""
    is_exact: bool
    """Whether every goal was met within rounding."""


def search(problem: SearchProblem, report: Callable[[int], None]) -> SearchResult:
    """Settle every weight. `report` is called after each step with the number of weights that are settled."""
    state = initial_state(problem, _TOLERANCES[0])
    while state.open_weights(problem):
        state = _step(problem, state)
        problem.evaluator.forget()
        report(state.settled.bit_count())
    if state.unmatched:
        return SearchResult(problem, state.recipes, state.unmatched, ties=(), is_exact=False)
    recipes, ties = recheck_at_outputs(problem, state.recipes, state.ties)
    return SearchResult(problem, recipes, (), ties, is_exact=state.tolerance == _TOLERANCES[0])


def _step(problem: SearchProblem, state: SearchState) -> SearchState:
    """Settle the open weights behind the next goal."""
    goal = state.goals(problem)[0]
    quick = attempt(problem, state, goal, _LOW_EFFORT)
    if isinstance(quick, Solution):
        return _accept(problem, state, quick)

    # What failed in one block will fail in the next, so it gets no long search again.
    if any(_place_of(unmatched.goal) == _place_of(goal) for unmatched in state.unmatched):
        return _last_resort(problem, state, goal, _LEAST_EFFORT)
    return (
        _search_harder(problem, state, goal, quick)
        or _loosen_tolerance(problem, state, goal)
        or _last_resort(problem, state, goal, _MEDIUM_EFFORT)
    )


def _accept(problem: SearchProblem, state: SearchState, solution: Solution) -> SearchState:
    """Settle the solution's weights, once it has been compared with its alternatives."""
    best, ties = best_solution(solution)
    return state.with_solution(problem, best, ties)


def _search_harder(problem: SearchProblem, state: SearchState, goal: Goal, quick: NoSolution) -> SearchState | None:
    """The state after meeting the goal within the tolerance, or None if the remedies that suit the case do not."""
    near = attempt(problem, replace(state, tolerance=_TOLERANCES[-1]), goal, _LEAST_EFFORT)
    if isinstance(near, NoSolution):
        # Nothing comes near, so either the right choice was not tried, or an earlier one was wrong.
        return _search_longer(problem, state, goal, quick) or _undo_and_retry(problem, state, goal)
    if any(weight.head for weight in near.recipes):
        # Attention's scores may hardly matter, so wrong queries or keys can come near.
        return _search_longer(problem, state, goal, quick)
    # Any other wrong choice is far off. So these are right, and the model has a small fault that no search can mend.
    return None


def _search_longer(problem: SearchProblem, state: SearchState, goal: Goal, quick: NoSolution) -> SearchState | None:
    """Attempt the goal with full effort, unless the quick attempt has tried every choice already."""
    if not quick.ran_out_of_work:
        return None
    outcome = attempt(problem, state, goal, _FULL_EFFORT)
    return _accept(problem, state, outcome) if isinstance(outcome, Solution) else None


def _undo_and_retry(problem: SearchProblem, state: SearchState, goal: Goal) -> SearchState | None:
    """Search again with the last few solutions undone, since two parallel branches look alike until they meet."""
    if not state.history:
        return None
    for count in sorted({min(2, len(state.history)), min(MOST_UNDONE, len(state.history))}):
        earlier = state.undone(count)
        outcome = attempt(problem, earlier, goal, _MEDIUM_EFFORT, undone=state.recipes)
        if isinstance(outcome, Solution):
            return _accept(problem, earlier, outcome)
    return None


def _loosen_tolerance(problem: SearchProblem, state: SearchState, goal: Goal) -> SearchState | None:
    """Meet the goal with the least tolerance that does. It stays, since all later values inherit the error."""
    for tolerance in _TOLERANCES:
        if tolerance > state.tolerance:
            looser = replace(state, tolerance=tolerance)
            outcome = attempt(problem, looser, goal, _MEDIUM_EFFORT)
            if isinstance(outcome, Solution):
                return _accept(problem, looser, outcome)
    return None


def _last_resort(problem: SearchProblem, state: SearchState, goal: Goal, effort: float) -> SearchState:
    """Meet the goal with any recorded value, or by descent. Failing that, go on behind its unmatched weights."""
    failure = attempt(problem, state, goal, effort, is_last_resort=True)
    if isinstance(failure, Solution):
        return _accept(problem, state, failure)
    if solution := descend(problem, state, goal, failure):
        return _accept(problem, state, solution)

    # A recorded value is the right one to go on from if the goal after it can be met.
    for skipped, resumed in ways_to_go_on(problem, state, failure):
        outcome = attempt(problem, resumed, resumed.goals(problem)[0], _LEAST_EFFORT, is_last_resort=True)
        if isinstance(outcome, Solution):
            return _accept(problem, with_unmatched(problem, resumed, goal, skipped, failure), outcome)
    return give_up(problem, state, goal, failure)


def _place_of(goal: Goal) -> Hashable:
    return None if goal is None else goal.place
