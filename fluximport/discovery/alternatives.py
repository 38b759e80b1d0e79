"""The other ways to fill the weights of a solution, which its values must rule out.

A match shows that a choice is good, and not that it is the only one. Say that a solution fills `kernel` with
`fc.weight` transposed. These are its alternatives, and what it means if one matches just as well:

    noise in kernel                    the values do not depend on it, so they confirm nothing
    fc.weight, not transposed          it is symmetric, and the layout of a trained one would be a guess
    another free tensor of its shape   either could be meant
    a swap with a weight nearby        either order could be meant
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fluximport.dataflow.graph import Shape
from fluximport.dataflow.primitives import Kind
from fluximport.discovery.biases import bias_for
from fluximport.discovery.evaluation import Trial
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.joins import Join
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.solution import Solution, WeightChoice
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import Array

# How many of the following weights each weight is swapped with.
_MOST_SWAPS = 8
# A weight with more elements is not tried in other layouts once its counterpart in an earlier block has been.
_LARGE_WEIGHT = 1 << 16
# Noise repeats after this many elements. It is a prime, so that the rows of a matrix do not get the same noise.
_NOISE_PERIOD = 1009
_ELEMENTS_TO_MEASURE = 4096


@dataclass(frozen=True)
class Noise:
    """Random numbers added to one weight, or to one expert in it."""

    weight: ModelWeight
    expert: int | None = None
    expert_axis: int = 0

    def arrays(self, trial: Trial) -> dict[ModelWeight, Array]:
        """The weight as the trial has it, with noise about as large as its own values."""
        array = np.array(trial.array(self.weight))
        part = array if self.expert is None else np.moveaxis(array, self.expert_axis, 0)[self.expert, ...]
        sample = part.flat[:: part.size // _ELEMENTS_TO_MEASURE + 1]
        magnitude = float(np.abs(sample).mean()) or 1.0
        part += _noise(part.shape, magnitude)
        return {self.weight: array}


def _noise(shape: Shape, magnitude: float) -> Array:
    noise = magnitude * np.random.default_rng(0).standard_normal(_NOISE_PERIOD, np.float32)
    if math.prod(shape) <= _LARGE_WEIGHT:
        return np.resize(noise, shape)
    # Element [i, j] is noise[i + j], which saves making another large array.
    return np.lib.stride_tricks.as_strided(np.resize(noise, sum(shape)), shape, noise.strides * len(shape))


@dataclass(frozen=True)
class OtherRecipes:
    """Other recipes for some weights."""

    recipes: Mapping[ModelWeight, Recipe]
    may_be_equivalent: bool = False
    """Whether they may give the same function for any checkpoint, as a swap of two terms of a sum does."""
    may_soften_a_fault: bool = False
    """Whether they change a scale or an offset outside attention. That can lessen an error without being right."""

    def arrays(self, trial: Trial) -> dict[ModelWeight, Array]:
        """The weights as these recipes make them."""
        return {weight: trial.evaluator.make(weight, recipe) for weight, recipe in self.recipes.items()}


Alternative = Noise | OtherRecipes


def alternatives_to(solution: Solution) -> Iterator[Alternative]:
    """Noise in each weight, each other layout and source for it, and each swap with a weight nearby."""
    inventory, recipes = solution.trial.evaluator.inventory, solution.recipes
    # A weight that keeps its own values has no alternative, and a bias that follows its matrix moves with it.
    choices = [choice for choice in solution.choices if choice.recipe.source and not choice.recipe.follows]
    for choice in choices:
        yield from _noise_in(choice)
        for other in (*_other_layouts(choice), *_other_sources(choice, recipes, inventory)):
            yield _with_biases(other, recipes, inventory)
    for position, choice in enumerate(choices):
        for later in choices[position + 1 : position + 1 + _MOST_SWAPS]:
            if _are_interchangeable(choice.recipe.source, later.recipe.source, inventory):
                yield _with_biases(_swapped(choice, later), recipes, inventory)


def _noise_in(choice: WeightChoice) -> list[Noise]:
    """Noise in each part of a weight that must show in the result: every expert, or else the whole."""
    weight, source, order = choice.weight, choice.recipe.source, choice.recipe.layout.order
    assert source is not None
    if not weight.is_float:
        return []
    if order and _holds_experts(weight, source):
        count, axis = source.shape[0], order[0].axis
        if order[0].size == count == weight.shape[axis]:
            return [Noise(weight, expert, axis) for expert in range(count)]
    return [Noise(weight)]


def _holds_experts(weight: ModelWeight, source: Source) -> bool:
    """Whether the source is a stack of modules, or one tensor with a matrix for each expert."""
    if isinstance(source, Combined) and source.how == "stack":
        return True
    is_applied = weight.node.kind in (Kind.MATMUL, Kind.LOOKUP, Kind.GROUPED_MATMUL)
    return is_applied and len(source.shape) == 3 and min(source.shape) > 1


def _other_layouts(choice: WeightChoice) -> Iterator[OtherRecipes]:
    """The source's layouts that differ from the chosen one in their order or in their arithmetic, but not in both."""
    if choice.repeats_earlier_block and choice.weight.size > _LARGE_WEIGHT:
        return
    ours = choice.recipe.layout
    options = [option for option in choice.options if option.source == choice.recipe.source]
    for option in options:
        for _, layout in option.variants:
            changes_arithmetic = (layout.scale, layout.offset) != (ours.scale, ours.offset)
            changes_order = replace(layout, scale=ours.scale, offset=ours.offset) != ours
            if changes_arithmetic != changes_order:
                yield OtherRecipes(
                    {choice.weight: replace(choice.recipe, layout=layout)},
                    may_be_equivalent=changes_arithmetic,
                    may_soften_a_fault=changes_arithmetic and not choice.weight.head,
                )


