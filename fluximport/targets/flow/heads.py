"""The sizes of a model's attention heads, which no flat kernel shows."""

import math
from collections.abc import Sequence, Set

from fluximport.targets.flow.graph import Array, Step, dot_axes


def head_sizes(steps: Sequence[Step], weights: Set[Array]) -> set[int]:
    """The length summed over in each product of two activations that leads to a softmax."""
    found: set[int] = set()
    scores: dict[Array, set[int]] = {}
    for step in steps:
        operands = [link.operand for link in step.links]
        if step.name == "dot_general":
            if weights.isdisjoint(operands):
                summed = dot_axes(step.params, operands)[0].contracted
                scores[step.result] = {math.prod(operands[0].shape[axis] for axis in summed)}
        elif sizes := {size for operand in operands for size in scores.get(operand, ())}:
            if step.name == "exp":
                found |= sizes
            else:
                scores[step.result] = sizes
    return found
