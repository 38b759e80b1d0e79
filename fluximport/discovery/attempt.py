"""One bounded search: for the weights that make an operand equal the input that PyTorch's next layer was given."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.landmarks import Landmarks
from fluximport.discovery.layouts import Departures
from fluximport.discovery.options import Option, Options
from fluximport.discovery.recipes import Piece, Recipe, Source
from fluximport.discovery.rows import RowMatch
from fluximport.parity.recording import Array

_MOST_COST = 7
_LEAST_WORK = 160_000
_MOST_LONG_SHOTS = 10_000
_MOST_PASSES = 60
_MOST_STEPS = 400
_MOST_INNER_OUTPUTS = 3


@dataclass
class Progress:
    """What the attempts so far have settled."""

    evaluator: Evaluator
    options: Options
    landmarks: Landmarks
    ready: frozenset[str]
    output_keys: Mapping[int, str]
    """Which of PyTorch's outputs a value must equal, where several have its size."""
    settled: int = 0
    """The bits of the cells whose recipes stand."""
    values: dict[int, Any] = field(default_factory=dict)
    habits: dict[Hashable, Recipe] = field(default_factory=dict)
    """What filled a cell at the same place in an earlier block."""

    def settled_recipes(self) -> dict[Cell, Recipe]:
        return {cell: self.evaluator.recipes[cell] for cell in self.evaluator.cells.among(self.settled)}


@dataclass
class Step:
    """The nodes that can run once the cells of the earlier steps are filled, and the cell to fill next."""

    nodes: list[Node]
    cell: Cell | None
    """None stands for the model's outputs."""
    place: Hashable = None
    is_goal: bool = False
    options: list[Option] = field(default_factory=list)
    is_habit: bool = False


@dataclass
class Solution:
    steps: list[Step]
    """Those whose cells it confirms."""
    nodes: list[Node]
    goal: Cell | None
    checks: Mapping[int, Callable[[Array], float]]
    """For each value that matched, how far another array in its place is from PyTorch's."""
    error: float
    ready: frozenset[str]


class _OutOfWork(Exception):
    pass


