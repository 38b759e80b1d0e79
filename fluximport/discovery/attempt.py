"""One bounded search: for the weights that make an operand equal the input that PyTorch's next layer was given."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.layouts import Assumptions
from fluximport.discovery.options import Option, Situation
from fluximport.discovery.progress import Progress
from fluximport.discovery.recipes import Piece, Recipe, Source
from fluximport.discovery.rows import RowMatch, row_error
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recording import Array

_MOST_COST = 7
_LEAST_WORK = 160_000
_MOST_LONG_SHOTS = 10_000
_MOST_PASSES = 60
_MOST_STEPS = 400
_MOST_WAITING_LAYERS = 8
# A less likely choice is the closest miss only if it is closer by this factor.
_CLEARLY_CLOSER = 0.7
# Outputs are measured as the checker measures them, by their worst row, column or element, and operands on average.
_OUTPUT_MARGIN = 2
_MOST_STEPS_AFTER_WEIGHT = 3


@dataclass(frozen=True)
class Settings:
    tolerance: float
    effort: float = 1.0
    """The share of the usual bound on the work."""
    is_last_resort: bool = False
    """Whether any recorded value meets the goal, even one that leads nowhere, and the closest miss is kept."""


@dataclass
class Step:
    """The nodes that can run once the weights of the earlier steps are filled, and the weight to fill next."""

    nodes: list[Node]
    weight: ModelWeight | None
    """None stands for the model's outputs."""
    place: Hashable = None
    is_goal: bool = False
    options: list[Option] = field(default_factory=list)
    is_habit: bool = False


@dataclass
class Solution:
    steps: list[Step]
    """Those whose weights it confirms."""
    nodes: list[Node]
    goal: ModelWeight | None
    matched: Sequence[int]
    """The values that equal PyTorch's."""
    error_of: Callable[[Mapping[int, Array]], float]
    """How far other arrays for those values are from PyTorch's."""
    error: float
    ready: frozenset[str]

    @property
    def weights(self) -> list[ModelWeight]:
        return [step.weight for step in self.steps if step.weight]


class _OutOfWork(Exception):
    pass


