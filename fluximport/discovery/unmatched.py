"""Going on behind weights that no choice of tensors and layouts fits.

If attention's `q`, `k` and `v` cannot be filled, all that the rest of the model sees of them is the operand of the
output projection. PyTorch recorded that value, so it can take the place of the one that JAX would compute, and the
later layers still get their rules.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fluximport.dataflow.graph import Node, Shape
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.recipes import names_in
from fluximport.discovery.solution import NoSolution
from fluximport.discovery.state import SearchState, UnmatchedWeights
from fluximport.discovery.weights import ModelWeight, mask_of
from fluximport.parity.recording import Array

_MOST_SKIPPED_GOALS = 3
_MOST_RECORDED_VALUES = 8


def ways_to_go_on(
    problem: SearchProblem, state: SearchState, failure: NoSolution
) -> Iterator[tuple[list[ModelWeight], SearchState]]:
    """Each way to skip the next few goals: the weights that it skips, and the state with a recorded value behind them.

    Nothing shows yet which recorded value is the right one, so there is a way for each that has the right size.
    """
    by_place = {**state.by_place, **{choice.place: choice.recipe for choice in failure.closest}}
    matrices = [goal for goal in state.goals(problem) if goal is not None]
    for goal in matrices[:_MOST_SKIPPED_GOALS]:
        value = _bottleneck_before(problem, state, goal)
        if value is None:
            continue
        skipped = state.open_weights(problem, behind=[value])
        for array in itertools.islice(_recorded_values(problem, state, value, goal), _MOST_RECORDED_VALUES):
            resumed = replace(
                state,
                reached=state.reached | problem.activations.modules_given(array, state.tolerance),
                settled=state.settled | mask_of(skipped),
                by_place=by_place,
                values={**state.values, value: array},
                history=(),
            )
            yield skipped, resumed


def with_unmatched(
    problem: SearchProblem, state: SearchState, goal: Goal, weights: Sequence[ModelWeight], failure: NoSolution
) -> SearchState:
    """The state with these weights listed as unmatched, and with their likeliest tensors kept from later weights."""
    closest = {choice.weight: choice.recipe for choice in failure.closest}
    guesses = dict(state.guesses)
    for weight, recipe in closest.items():
        # A tensor of a module that PyTorch has yet to reach may well belong to a later weight.
        owners = {problem.inventory.tensors[name].owner for name in names_in(recipe.source)}
        if weight in weights and owners <= state.reached:
            guesses[weight] = recipe
    unmatched = UnmatchedWeights(goal, weights, closest, failure.unfilled)
    return replace(state, unmatched=(*state.unmatched, unmatched), guesses=guesses)


def give_up(problem: SearchProblem, state: SearchState, goal: Goal, failure: NoSolution) -> SearchState:
    """The last state of a search that cannot go on: the goal's weights are unmatched, and no weight is open."""
    weights = state.open_weights(problem, behind=None if goal is None else problem.values_of(goal))
    return replace(with_unmatched(problem, state, goal, weights, failure), settled=mask_of(problem.weights.all))


def _bottleneck_before(problem: SearchProblem, state: SearchState, goal: ModelWeight) -> int | None:
    """The first value on the way to the goal that holds all that the rest of the model sees of the nodes before it."""
    graph = problem.graph
    on_the_way = _open_nodes_before(problem, state, problem.values_of(goal))
    inside = set(on_the_way)
    for node in on_the_way:
        for value in node.results:
            is_used_later = not inside.issuperset(graph.users.get(value, ()))
            if is_used_later and _is_bottleneck(problem, state, value):
                return value
    return None


def _open_nodes_before(problem: SearchProblem, state: SearchState, values: Sequence[int]) -> list[Node]:
    """The nodes that lead to these values and depend on open weights."""
    return problem.graph.ancestors(values, lambda value: not problem.weights.depends_on(value, ~state.settled))


def _is_bottleneck(problem: SearchProblem, state: SearchState, value: int) -> bool:
    """Whether no other result of the open nodes before this value is used by a later node, or is an output."""
    before = set(_open_nodes_before(problem, state, [value]))
    others = {result for node in before for result in node.results} - {value}
    users = {user for other in others for user in problem.graph.users.get(other, ())}
    return users <= before and others.isdisjoint(problem.outputs.values)


def _recorded_values(problem: SearchProblem, state: SearchState, value: int, goal: ModelWeight) -> Iterator[Array]:
    """The recorded inputs that could take this value's place, the likeliest first."""
    modules = _modules_to_come(problem, state)
    (operand,) = problem.values_of(goal)
    if problem.graph.origin(operand) == problem.graph.origin(value):
        # The value is the goal's own operand, so it is most likely the input of a layer with a matrix of that size.
        fitting = {tensor.owner for tensor in problem.inventory.usable if tensor.size == goal.size}
        modules.sort(key=lambda module: module not in fitting)
    distinct = {id(array): array for module in modules for array in problem.activations.inputs[module]}
    for array in distinct.values():
        yield from _in_shape(array, problem.graph.shapes[value])


def _modules_to_come(problem: SearchProblem, state: SearchState) -> list[str]:
    """The modules that PyTorch ran after the last confirmed layer and that the search has not reached, in order."""
    calls = problem.activations.recording.calls
    used = [problem.inventory.tensors[name] for recipe in state.recipes.values() for name in names_in(recipe.source)]
    confirmed_layers = {tensor.owner for tensor in used if tensor.is_layer}
    last_confirmed = max((at for at, call in enumerate(calls) if call.module in confirmed_layers), default=0)
    return list(dict.fromkeys(call.module for call in calls[last_confirmed:] if call.module not in state.reached))


def _in_shape(array: Array, shape: Shape) -> Iterator[Array]:
    """The array with its channels last, if that gives the shape, and then with its elements in their own order."""
    if array.size != math.prod(shape):
        return
    if array.ndim > 2:
        channels_last = np.moveaxis(array, 1, -1)
        if channels_last.shape == shape:
            yield channels_last
    yield array.reshape(shape)