class Attempt:
    """Depth first, in rounds that allow ever more unlikely choices.

    `goal` is the matrix whose operand must match. PyTorch records no operand for a matrix that is applied inside a
    larger module, so such a goal is filled on trust, and the next one must match instead. `earlier` has
    the recipes of cells that were settled and are open again, which are tried first.
    """

    def __init__(
        self, progress: Progress, goal: Cell | None, tolerance: float, effort: float, earlier: Mapping[Cell, Recipe]
    ) -> None:
        self._earlier: Mapping[Cell | None, Recipe] = dict(earlier.items())
        self._progress, self._tolerance, self._effort = progress, tolerance, effort
        self._evaluator, self._cells = progress.evaluator, progress.evaluator.cells
        self._values = progress.values
        self._known = set(progress.values)
        self._steps: list[Step] = []
        self._planned = progress.settled
        self._seen: dict[Cell, dict[str, RowMatch]] = {}
        self._taken: dict[str, list[tuple[Piece, Cell]]] = {}
        self._was_cut_short = False
        self._limit = float("inf")
        self._long_shots = 0.0
        self.ran_out = False
        self.first_try: dict[Cell, Recipe] | None = None
        """The likeliest recipes that reach the goal, whether or not they match."""
        self.unfilled: Cell | None = None
        """The furthest cell before the goal that nothing was found for."""
        for cell in self._cells.among(progress.settled):
            self._take(cell, self._evaluator.recipes[cell].source)
        progress.options.restrict(self._taken)
        self._owners = progress.options.matrix_owners()
        self._plan(goal)

    def run(self) -> Solution | None:
        start = self._evaluator.work
        self._limit = start + 20 * _LEAST_WORK
        try:
            for allowance in range(_MOST_COST + 1):
                self._was_cut_short = False
                if solution := self._descend(0, allowance, frozenset(), self._progress.ready):
                    return solution
                if not self._was_cut_short:
                    break
                if allowance == 0:
                    one_pass = self._evaluator.work - start
                    self._limit = start + one_pass + self._effort * max(_LEAST_WORK, _MOST_PASSES * one_pass)
        except _OutOfWork:
            self.ran_out = True
        return None

    def _plan(self, goal: Cell | None) -> None:
        graph, masks = self._evaluator.graph, self._cells.masks
        wanted = [goal.product.operand] if goal and goal.product else graph.outputs
        cells = self._cells.among(self._cells.behind(wanted) & ~self._planned)
        nodes = graph.ancestors(wanted, self._known.__contains__)
        self._known.update(result for node in nodes for result in node.results)
        shape = tuple((re.sub(r"\d+", "", cell.slot.path), cell.shape) for cell in cells)
        for at, cell in enumerate([*cells, goal]):
            now = [node for node in nodes if not masks[node.results[0]] & ~self._planned]
            nodes = [node for node in nodes if masks[node.results[0]] & ~self._planned]
            self._steps.append(Step(now, cell, (shape, at), is_goal=cell is goal))
            self._planned |= cell.bit if cell else 0

    def _plan_further(self, passed: Cell) -> None:
        masks = self._cells.masks
        later = (cell for cell in self._cells.among(~self._planned) if cell.product)
        self._plan(next((cell for cell in later if cell.product and masks[cell.product.operand] & passed.bit), None))

    def _descend(self, at: int, allowance: int, departures: Departures, ready: frozenset[str]) -> Solution | None:
        evaluator, progress = self._evaluator, self._progress
        if evaluator.work > self._limit or at > _MOST_STEPS:
            raise _OutOfWork
        step = self._steps[at]
        evaluator.run(step.nodes, self._values)
        for node in step.nodes:
            if node.kind is not Kind.REARRANGEMENT:
                for result in node.results:
                    ready |= progress.landmarks.takers_of(self._values[result], self._tolerance)
        evaluator.work += 10 + len(step.nodes)
        if step.is_goal and self.first_try is None:
            self.first_try = {s.cell: evaluator.recipes[s.cell] for s in self._steps[:at] if s.cell}
        if (cell := step.cell) is None:
            return self._at_outputs(at, ready)
        step.options = progress.options.of(cell, self._taken, evaluator.recipes, ready, self._match(cell))
        evaluator.work += len(step.options)
        if step.is_goal and (solution := self._at_goal(at, allowance, ready)):
            return solution
        if not step.options and self.first_try is None:
            self.unfilled = cell
        for cost, tags, recipe in self._choices(step, allowance, departures):
            # A plain layer whose input differs is seldom worth filling on trust.
            is_long_shot = step.is_goal and cost > 1 and all(option.cost for option in step.options)
            if is_long_shot and self._long_shots > _MOST_LONG_SHOTS:
                break
            start = evaluator.work
            if at + 1 == len(self._steps):
                self._plan_further(cell)
            evaluator.recipes[cell] = recipe
            self._take(cell, recipe.source)
            if solution := self._descend(at + 1, allowance - cost, tags, ready):
                return solution
            self._long_shots += (evaluator.work - start) * is_long_shot
            for piece in recipe.source.pieces() if recipe.source else ():
                self._taken[piece.name].pop()
        return None

    def _choices(self, step: Step, allowance: int, departures: Departures) -> Iterator[tuple[int, Departures, Recipe]]:
        options, usual = step.options, None
        earlier = self._earlier.get(step.cell)
        if habit := earlier or self._progress.habits.get(step.place):
            is_seen = any(option.match for option in options)
            for option in (option for option in options if option.cost < 2 and (option.match or not is_seen)):
                is_alike = option.source == habit.source if earlier else _kind(option.source) == _kind(habit.source)
                if is_alike and any(habit.layout == layout for _, layout in option.variants):
                    usual = Recipe(option.source, habit.layout, option.follows)
                    step.is_habit = earlier is None
                    yield 0, departures, usual
                    break
        step.is_habit = False
        for option in options:
            for tags, layout in option.variants:
                cost = max(option.cost + len(tags - departures), bool(usual and earlier))
                if cost > allowance:
                    self._was_cut_short = True
                elif (recipe := Recipe(option.source, layout, option.follows)) != usual:
                    yield cost, departures | tags, recipe

    def _take(self, cell: Cell, source: Source | None) -> None:
        for piece in source.pieces() if source else ():
            self._taken.setdefault(piece.name, []).append((piece, cell))

    def _match(self, cell: Cell) -> dict[str, RowMatch]:
        if cell.product is None:
            return {}
        if cell not in self._seen or self._cells.masks[cell.product.operand] & ~self._progress.settled:
            operand = self._evaluator.get(cell.product.operand, self._values)
            self._evaluator.work += 5 + len(self._owners) / 2 + operand.size / 2000
            self._seen[cell] = self._progress.landmarks.match_operand(
                operand, cell.product, self._owners, self._tolerance
            )
        return self._seen[cell]

    def _at_goal(self, at: int, allowance: int, ready: frozenset[str]) -> Solution | None:
        step = self._steps[at]
        assert step.cell is not None and step.cell.product is not None
        product = step.cell.product
        matches = [option.match for option in step.options if option.match]
        if not matches or not self._scales_show(at):
            return None
        match = min(matches, key=lambda match: match.error)
        # Parts in another order may only be twin branches that were swapped, so plainer choices go first.
        if match.segments and allowance < 2:
            self._was_cut_short = True
            return None
        check = {product.operand: lambda array: match.error_of(product.rows(array))}
        return self._solution(at, check, match.error, ready)

    def _at_outputs(self, at: int, ready: frozenset[str]) -> Solution | None:
        masks, unconfirmed = self._cells.masks, self._planned & ~self._progress.settled
        matches, keys = {}, self._progress.output_keys
        for output in self._evaluator.graph.outputs:
            if not masks[output] & ~self._progress.settled:
                continue
            # The model may go on after its last weight, as with a softmax. The proof then tells.
            before = [node.results[0] for node in self._steps[at].nodes if masks[node.results[0]] == masks[output]]
            for value in dict.fromkeys([output, *before[:_MOST_INNER_OUTPUTS]]):
                array = self._evaluator.get(value, self._values)
                self._evaluator.work += 20 + array.size / 500
                if match := self._progress.landmarks.match_output(array, self._tolerance, keys.get(output)):
                    matches[value] = match
                    unconfirmed &= ~masks[value]
                    break
        if unconfirmed or not self._scales_show(at):
            return None
        error = max((match.error for match in matches.values()), default=0.0)
        return self._solution(at, {value: match.error_of for value, match in matches.items()}, error, ready)

    def _scales_show(self, at: int) -> bool:
        """Whether each scaled table gives a value that PyTorch had. Before a norm, a scale can also hide an epsilon."""
        graph, landmarks = self._evaluator.graph, self._progress.landmarks
        for cell in (step.cell for step in self._steps[:at] if step.cell):
            if cell.node.kind is Kind.LOOKUP and self._evaluator.recipes[cell].layout.scale:
                reached = list(cell.node.results)
                for value in itertools.islice(reached, _MOST_STEPS):
                    reached += [node.results[0] for node in graph.users.get(value, ()) if _keeps_scale(node, graph)]
                if not any(landmarks.takers_of(self._values.get(value), self._tolerance) for value in reached):
                    return False
        return True

    def _solution(
        self, at: int, checks: Mapping[int, Callable[[Array], float]], error: float, ready: frozenset[str]
    ) -> Solution:
        mask = self._cells.behind(checks)
        steps = [step for step in self._steps[:at] if step.cell and step.cell.bit & mask]
        nodes = [node for step in self._steps[: at + 1] for node in step.nodes]
        nodes = [node for node in nodes if not self._cells.masks[node.results[0]] & ~(mask | self._progress.settled)]
        return Solution(steps, nodes, self._steps[at].cell, checks, error, ready)


def _keeps_scale(node: Node, graph: UnrolledGraph) -> bool:
    is_by_constant = node.kind in (Kind.MULTIPLY, Kind.DIVIDE) and not graph.constants.keys().isdisjoint(node.operands)
    return is_by_constant or node.kind is Kind.REARRANGEMENT or node.kind in (Kind.ADD, Kind.SELECT, Kind.CONCATENATE)


def _kind(source: Source | None) -> Hashable:
    """What a source has in common with its counterpart in another block."""
    return source and tuple((re.sub(r"\d+", "", piece.name), piece.cuts, piece.scale) for piece in source.pieces())
