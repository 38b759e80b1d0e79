"""The other ways to fill the cells of a solution, which its values must rule out.

A match shows that a choice is good, and not that it is the only one. If `w` is symmetric, `w.T` matches as well, and
the rule for a trained `w` would be a guess. So each solution is run again with every such rival in its place.
"""

import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fluximport.dataflow.primitives import Kind
from fluximport.discovery.attempt import Solution
from fluximport.discovery.biases import bias_for
from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.options import Option
from fluximport.discovery.progress import Progress
from fluximport.discovery.recipes import Combined, Read, Recipe, Source, names_in
from fluximport.parity.recording import Array

_NEARBY = 8
# A larger weight is not tried in other layouts once its like in an earlier block has been.
_SMALL = 1 << 16


@dataclass(frozen=True)
class Rival:
    """Other recipes for some cells, or noise in one cell, or in one entry along an axis of it."""

    recipes: Mapping[Cell, Recipe]
    disturbed: Cell | None = None
    entry: tuple[int, int] | None = None
    may_be_same: bool = False
    """Whether it may be the same function for any weights, as a swap of two terms of a sum is."""
    is_arithmetic: bool = False
    """Whether it changes a scale or an offset outside attention."""

    @property
    def cells(self) -> list[Cell]:
        return [self.disturbed] if self.disturbed else list(self.recipes)

    def arrays(self, evaluator: Evaluator, read: Read | None = None) -> dict[Cell, Array]:
        if self.disturbed is None:
            return {cell: evaluator.make(cell, recipe, read) for cell, recipe in self.recipes.items()}
        array = np.array(evaluator.array(self.disturbed), order="C")
        part = array if self.entry is None else np.moveaxis(array, self.entry[0], 0)[self.entry[1], ...]
        size = float(np.abs(part.flat[:: part.size // 4096 + 1]).mean()) or 1.0
        part += np.resize(size * np.random.default_rng(0).standard_normal(1009, np.float32), part.shape)
        return {self.disturbed: array}


def is_as_good(error: float, best: float) -> bool:
    """Whether rounding could account for the difference between two errors."""
    return error <= 1.25 * best + 3e-7


def rivals_of(solution: Solution, progress: Progress) -> Iterator[Rival]:
    """Noise in each cell, each other layout and source for it, and each swap with a cell nearby."""
    return _Rivals(solution, progress.evaluator).all()


class _Rivals:
    def __init__(self, solution: Solution, evaluator: Evaluator) -> None:
        self._inventory = evaluator.inventory
        self._recipes = {cell: evaluator.recipes[cell] for cell in solution.cells}
        self._sources = {cell: recipe.source for cell, recipe in self._recipes.items() if recipe.source}
        self._used = [piece for source in self._sources.values() for piece in source.pieces()]
        # A bias that follows its matrix is no choice of its own.
        self._steps = {
            step.cell: step
            for step in solution.steps
            if step.cell and step.cell in self._sources and not self._recipes[step.cell].follows
        }

    def all(self) -> Iterator[Rival]:
        for cell, step in self._steps.items():
            if cell.is_float:
                yield from (Rival({}, cell, entry) for entry in _entries(cell, self._recipes[cell]))
            for option in step.options:
                if option.source != self._sources[cell]:
                    yield from self._with_source(cell, option)
                elif not (step.is_habit and cell.size > _SMALL):
                    yield from self._with_layouts(cell, option)
        cells = list(self._steps)
        for at, cell in enumerate(cells):
            for other in cells[at + 1 : at + 1 + _NEARBY]:
                yield from self._swapped(cell, other)

    def _with_layouts(self, cell: Cell, option: Option) -> Iterator[Rival]:
        recipe = self._recipes[cell]
        ours = recipe.layout
        for _, layout in option.variants:
            changes_arithmetic = (layout.scale, layout.offset) != (ours.scale, ours.offset)
            changes_order = replace(layout, scale=ours.scale, offset=ours.offset) != ours
            if changes_arithmetic != changes_order:
                recipes = self._with_biases({cell: replace(recipe, layout=layout)})
                is_arithmetic = changes_arithmetic and not cell.head
                yield Rival(recipes, may_be_same=changes_arithmetic, is_arithmetic=is_arithmetic)

    def _with_source(self, cell: Cell, option: Option) -> Iterator[Rival]:
        ours, other = self._sources[cell], option.source
        if other is None or option.cost > 1 or not self._could_trade(ours, other):
            return
        is_free = not any(a.name == b.name and a.overlaps(b) for a in other.pieces() for b in self._used)
        is_rejoined = isinstance(other, Combined) and set(names_in(other)) == set(names_in(ours))
        if is_free or is_rejoined:
            yield Rival(self._with_biases({cell: replace(self._recipes[cell], source=other)}))

    def _swapped(self, first: Cell, second: Cell) -> Iterator[Rival]:
        if self._could_trade(self._sources[first], self._sources[second]):
            changes = {
                first: replace(self._recipes[first], source=self._sources[second]),
                second: replace(self._recipes[second], source=self._sources[first]),
            }
            yield Rival(self._with_biases(changes), may_be_same=True)

    def _could_trade(self, first: Source, second: Source) -> bool:
        """Whether two sources have one shape, and are not just two names of one tied tensor."""

        def content(source: Source) -> list[object]:
            return [(self._inventory.tensors[piece.name].original, piece.treatment) for piece in source.pieces()]

        return first.shape == second.shape and content(first) != content(second)

    def _with_biases(self, changes: dict[Cell, Recipe]) -> dict[Cell, Recipe]:
        biases = {}
        for cell, recipe in self._recipes.items():
            if recipe.follows and cell.leader in changes:
                biases[cell] = bias_for(cell, changes[cell.leader], self._inventory) or recipe
        return changes | biases


def _entries(cell: Cell, recipe: Recipe) -> list[tuple[int, int] | None]:
    """The parts of a cell that must each show in the result: every expert, or else the whole."""
    assert recipe.source is not None
    shape, first = recipe.source.shape, recipe.layout.order[:1]
    is_stack = isinstance(recipe.source, Combined) and recipe.source.how == "stack"
    is_experts = (
        len(shape) == 3 and min(shape) > 1 and cell.node.kind in (Kind.MATMUL, Kind.LOOKUP, Kind.GROUPED_MATMUL)
    )
    if (is_stack or is_experts) and first and first[0].size == shape[0] == cell.shape[first[0].axis]:
        return [(first[0].axis, index) for index in range(shape[0])]
    return [None]


def values_with(arrays: Mapping[Cell, Array], solution: Solution, progress: Progress) -> dict[int, Array]:
    """The values that the solution matched, had these cells held these arrays."""
    evaluator, changed = progress.evaluator, sum(cell.bit for cell in arrays)
    values = ChainMap({}, progress.values)
    nodes = (node for node in solution.nodes if evaluator.cells.masks[node.results[0]] & changed)
    evaluator.run(nodes, values, arrays)
    return {value: evaluator.get(value, values, arrays) for value in solution.matched}


def error_with(rival: Rival, solution: Solution, progress: Progress) -> float:
    return solution.error_of(values_with(rival.arrays(progress.evaluator), solution, progress))


def is_same_function(rival: Rival, solution: Solution, progress: Progress) -> bool:
    """Whether the rival changes nothing for any weights, as with two biases that are added at one point."""
    evaluator = progress.evaluator

    def random(name: str) -> Array:
        generator = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
        shape = evaluator.inventory.tensors[name].data.shape
        values = generator.random(shape, np.float32)
        return np.asarray(values + 0.5 if len(shape) < 2 else (values - 0.5) * 4 / min(shape) ** 0.5)

    ours = Rival({cell: evaluator.recipes[cell] for cell in rival.recipes})
    a, b = (values_with(option.arrays(evaluator, random), solution, progress) for option in (ours, rival))
    floats = [value for value in a if a[value].dtype.kind == "f" and a[value].size]
    return all(np.abs(a[value] - b[value]).max() <= 1e-5 * np.abs(a[value]).max() for value in floats)
