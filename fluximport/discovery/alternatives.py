"""The other ways to fill the weights of a solution, which its values must rule out.

A match shows that a choice is good, and not that it is the only one. If `w` is symmetric, `w.T` matches as well, and
the rule for a trained `w` would be a guess. So each solution is run again with every such alternative in its place.
"""

import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fluximport.dataflow.primitives import Kind
from fluximport.discovery.attempt import Solution
from fluximport.discovery.biases import bias_for
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.options import Option
from fluximport.discovery.progress import Progress
from fluximport.discovery.recipes import Combined, Read, Recipe, Source, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import Array

_NEARBY = 8
# A larger weight is not tried in other layouts once its like in an earlier block has been.
_SMALL = 1 << 16


@dataclass(frozen=True)
class Alternative:
    """Other recipes for some weights, or noise in one weight, or in one entry along an axis of it."""

    recipes: Mapping[ModelWeight, Recipe]
    disturbed: ModelWeight | None = None
    entry: tuple[int, int] | None = None
    may_be_same: bool = False
    """Whether it may be the same function for any weights, as a swap of two terms of a sum is."""
    is_arithmetic: bool = False
    """Whether it changes a scale or an offset outside attention."""

    @property
    def weights(self) -> list[ModelWeight]:
        return [self.disturbed] if self.disturbed else list(self.recipes)

    def arrays(self, evaluator: Evaluator, read: Read | None = None) -> dict[ModelWeight, Array]:
        if self.disturbed is None:
            return {weight: evaluator.make(weight, recipe, read) for weight, recipe in self.recipes.items()}
        array = np.array(evaluator.array(self.disturbed), order="C")
        part = array if self.entry is None else np.moveaxis(array, self.entry[0], 0)[self.entry[1], ...]
        size = float(np.abs(part.flat[:: part.size // 4096 + 1]).mean()) or 1.0
        part += np.resize(size * np.random.default_rng(0).standard_normal(1009, np.float32), part.shape)
        return {self.disturbed: array}


def is_as_good(error: float, best: float) -> bool:
    """Whether rounding could account for the difference between two errors."""
    return error <= 1.25 * best + 3e-7


def alternatives_of(solution: Solution, progress: Progress) -> Iterator[Alternative]:
    """Noise in each weight, each other layout and source for it, and each swap with a weight nearby."""
    return _Alternatives(solution, progress.evaluator).all()


class _Alternatives:
    def __init__(self, solution: Solution, evaluator: Evaluator) -> None:
        self._inventory = evaluator.inventory
        self._recipes = {weight: evaluator.recipes[weight] for weight in solution.weights}
        self._sources = {weight: recipe.source for weight, recipe in self._recipes.items() if recipe.source}
        self._used = [piece for source in self._sources.values() for piece in source.pieces()]
        # A bias that follows its matrix is no choice of its own.
        self._steps = {
            step.weight: step
            for step in solution.steps
            if step.weight and step.weight in self._sources and not self._recipes[step.weight].follows
        }

    def all(self) -> Iterator[Alternative]:
        for weight, step in self._steps.items():
            if weight.is_float:
                yield from (Alternative({}, weight, entry) for entry in _entries(weight, self._recipes[weight]))
            for option in step.options:
                if option.source != self._sources[weight]:
                    yield from self._with_source(weight, option)
                elif not (step.is_habit and weight.size > _SMALL):
                    yield from self._with_layouts(weight, option)
        weights = list(self._steps)
        for at, weight in enumerate(weights):
            for other in weights[at + 1 : at + 1 + _NEARBY]:
                yield from self._swapped(weight, other)

    def _with_layouts(self, weight: ModelWeight, option: Option) -> Iterator[Alternative]:
        recipe = self._recipes[weight]
        ours = recipe.layout
        for _, layout in option.variants:
            changes_arithmetic = (layout.scale, layout.offset) != (ours.scale, ours.offset)
            changes_order = replace(layout, scale=ours.scale, offset=ours.offset) != ours
            if changes_arithmetic != changes_order:
                recipes = self._with_biases({weight: replace(recipe, layout=layout)})
                is_arithmetic = changes_arithmetic and not weight.head
                yield Alternative(recipes, may_be_same=changes_arithmetic, is_arithmetic=is_arithmetic)

    def _with_source(self, weight: ModelWeight, option: Option) -> Iterator[Alternative]:
        ours, other = self._sources[weight], option.source
        if other is None or option.cost > 1 or not self._could_trade(ours, other):
            return
        is_free = not any(a.name == b.name and a.overlaps(b) for a in other.pieces() for b in self._used)
        is_rejoined = isinstance(other, Combined) and set(names_in(other)) == set(names_in(ours))
        if is_free or is_rejoined:
            yield Alternative(self._with_biases({weight: replace(self._recipes[weight], source=other)}))

    def _swapped(self, first: ModelWeight, second: ModelWeight) -> Iterator[Alternative]:
        if self._could_trade(self._sources[first], self._sources[second]):
            changes = {
                first: replace(self._recipes[first], source=self._sources[second]),
                second: replace(self._recipes[second], source=self._sources[first]),
            }
            yield Alternative(self._with_biases(changes), may_be_same=True)

    def _could_trade(self, first: Source, second: Source) -> bool:
        """Whether two sources have one shape, and are not just two names of one tied tensor."""

        def content(source: Source) -> list[object]:
            return [(self._inventory.tensors[piece.name].original, piece.treatment) for piece in source.pieces()]

        return first.shape == second.shape and content(first) != content(second)

    def _with_biases(self, changes: dict[ModelWeight, Recipe]) -> dict[ModelWeight, Recipe]:
        biases = {}
        for weight, recipe in self._recipes.items():
            if recipe.follows and weight.leader in changes:
                biases[weight] = bias_for(weight, changes[weight.leader], self._inventory) or recipe
        return changes | biases


def _entries(weight: ModelWeight, recipe: Recipe) -> list[tuple[int, int] | None]:
    """The parts of a weight that must each show in the result: every expert, or else the whole."""
    assert recipe.source is not None
    shape, first = recipe.source.shape, recipe.layout.order[:1]
    is_stack = isinstance(recipe.source, Combined) and recipe.source.how == "stack"
    is_experts = (
        len(shape) == 3 and min(shape) > 1 and weight.node.kind in (Kind.MATMUL, Kind.LOOKUP, Kind.GROUPED_MATMUL)
    )
    if (is_stack or is_experts) and first and first[0].size == shape[0] == weight.shape[first[0].axis]:
        return [(first[0].axis, index) for index in range(shape[0])]
    return [None]


def values_with(arrays: Mapping[ModelWeight, Array], solution: Solution, progress: Progress) -> dict[int, Array]:
    """The values that the solution matched, had these weights held these arrays."""
    evaluator, changed = progress.evaluator, sum(weight.bit for weight in arrays)
    values = ChainMap({}, progress.values)
    nodes = (node for node in solution.nodes if evaluator.weights.masks[node.results[0]] & changed)
    evaluator.run(nodes, values, arrays)
    return {value: evaluator.get(value, values, arrays) for value in solution.matched}


def error_with(alternative: Alternative, solution: Solution, progress: Progress) -> float:
    return solution.error_of(values_with(alternative.arrays(progress.evaluator), solution, progress))


def is_same_function(alternative: Alternative, solution: Solution, progress: Progress) -> bool:
    """Whether the alternative changes nothing for any weights, as with two biases that are added at one point."""
    evaluator = progress.evaluator

    def random(name: str) -> Array:
        generator = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
        shape = evaluator.inventory.tensors[name].data.shape
        values = generator.random(shape, np.float32)
        return np.asarray(values + 0.5 if len(shape) < 2 else (values - 0.5) * 4 / min(shape) ** 0.5)

    ours = Alternative({weight: evaluator.recipes[weight] for weight in alternative.recipes})
    a, b = (values_with(option.arrays(evaluator, random), solution, progress) for option in (ours, alternative))
    floats = [value for value in a if a[value].dtype.kind == "f" and a[value].size]
    return all(np.abs(a[value] - b[value]).max() <= 1e-5 * np.abs(a[value]).max() for value in floats)
