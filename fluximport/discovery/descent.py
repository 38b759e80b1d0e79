"""Meeting a goal by one small improvement after another, where too many choices are wrong at once for an attempt.

Seven equal parts have 5,040 orders, and an attempt reaches only those within a few swaps of the first. But in
`sum(c[i] * tanh(x @ part[i]))`, each part that moves to its own place brings the sum closer. So taking the best swap,
again and again, leads to the right order.
"""

from dataclasses import replace

from fluximport.discovery import goals
from fluximport.discovery.evaluation import Trial
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.solution import GoalMatch, NoSolution, Solution
from fluximport.discovery.state import SearchState
from fluximport.discovery.ties import best_recipes, errors_of_alternatives

_MOST_MOVES = 24
# A move must take the error down to this share of what it was, so that a model with a fault ends the descent soon.
_PROGRESS = 0.98


def descend(problem: SearchProblem, state: SearchState, goal: Goal, failure: NoSolution) -> Solution | None:
    """From the closest choices of an attempt that failed, move to the best alternative until the goal is met."""
    if not failure.closest:
        return None
    candidate = _as_candidate(problem, state, goal, failure)
    for _ in range(_MOST_MOVES):
        recipes, error = best_recipes(errors_of_alternatives(candidate))
        if not error < _PROGRESS * candidate.error:
            return None
        candidate = candidate.with_recipes(recipes)
        if error <= state.tolerance:
            return _confirmed(problem, state, candidate)
    return None


def _as_candidate(problem: SearchProblem, state: SearchState, goal: Goal, failure: NoSolution) -> Solution:
    """The closest choices in the form of a solution, whose error is the distance to the goal."""
    closest = {choice.weight: choice.recipe for choice in failure.closest}
    trial = Trial(problem.evaluator, {**state.guesses, **state.recipes, **closest}, state.values)
    nodes = problem.graph.ancestors(problem.values_of(goal), state.values.__contains__)
    trial.run(nodes)

    def distance(trial: Trial) -> float:
        return goals.distance_to_goal(problem, trial, goal, failure.next_layers)

    match = GoalMatch(problem.values_of(goal), distance)
    return Solution(failure.closest, nodes, trial, match, state.reached, is_at_outputs=goal is None)


def _confirmed(problem: SearchProblem, state: SearchState, solution: Solution) -> Solution | None:
    """The solution with the modules that it reaches, if it passes the test of scales that an attempt makes."""
    if not goals.scales_are_confirmed(problem, solution.trial, solution.choices, state.tolerance):
        return None
    reached = goals.modules_reached_by(problem, solution.trial, solution.nodes, state.tolerance)
    return replace(solution, reached=solution.reached | reached)
