"""Going on behind weights that no choice of weights fits.

If attention's `q`, `k` and `v` cannot be filled, all that the rest of the model sees of them is the operand of the
output projection. PyTorch recorded that value, so it can stand in, and the later layers still get their rules.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fluximport.discovery.progress import Progress
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import Array

_MOST_STAND_INS = 8


@dataclass(frozen=True)
class UnmatchedWeights:
    """ModelWeights for which no choice makes the operand of `goal`, or the model's output, equal to PyTorch's."""

    goal: ModelWeight | None
    weights: Sequence[ModelWeight]
    guesses: Mapping[ModelWeight, Recipe]
    """The recipes that came closest, if there was one for every weight."""
    unfilled: ModelWeight | None
    """Otherwise, the weight that no tensor fits."""


def cut_before(goal: ModelWeight, progress: Progress) -> int | None:
    """The first value on the way to the goal through which alone its open weights reach the model's outputs."""
    assert goal.product is not None
    graph, weights = progress.evaluator.graph, progress.evaluator.weights
    operand = goal.product.operand
    stretch = graph.ancestors([operand], lambda value: not weights.masks[value] & ~progress.settled)
    inside = set(stretch)
    for value in (result for node in stretch for result in node.results):
        if inside.issuperset(graph.users.get(value, ())):
            continue
        known = progress.recorded | {value}
        lost = weights.masks[value] & ~progress.settled
        operands = (
            each for node in graph.ancestors(progress.outputs.values, known.__contains__) for each in node.operands
        )
        if not any(each in weights.of_view and weights.of_view[each].bit & lost for each in operands):
            return value
    return None


def stand_ins(value: int, progress: Progress) -> list[Array]:
    """The first inputs of this value's size that PyTorch's modules got after the last settled layer."""
    activations, tensors = progress.activations, progress.evaluator.inventory.tensors
    calls = activations.recording.calls
    used = [tensors[name] for recipe in progress.settled_recipes().values() for name in names_in(recipe.source)]
    done = {tensor.owner for tensor in used if tensor.is_layer}
    start = max((at for at, call in enumerate(calls) if call.module in done), default=0)
    modules = dict.fromkeys(call.module for call in calls[start:] if call.module not in progress.ready)
    arrays = {id(array): array for module in modules for array in activations.inputs[module]}
    shape = progress.evaluator.graph.shapes[value]
    fitting = (view for array in arrays.values() for view in _in_shape(array, shape))
    return list(itertools.islice(fitting, _MOST_STAND_INS))


def _in_shape(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    if array.size == math.prod(shape):
        if array.ndim > 2 and np.moveaxis(array, 1, -1).shape == shape:
            yield np.moveaxis(array, 1, -1)
        yield array.reshape(shape)