def _other_sources(
    choice: WeightChoice, recipes: Mapping[ModelWeight, Recipe], inventory: Inventory
) -> Iterator[OtherRecipes]:
    """The weight in its own layout, from each likely source that is free or that has its parts in another order."""
    ours = choice.recipe.source
    for other in _likely_sources(choice):
        if _are_interchangeable(ours, other, inventory):
            is_reordered = isinstance(other, Combined) and set(names_in(other)) == set(names_in(ours))
            if is_reordered or not _is_in_use(other, recipes, inventory):
                recipe = replace(choice.recipe, source=other)
                yield OtherRecipes({choice.weight: recipe}, may_be_equivalent=is_reordered)


def _likely_sources(choice: WeightChoice) -> list[Source]:
    ours = choice.recipe.source
    sources = [option.source for option in choice.options if option.source and option.cost <= 1]
    if isinstance(ours, Combined) and ours.how == "concat":
        # The options have only the orders that the search could pay for.
        sources += [other for _, other in Join(ours).reordered(most_swaps=1)]
    return list(dict.fromkeys(sources))


def _swapped(first: WeightChoice, second: WeightChoice) -> OtherRecipes:
    recipes = {
        first.weight: replace(first.recipe, source=second.recipe.source),
        second.weight: replace(second.recipe, source=first.recipe.source),
    }
    return OtherRecipes(recipes, may_be_equivalent=True)


def _is_in_use(source: Source, recipes: Mapping[ModelWeight, Recipe], inventory: Inventory) -> bool:
    """Whether one of the recipes takes some of the source already, in this form or another."""
    used = [piece for recipe in recipes.values() if recipe.source for piece in recipe.source.pieces()]
    if any(other.name in inventory.other_forms(piece.name) for piece in source.pieces() for other in used):
        return True
    return any(piece.name == other.name and piece.overlaps(other) for piece in source.pieces() for other in used)


def _are_interchangeable(first: Source | None, second: Source | None, inventory: Inventory) -> bool:
    """Whether two sources have one shape, and are not just two names of one tied tensor."""
    if first is None or second is None or first.shape != second.shape:
        return False

    def contents(source: Source) -> list[object]:
        return [(inventory.tensors[piece.name].original, piece.treatment) for piece in source.pieces()]

    return contents(first) != contents(second)


def _with_biases(other: OtherRecipes, recipes: Mapping[ModelWeight, Recipe], inventory: Inventory) -> OtherRecipes:
    """The alternative, with the bias of each matrix that it changes taken from that matrix's new source."""
    changed = dict(other.recipes)
    for weight, recipe in recipes.items():
        if recipe.follows and weight.bias_of and weight.bias_of in other.recipes:
            changed[weight] = bias_for(weight, other.recipes[weight.bias_of], inventory) or recipe
    return replace(other, recipes=changed)