class Attempt:
    """Depth first, in rounds that allow ever more unlikely choices.

    `goal` is the matrix whose operand must match. PyTorch records no operand for a matrix that is applied inside a
    larger module, so such a goal is filled on trust, and the next one must match instead. `earlier` has
    the recipes of weights that were settled and are open again, which are tried first.
    """

    def __init__(
        self, progress: Progress, goal: ModelWeight | None, settings: Settings, earlier: Mapping[ModelWeight, Recipe]
    ) -> None:
        self._earlier: Mapping[ModelWeight | None, Recipe] = dict(earlier.items())
        self._progress, self._settings, self._tolerance = progress, settings, settings.tolerance
        self._evaluator, self._weights = progress.evaluator, progress.evaluator.weights
        self._values = progress.values
        self._known = set(progress.values)
        self._steps: list[Step] = []
        self._planned = progress.settled
        self._seen: dict[ModelWeight, dict[str, RowMatch]] = {}
        self._taken: dict[str, list[tuple[Piece, ModelWeight]]] = {}
        self._was_cut_short = False
        self._limit = float("inf")
        self._long_shots = 0.0
        self.ran_out = False
        self.closest: list[tuple[Step, Recipe]] | None = None
        """The choices that came closest to the goal. Only a last resort looks further than the first."""
        self._least_distance = math.inf
        self.unfilled: ModelWeight | None = None
        """The furthest weight before the goal that nothing was found for."""
        for weight, recipe in (progress.guesses | progress.settled_recipes()).items():
            self._take(weight, recipe.source)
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
                    self._limit = start + one_pass + self._settings.effort * max(_LEAST_WORK, _MOST_PASSES * one_pass)
        except _OutOfWork:
            self.ran_out = True
        return None

    def _plan(self, goal: ModelWeight | None) -> None:
        graph, masks = self._evaluator.graph, self._weights.masks
        wanted = [goal.product.operand] if goal and goal.product else self._progress.outputs.values
        weights = self._weights.among(self._weights.behind(wanted) & ~self._planned)
        nodes = graph.ancestors(wanted, self._known.__contains__)
        self._known.update(result for node in nodes for result in node.results)
        shape = tuple(weight.place for weight in weights)
        for at, weight in enumerate([*weights, goal]):
            now = [node for node in nodes if not masks[node.results[0]] & ~self._planned]
            nodes = [node for node in nodes if masks[node.results[0]] & ~self._planned]
            self._steps.append(Step(now, weight, (shape, at), is_goal=weight is goal))
            self._planned |= weight.bit if weight else 0

    def _plan_further(self, passed: ModelWeight) -> None:
        masks = self._weights.masks
        later = (weight for weight in self._weights.among(~self._planned) if weight.product)
        self._plan(
            next((weight for weight in later if weight.product and masks[weight.product.operand] & passed.bit), None)
        )

    def _descend(self, at: int, allowance: int, assumptions: Assumptions, ready: frozenset[str]) -> Solution | None:
        evaluator, progress = self._evaluator, self._progress
        if evaluator.work > self._limit or at > _MOST_STEPS:
            raise _OutOfWork
        step = self._steps[at]
        evaluator.run(step.nodes, self._values)
        for node in step.nodes:
            if node.kind is not Kind.REARRANGEMENT:
                for result in node.results:
                    ready |= progress.activations.takers_of(self._values[result], self._tolerance)
        evaluator.work += 10 + len(step.nodes)
        if step.is_goal:
            self._note_closest(at)
        if (weight := step.weight) is None:
            return self._at_outputs(at, ready)
        step.options = progress.options.of(
            weight, Situation(self._taken, evaluator.recipes, ready, self._match(weight))
        )
        evaluator.work += len(step.options)
        if step.is_goal and (solution := self._at_goal(at, allowance, ready)):
            return solution
        if not step.options and self.closest is None:
            self.unfilled = weight
        for cost, tags, recipe in self._choices(step, allowance, assumptions):
            # A plain layer whose input differs is seldom worth filling on trust.
            is_long_shot = step.is_goal and cost > 1 and all(option.cost for option in step.options)
            if is_long_shot and self._long_shots > _MOST_LONG_SHOTS:
                break
            start = evaluator.work
            if at + 1 == len(self._steps):
                self._plan_further(weight)
            evaluator.recipes[weight] = recipe
            self._take(weight, recipe.source)
            if solution := self._descend(at + 1, allowance - cost, tags, ready):
                return solution
            self._long_shots += (evaluator.work - start) * is_long_shot
            for piece in recipe.source.pieces() if recipe.source else ():
                self._taken[piece.name].pop()
        return None

    def _note_closest(self, at: int) -> None:
        steps = self._steps[:at]
        if any(step.is_goal for step in steps):
            return
        choices = [(step, self._evaluator.recipes[step.weight]) for step in steps if step.weight]
        # Outside attention, a scale or an offset may only soften the fault that is to be named.
        softens = any((r.layout.scale or r.layout.offset) and not (s.weight and s.weight.head) for s, r in choices)
        distance = self._distance(self._steps[at].weight) if self._settings.is_last_resort and not softens else math.inf
        if self.closest is None or distance < _CLEARLY_CLOSER * self._least_distance:
            self.closest, self._least_distance = choices, distance

    def _distance(self, goal: ModelWeight | None) -> float:
        """How far the goal is from PyTorch's value, for which any layer that has not been reached may stand."""
        progress = self._progress
        if goal is None or goal.product is None:
            return progress.outputs.error_of({v: self._evaluator.get(v, self._values) for v in progress.outputs.values})
        operand = self._evaluator.get(goal.product.operand, self._values)
        waiting = [owner for owner in self._owners if owner not in progress.ready]
        return progress.activations.distance(operand, goal.product, waiting[:_MOST_WAITING_LAYERS])

    def _choices(
        self, step: Step, allowance: int, assumptions: Assumptions
    ) -> Iterator[tuple[int, Assumptions, Recipe]]:
        options, usual = step.options, None
        earlier = self._earlier.get(step.weight)
        if habit := earlier or self._progress.habits.get(step.place):
            is_seen = any(option.match for option in options)
            for option in (option for option in options if option.cost < 2 and (option.match or not is_seen)):
                is_alike = option.source == habit.source if earlier else _kind(option.source) == _kind(habit.source)
                if is_alike and any(habit.layout == layout for _, layout in option.variants):
                    usual = Recipe(option.source, habit.layout, option.follows)
                    step.is_habit = earlier is None
                    yield 0, assumptions, usual
                    break
        step.is_habit = False
        for option in options:
            for tags, layout in option.variants:
                cost = max(option.cost + len(tags - assumptions), bool(usual and earlier))
                if cost > allowance:
                    self._was_cut_short = True
                elif (recipe := Recipe(option.source, layout, option.follows)) != usual:
                    yield cost, assumptions | tags, recipe

    def _take(self, weight: ModelWeight, source: Source | None) -> None:
        for piece in source.pieces() if source else ():
            self._taken.setdefault(piece.name, []).append((piece, weight))

    def _match(self, weight: ModelWeight) -> dict[str, RowMatch]:
        if weight.product is None:
            return {}
        if weight not in self._seen or self._weights.masks[weight.product.operand] & ~self._progress.settled:
            operand = self._evaluator.get(weight.product.operand, self._values)
            self._evaluator.work += 5 + len(self._owners) / 2 + operand.size / 2000
            self._seen[weight] = self._progress.activations.match_operand(
                operand, weight.product, self._owners, self._tolerance
            )
        return self._seen[weight]

    def _at_goal(self, at: int, allowance: int, ready: frozenset[str]) -> Solution | None:
        step = self._steps[at]
        assert step.weight is not None and step.weight.product is not None
        product = step.weight.product
        matches = [option.match for option in step.options if option.match]
        if self._settings.is_last_resort:
            matches += self._seen.get(step.weight, {}).values()
        if not matches or not self._scales_show(at):
            return None
        match = min(matches, key=lambda match: match.error)
        # Parts in another order may only be twin branches that were swapped, so plainer choices go first.
        if match.segments and allowance < 2:
            self._was_cut_short = True
            return None

        def error_of(arrays: Mapping[int, Array]) -> float:
            return match.error_of(product.rows(arrays[product.operand]))

        return self._solution(at, [product.operand], error_of, ready)

    def _at_outputs(self, at: int, ready: frozenset[str]) -> Solution | None:
        outputs = self._progress.outputs
        arrays = {value: self._evaluator.get(value, self._values) for value in outputs.values}
        self._evaluator.work += sum(20 + array.size / 500 for array in arrays.values())
        if not self._scales_show(at):
            return None
        if outputs.error_of(arrays) <= _OUTPUT_MARGIN * self._tolerance:
            return self._solution(at, outputs.values, outputs.error_of, ready)
        return self._at_last_layers(at, ready) if self._settings.is_last_resort else None

    def _at_last_layers(self, at: int, ready: frozenset[str]) -> Solution | None:
        """Confirm the last weights by what they give, where the two models go on differently, as with a softmax."""
        masks, unconfirmed = self._weights.masks, self._planned & ~self._progress.settled
        results = [node.results[0] for step in self._steps[: at + 1] for node in step.nodes]
        expected: dict[int, Array] = {}
        for output in self._progress.outputs.values:
            after_last_weight = [value for value in results if masks[value] == masks[output]]
            for value in after_last_weight[:_MOST_STEPS_AFTER_WEIGHT]:
                recorded = self._progress.activations.recorded_output(self._values[value], self._tolerance)
                if recorded is not None:
                    expected[value] = recorded
                    unconfirmed &= ~masks[value]
        if unconfirmed or not expected:
            return None

        def error_of(arrays: Mapping[int, Array]) -> float:
            return max(row_error(arrays[value].reshape(rows.shape), rows) for value, rows in expected.items())

        return self._solution(at, list(expected), error_of, ready)

    def _scales_show(self, at: int) -> bool:
        """Whether each scaled table gives a value that PyTorch had. Before a norm, a scale can also hide an epsilon."""
        graph, activations = self._evaluator.graph, self._progress.activations
        for weight in (step.weight for step in self._steps[:at] if step.weight):
            if weight.node.kind is Kind.LOOKUP and self._evaluator.recipes[weight].layout.scale:
                reached = list(weight.node.results)
                for value in itertools.islice(reached, _MOST_STEPS):
                    reached += [node.results[0] for node in graph.users.get(value, ()) if _keeps_scale(node, graph)]
                if not any(activations.takers_of(self._values.get(value), self._tolerance) for value in reached):
                    return False
        return True

    def _solution(
        self, at: int, matched: Sequence[int], error_of: Callable[[Mapping[int, Array]], float], ready: frozenset[str]
    ) -> Solution:
        error = error_of({value: self._evaluator.get(value, self._values) for value in matched})
        mask = self._weights.behind(matched)
        steps = [step for step in self._steps[:at] if step.weight and step.weight.bit & mask]
        nodes = [node for step in self._steps[: at + 1] for node in step.nodes]
        nodes = [node for node in nodes if not self._weights.masks[node.results[0]] & ~(mask | self._progress.settled)]
        return Solution(steps, nodes, self._steps[at].weight, matched, error_of, error, ready)


def _keeps_scale(node: Node, graph: UnrolledGraph) -> bool:
    is_by_constant = node.kind in (Kind.MULTIPLY, Kind.DIVIDE) and not graph.constants.keys().isdisjoint(node.operands)
    return is_by_constant or node.kind is Kind.REARRANGEMENT or node.kind in (Kind.ADD, Kind.SELECT, Kind.CONCATENATE)


def _kind(source: Source | None) -> Hashable:
    """What a source has in common with its counterpart in another block."""
    return source and tuple((re.sub(r"\d+", "", piece.name), piece.treatment) for piece in source.pieces())
