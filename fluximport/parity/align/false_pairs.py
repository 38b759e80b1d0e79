"""Telling two modules that share only a name from a layer that is wrong.

PyTorch's `block` may return `x + f(x)`, where Flax's `block` returns `f(x)` and its caller adds `x`. The two outputs
are then unrelated, and yet the next layer gets the same input on both sides. Such a pair is no divergence.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fluximport.parity.align.pairs import NEARBY, OutputPair
from fluximport.parity.closeness import Match, is_reordered
from fluximport.parity.recording import ROOT

UNRELATED = 0.02
"""Two different quantities are at least this far apart. A subtle fault is not."""


Passes = Callable[[OutputPair, Match | None], bool]


def is_mispaired(pair: OutputPair, after: Sequence[OutputPair], passes: Passes) -> bool:
    """Whether the outputs of a failed pair are unrelated, and yet the models go on to agree."""
    if pair.link.a == ROOT or (pair.output and not UNRELATED < pair.output.error.relative < math.inf):
        return False
    if pair.output is None and pair.link.has_steps:
        return True
    if any(_agrees_just_after(pair, later, passes) for later in after[:NEARBY]):
        return True
    # A wrong layer can hide in a branch that counts for little, so the modules around it prove nothing about it.
    # They can if it was merely given its rows in another order, or another number of them.
    is_comparable = pair.output is not None and not (is_reordered(pair.input) and is_reordered(pair.output))
    if pair.link.is_sure and is_comparable:
        return False
    return any(passes(outer, outer.output) for outer in _around(pair, after))


def _agrees_just_after(pair: OutputPair, later: OutputPair, passes: Passes) -> bool:
    """Whether one side does inside the module what the other does just after it, such as adding a residual."""
    if not passes(later, later.output):
        return False
    agreeing = [(later.a, later.b)]
    if later.input is not None and passes(later, later.input):
        agreeing.append((later.a_call.inputs[0], later.input.b))
    return any(np.array_equal(pair.a, a) or np.array_equal(pair.b, b) for a, b in agreeing)


def _around(pair: OutputPair, after: Sequence[OutputPair]) -> Iterator[OutputPair]:
    """The first output of each call that encloses the pair's."""
    seen = set()
    for later in after:
        if later.link.a not in seen and (later.link.a == ROOT or pair.link.a.startswith(f"{later.link.a}.")):
            seen.add(later.link.a)
            yield later
