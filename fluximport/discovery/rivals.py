"""The other ways to fill the cells of a solution, which its values must rule out."""

import itertools
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fluximport.dataflow.primitives import Kind
from fluximport.discovery.attempt import Progress, Solution
from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.recipes import Combined, Read, Recipe, Source
from fluximport.discovery.rows import row_error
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
    recipes, tensors = progress.evaluator.recipes, progress.evaluator.inventory.tensors
    steps = [(s, s.cell) for s in solution.steps if s.cell and recipes[s.cell].source and not recipes[s.cell].follows]
    used = [piece for step in solution.steps if step.cell and (s := recipes[step.cell].source) for piece in s.pieces()]
    followers = [step.cell for step in solution.steps if step.cell and recipes[step.cell].follows]

    def rival(changes: dict[Cell, Recipe], may_be_same: bool = False) -> Rival:
        for cell in followers:
            if cell.leader in changes and (bias := progress.options.bias_for(cell, changes[cell.leader])):
                changes[cell] = bias
        return Rival(changes, may_be_same=may_be_same)

    def content(source: Source) -> list[object]:
        return [(tensors[piece.name].original, piece.cuts, piece.scale) for piece in source.pieces()]

    for step, cell in steps:
        recipe = recipes[cell]
        assert recipe.source is not None
        if cell.slot.dtype.kind not in "iub":
            yield from (Rival({}, cell, entry) for entry in _entries(cell, recipe))
        for option in step.options:
            if option.source == recipe.source and not (step.is_habit and cell.size > _SMALL):
                ours = recipe.layout
                for layout in (layout for _, layout in option.variants if layout != ours):
                    is_arithmetic = (layout.scale, layout.offset) != (ours.scale, ours.offset)
                    if not is_arithmetic or replace(layout, scale=ours.scale, offset=ours.offset) == ours:
                        changed = rival({cell: replace(recipe, layout=layout)}, may_be_same=is_arithmetic)
                        yield replace(changed, is_arithmetic=is_arithmetic and not cell.head)
            elif option.source and option.source.shape == recipe.source.shape and option.cost < 2:
                is_free = not any(a.name == b.name and a.overlaps(b) for a in option.source.pieces() for b in used)
                is_rearranged = {p.name for p in option.source.pieces()} == {p.name for p in recipe.source.pieces()}
                is_joined = isinstance(option.source, Combined) and is_rearranged
                if (is_free or is_joined) and content(option.source) != content(recipe.source):
                    yield rival({cell: replace(recipe, source=option.source)})
    for (at, (_, a)), (later, (_, b)) in itertools.combinations(enumerate(steps), 2):
        first, second = recipes[a].source, recipes[b].source
        if (
            first
            and second
            and later - at <= _NEARBY
            and first.shape == second.shape
            and content(first) != content(second)
        ):
            yield rival({a: replace(recipes[a], source=second), b: replace(recipes[b], source=first)}, may_be_same=True)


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
    return {value: evaluator.get(value, values, arrays) for value in solution.checks}


def error_with(rival: Rival, solution: Solution, progress: Progress) -> float:
    values = values_with(rival.arrays(progress.evaluator), solution, progress)
    return max(check(values[value]) for value, check in solution.checks.items())


def change_under_noise(size: float, solution: Solution, progress: Progress) -> float:
    """How far the matched values move if each of the solution's weights is off by about this share."""
    noise = 1 + size * np.random.default_rng(0).standard_normal(1009, np.float32)
    arrays = {step.cell: progress.evaluator.array(step.cell) for step in solution.steps if step.cell}
    noisy = {cell: array * np.resize(noise, array.shape) for cell, array in arrays.items() if array.dtype.kind == "f"}
    pairs = zip(*(values_with(option, solution, progress).values() for option in ({}, noisy)), strict=True)
    return max((row_error(b.reshape(1, -1), a.reshape(1, -1)) for a, b in pairs), default=0.0)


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
    return all(np.abs(a[value] - b[value]).max() <= 1e-5 * np.abs(a[value]).max() for value in a)
