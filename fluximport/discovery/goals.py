"""Whether the values of a trial meet a goal, and how far off they are if they do not."""

import itertools
import math
from collections.abc import Iterable, Sequence

from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.evaluation import Trial
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.rows import RowMatch, row_error
from fluximport.discovery.solution import GoalMatch, WeightChoice
from fluximport.discovery.weights import MatrixUse, WeightMask
from fluximport.parity.recording import Array

# Outputs are measured as the checker measures them, by their worst row, column or element, and operands on average.
_OUTPUT_MARGIN = 2
_MOST_NODES_AFTER_LAST_WEIGHT = 3
_MOST_NODES_AFTER_LOOKUP = 400
_MOST_COMPARED_LAYERS = 8


def match_at_operand(product: MatrixUse, rows: RowMatch) -> GoalMatch:
    """The goal's operand, paired row by row with the input of one of PyTorch's layers."""

    def error_of(trial: Trial) -> float:
        return rows.error_of(product.rows(trial.value(product.operand)))

    return GoalMatch([product.operand], error_of)


def match_at_outputs(problem: SearchProblem, trial: Trial, tolerance: float) -> GoalMatch | None:
    """The model's outputs, if they equal PyTorch's."""
    if problem.outputs.error_of(trial) <= _OUTPUT_MARGIN * tolerance:
        return GoalMatch(problem.outputs.values, problem.outputs.error_of)
    return None


def match_at_last_layers(
    problem: SearchProblem, trial: Trial, nodes: Sequence[Node], unconfirmed: WeightMask, tolerance: float
) -> GoalMatch | None:
    """The results of the last weights, if each equals the output of one of PyTorch's modules.

    This confirms those weights where the two models go on differently, as when only one ends in a softmax.

    Args:
        nodes: The nodes that the trial has run.
        unconfirmed: The weights that the match must depend on.
    """
    expected: dict[int, Array] = {}
    for output in problem.outputs.values:
        for value in _results_of_last_weight(problem, nodes, output):
            recorded = problem.activations.equal_output(trial.value(value), tolerance)
            if recorded is not None:
                expected[value] = recorded
    if not expected or unconfirmed & ~problem.weights.behind(expected):
        return None

    def error_of(trial: Trial) -> float:
        return max(row_error(trial.value(value).reshape(rows.shape), rows) for value, rows in expected.items())

    return GoalMatch(list(expected), error_of)


def _results_of_last_weight(problem: SearchProblem, nodes: Sequence[Node], output: int) -> list[int]:
    """The first few values that depend on all the weights that this output does."""
    masks, shapes = problem.weights.masks, problem.graph.shapes
    values = [node.results[0] for node in nodes if masks[node.results[0]] == masks[output]]
    # A slice of the weight's result would confirm only a part of the weight.
    whole = [value for value in values if math.prod(shapes[value]) == math.prod(shapes[values[0]])]
    return whole[:_MOST_NODES_AFTER_LAST_WEIGHT]


def scales_are_confirmed(
    problem: SearchProblem, trial: Trial, choices: Iterable[WeightChoice], tolerance: float
) -> bool:
    """Whether each table that was given a scale leads to a value that PyTorch had.

    A norm undoes any scale but for its epsilon. So behind the norm, a wrong scale can make up for a wrong epsilon, and
    only a value before the norm is evidence.
    """
    for choice in choices:
        if choice.weight.node.kind is Kind.LOOKUP and choice.recipe.layout.scale:
            scaled = _values_with_scale_of(choice.weight.node, problem.graph)
            if not any(problem.activations.modules_given(trial.values.get(value), tolerance) for value in scaled):
                return False
    return True


def _values_with_scale_of(lookup: Node, graph: UnrolledGraph) -> list[int]:
    values = list(lookup.results)
    # The loop also visits the values that it appends.
    for value in itertools.islice(values, _MOST_NODES_AFTER_LOOKUP):
        values += [node.results[0] for node in graph.users.get(value, ()) if _keeps_scale(node, graph)]
    return values


def _keeps_scale(node: Node, graph: UnrolledGraph) -> bool:
    if node.kind in (Kind.MULTIPLY, Kind.DIVIDE):
        return any(operand in graph.constants for operand in node.operands)
    return node.kind in (Kind.REARRANGEMENT, Kind.ADD, Kind.SELECT, Kind.CONCATENATE)


def modules_reached_by(problem: SearchProblem, trial: Trial, nodes: Iterable[Node], tolerance: float) -> set[str]:
    """The PyTorch modules that seem to have been given a result of one of these nodes."""
    reached = set()
    for node in nodes:
        if node.kind is not Kind.REARRANGEMENT:
            for result in node.results:
                reached |= problem.activations.modules_given(trial.value(result), tolerance)
    return reached


def distance_to_goal(problem: SearchProblem, trial: Trial, goal: Goal, next_layers: Sequence[str]) -> float:
    """How far the goal is from PyTorch's value. For an operand, that is the nearest input of the next few layers."""
    if goal is None or goal.product is None:
        return problem.outputs.error_of(trial)
    operand = trial.value(goal.product.operand)
    return problem.activations.distance(operand, goal.product, next_layers[:_MOST_COMPARED_LAYERS])
