"""Trying a solution's alternatives. One that does better replaces it, and one that does as well is a tie.

A tie at one goal may still be decided later. Two matrices that give the same operand here can give different values
elsewhere, if the model uses them again. So every tie is tried once more at the model's outputs, and only those that
remain are reported as ambiguous.
"""

import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from fluximport.discovery.alternatives import Alternative, Noise, OtherRecipes, alternatives_to
from fluximport.discovery.evaluation import Trial
from fluximport.discovery.problem import SearchProblem
from fluximport.discovery.recipes import Recipe
from fluximport.discovery.solution import Solution
from fluximport.discovery.weights import ModelWeight, mask_of
from fluximport.parity.recording import Array
from fluximport.verification.limits import LIMIT

# Two right choices round differently. So an error counts as worse than another only if it is a quarter larger, and
# then still larger by a few steps of float32, which are 1.2e-7 each.
_ROUNDING_FACTOR = 1.25
_ROUNDING_FLOOR = 3e-7
_MOST_IMPROVEMENTS = 8
# Each tie costs a run of the whole model, and a report lists no more than these.
_MOST_AMBIGUOUS_TIES = 8


def best_solution(solution: Solution) -> tuple[Solution, list[Alternative]]:
    """The solution after moving to any alternative that does clearly better, and the ties with it."""
    errors = errors_of_alternatives(solution)
    for _ in range(_MOST_IMPROVEMENTS):
        recipes, error = best_recipes(errors)
        if _is_as_good(solution.error, error):
            break
        solution = solution.with_recipes(recipes)
        errors = errors_of_alternatives(solution)
    least = solution.error
    ties = [alternative for alternative, error in errors if _is_as_good(error, least)]
    return solution, [tie for tie in ties if not _is_equivalent(tie, solution)]


def recheck_at_outputs(
    problem: SearchProblem, recipes: Mapping[ModelWeight, Recipe], ties: Sequence[Alternative]
) -> tuple[Mapping[ModelWeight, Recipe], list[Alternative]]:
    """Run the whole model with each tie. Return the best recipes, and the ties that the outputs do not decide."""
    if not ties:
        return recipes, []
    trial = Trial(problem.evaluator, recipes, {})
    error = _error_at_outputs(problem, trial, {})
    if not math.isfinite(error):
        return recipes, []  # The outputs do not pair, and the checker will say why.

    remaining: list[Alternative] = []
    for tie in ties:
        if any(_says_no_more(tie, earlier) for earlier in remaining):
            continue
        ties_error = _error_at_outputs(problem, trial, tie.arrays(trial))
        # The tie takes over if the checker would refuse the recipes so far, and accept the tie's.
        mends_the_outputs = error > LIMIT and ties_error <= LIMIT
        if mends_the_outputs and isinstance(tie, OtherRecipes) and not tie.may_soften_a_fault:
            trial, error = trial.with_recipes(tie.recipes), ties_error
        elif _is_as_good(ties_error, error):
            remaining.append(tie)
            if len(ambiguous_ties(remaining, trial.recipes)) >= _MOST_AMBIGUOUS_TIES:
                break
    return trial.recipes, remaining


def vectors_without_effect(ties: Sequence[Alternative]) -> list[ModelWeight]:
    """The vectors and single numbers that do not change the output, such as a scale just before a norm."""
    return [tie.weight for tie in ties if isinstance(tie, Noise) and tie.weight.is_vector]


def ambiguous_ties(ties: Sequence[Alternative], recipes: Mapping[ModelWeight, Recipe]) -> list[Alternative]:
    """The ties that leave a choice open.

    No input need ever show a vector that has no effect. So it is no obstacle, unless another tensor could fill it.
    """
    without_effect = vectors_without_effect(ties)

    def is_harmless(tie: Alternative) -> bool:
        if isinstance(tie, Noise):
            return tie.weight in without_effect
        return all(
            weight in without_effect and recipe.source == recipes[weight].source
            for weight, recipe in tie.recipes.items()
        )

    return [tie for tie in ties if not is_harmless(tie)]


