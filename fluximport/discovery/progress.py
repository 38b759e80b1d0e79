"""The state of a search between two attempts."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.landmarks import Landmarks
from fluximport.discovery.options import Options
from fluximport.discovery.outputs import Outputs
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.parity.recording import Array


@dataclass
class Progress:
    evaluator: Evaluator
    options: Options
    landmarks: Landmarks
    outputs: Outputs
    ready: frozenset[str]
    """The PyTorch modules that have an input which some JAX value so far equals."""
    settled: int = 0
    """The bits of the cells that the search is done with."""
    given_up: int = 0
    """The bits of those among them that have no recipe."""
    guesses: dict[Cell, Recipe] = field(default_factory=dict)
    """What those cells most likely stand for, which later cells therefore leave alone."""
    values: dict[int, Any] = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)
    """The values that are PyTorch's own, since they rest on cells with no recipe."""
    habits: dict[Hashable, Recipe] = field(default_factory=dict)
    """What filled a cell at the same place in an earlier block."""

    def settled_recipes(self) -> dict[Cell, Recipe]:
        cells = self.evaluator.cells.among(self.settled & ~self.given_up)
        return {cell: self.evaluator.recipes[cell] for cell in cells}

    def unsettled(self, behind: int | None = None) -> list[Cell]:
        """The open cells, or those of them that a value depends on."""
        cells = self.evaluator.cells
        return cells.among(~self.settled if behind is None else cells.masks[behind] & ~self.settled)

    def goals(self) -> list[Cell]:
        """The matrices whose operands rest on open cells, in order."""
        cells = self.evaluator.cells
        return [cell for cell in cells.all if cell.product and cells.masks[cell.product.operand] & ~self.settled]

    def next_goal(self) -> Cell | None:
        """The first of the `goals`. None stands for the model's outputs."""
        return next(iter(self.goals()), None)

    def give_up(self, cells: Iterable[Cell]) -> None:
        bits = sum(cell.bit for cell in cells)
        self.settled |= bits
        self.given_up |= bits

    def reserve(self, guesses: Mapping[Cell, Recipe]) -> None:
        """Keep the tensors of these guesses from later cells, unless PyTorch has yet to reach them."""
        tensors = self.evaluator.inventory.tensors
        for cell, recipe in guesses.items():
            if all(tensors[name].owner in self.ready for name in names_in(recipe.source)):
                self.guesses[cell] = recipe

    def stand_in(self, value: int, array: Array, tolerance: float) -> None:
        self.values[value] = array
        self.recorded.add(value)
        self.ready |= self.landmarks.takers_of(array, tolerance)

    def take_back(self, value: int, cells: Iterable[Cell]) -> None:
        """Undo `give_up` and `stand_in`."""
        bits = sum(cell.bit for cell in cells)
        self.settled &= ~bits
        self.given_up &= ~bits
        self.recorded.remove(value)
        self.drop_spent_values()

    def drop_spent_values(self) -> None:
        """Keep only the values that rest on settled cells, and that something unsettled still takes."""
        masks, users = self.evaluator.cells.masks, self.evaluator.graph.users
        for value in self.values.keys() - self.recorded:
            results = [node.results[0] for node in users.get(value, ())]
            is_needed = any(masks[result] & ~self.settled or result not in self.values for result in results)
            if masks[value] & ~self.settled or not is_needed:
                del self.values[value]
