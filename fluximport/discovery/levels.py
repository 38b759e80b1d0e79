"""The levels of an attempt's search tree: which nodes run, and which weight is filled next.

With the goal `c` in `relu(x @ a + b) @ c`, the levels are:

    depth   run first           then
    0       nothing             fill a
    1       x @ a               fill b
    2       + b, relu           compare the operand of c, which is the goal

Each node runs as soon as its weights are filled, so trying another `b` does not compute `x @ a` again.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fluximport.dataflow.graph import Node
from fluximport.discovery.problem import Goal, SearchProblem
from fluximport.discovery.state import SearchState
from fluximport.discovery.weights import ModelWeight


@dataclass(frozen=True)
class Level:
    nodes: Sequence[Node]
    """The nodes that can run once the weights of the levels above are filled."""
    weight: ModelWeight | None
    """The weight to fill. None stands for the model's outputs, below which there is no level."""
    place: Hashable
    """What the level has in common with its counterpart in another block."""
    is_goal: bool


class Levels:
    """The levels down to a goal. Asking for the one below a goal adds those down to the next goal."""

    def __init__(self, problem: SearchProblem, state: SearchState, goal: Goal) -> None:
        self._problem = problem
        self._levels: list[Level] = []
        self._filled = state.settled
        self._computed = set(state.values)
        self._extend_to(goal)

    def at(self, depth: int) -> Level:
        if depth == len(self._levels):
            self._extend_to(self._next_goal())
        return self._levels[depth]

    def nodes_down_to(self, depth: int) -> list[Node]:
        """The nodes of this level and of all above it."""
        return [node for level in self._levels[: depth + 1] for node in level.nodes]

    def _next_goal(self) -> Goal:
        """The first open matrix whose operand depends on the last goal's matrix."""
        weights, last_goal = self._problem.weights, self._levels[-1].weight
        assert last_goal is not None
        for weight in weights.among(~self._filled):
            if weight.product and weights.depends_on(weight.product.operand, last_goal.bit):
                return weight
        return None

    def _extend_to(self, goal: Goal) -> None:
        weights, wanted = self._problem.weights, self._problem.values_of(goal)
        to_fill = weights.among(weights.behind(wanted) & ~self._filled)
        waiting = self._problem.graph.ancestors(wanted, self._computed.__contains__)
        self._computed.update(result for node in waiting for result in node.results)

        block = tuple(weight.place for weight in to_fill)
        for position, weight in enumerate([*to_fill, goal]):
            runnable, blocked = [], []
            for node in waiting:
                if weights.depends_on(node.results[0], ~self._filled):
                    blocked.append(node)
                else:
                    runnable.append(node)
            self._levels.append(Level(runnable, weight, place=(block, position), is_goal=weight is goal))
            waiting = blocked
            if weight is not None:
                self._filled |= weight.bit