def _is_as_good(error: float, least: float) -> bool:
    """Whether rounding could account for the difference between two errors."""
    return error <= _ROUNDING_FACTOR * least + _ROUNDING_FLOOR


def errors_of_alternatives(solution: Solution) -> list[tuple[Alternative, float]]:
    """Each alternative to the solution, with the error of the matched values under it."""
    errors = []
    for alternative in alternatives_to(solution):
        trial = _run_again(solution, alternative.arrays(solution.trial))
        errors.append((alternative, solution.match.error_of(trial)))
    return errors


def _run_again(solution: Solution, arrays: Mapping[ModelWeight, Array]) -> Trial:
    """The solution's values, had these weights held these arrays."""
    weights, changed = solution.trial.evaluator.weights, mask_of(arrays)
    trial = solution.trial.with_arrays(arrays)
    trial.run(node for node in solution.nodes if weights.depends_on(node.results[0], changed))
    return trial


def best_recipes(errors: Sequence[tuple[Alternative, float]]) -> tuple[Mapping[ModelWeight, Recipe], float]:
    """The other recipes with the least error, and that error. It is infinite if there are none."""
    best: Mapping[ModelWeight, Recipe] = {}
    least = math.inf
    for alternative, error in errors:
        if isinstance(alternative, OtherRecipes) and not alternative.may_soften_a_fault and error < least:
            best, least = alternative.recipes, error
    return best, least


def _is_equivalent(tie: Alternative, solution: Solution) -> bool:
    """Whether the tie changes nothing for any checkpoint, as a swap of two biases that are added at one point.

    Random tensors stand for any checkpoint: they have no symmetry, and no two are equal.
    """
    if isinstance(tie, Noise) or not tie.may_be_equivalent:
        return False
    ours = _run_on_random_tensors(solution, {weight: solution.trial.recipes[weight] for weight in tie.recipes})
    theirs = _run_on_random_tensors(solution, tie.recipes)
    for value in solution.match.values:
        expected, actual = ours.value(value), theirs.value(value)
        is_comparable = expected.dtype.kind == "f" and expected.size > 0
        if is_comparable and not np.abs(expected - actual).max() <= 1e-5 * np.abs(expected).max():
            return False
    return True


def _run_on_random_tensors(solution: Solution, recipes: Mapping[ModelWeight, Recipe]) -> Trial:
    evaluator = solution.trial.evaluator

    def random_tensor(name: str) -> Array:
        shape = evaluator.inventory.tensors[name].data.shape
        uniform = np.random.default_rng(zlib.crc32(name.encode(errors="replace"))).random(shape, np.float32)
        if len(shape) < 2:
            return np.asarray(uniform + 0.5)  # A vector may be a variance, so it is positive.
        return np.asarray((uniform - 0.5) * 4 / math.sqrt(min(shape)))  # A product keeps its operand's magnitude.

    arrays = {weight: evaluator.make(weight, recipe, random_tensor) for weight, recipe in recipes.items()}
    return _run_again(solution, arrays)


def _error_at_outputs(problem: SearchProblem, trial: Trial, arrays: Mapping[ModelWeight, Array]) -> float:
    whole_run = trial.with_arrays(arrays)
    whole_run.run_from_input(problem.outputs.values)
    return problem.outputs.error_of(whole_run)


def _says_no_more(tie: Alternative, earlier: Alternative) -> bool:
    """Whether an earlier tie has shown already that the values leave these weights open."""
    if isinstance(tie, Noise):
        return False
    if isinstance(earlier, OtherRecipes):
        return tie.recipes.keys() == earlier.recipes.keys()
    # Of course every other recipe ties for a matrix that has no effect.
    return earlier.expert is None and earlier.weight in tie.recipes and not earlier.weight.is_vector
