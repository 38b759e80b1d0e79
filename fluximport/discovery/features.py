"""How the model divides a weight's output features, which suggests the orders that a source may keep them in."""

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from fluximport.dataflow.factors import size_of
from fluximport.dataflow.features import runs_after_elementwise, runs_after_product
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.weights import ModelWeight

_MOST_USES = 4
_MOST_FACTORS = 5


def feature_shape(graph: UnrolledGraph, weight: ModelWeight) -> Shape:
    """The weight's outputs as a product of sizes, from the largest stride to the smallest."""
    strides = set()
    for run in _runs(graph, weight):
        stride = run[1] - run[0]
        if stride > 0:
            strides.add(stride)
            if run[-1] - run[0] == stride * (len(run) - 1):
                strides.add(stride * len(run))

    # Strides that all divide each other are those of one shape. The leaf's own axes come first.
    own = weight.product.outputs if weight.product else weight.factors
    count = size_of(own)
    chain = {1, count, *(size_of(own[at:]) for at in range(len(own)))}
    for stride in sorted(strides):
        fits = stride < count and all(max(stride, other) % min(stride, other) == 0 for other in chain)
        if fits and len(chain) <= _MOST_FACTORS:
            chain.add(stride)
    return tuple(outer // inner for outer, inner in itertools.pairwise(sorted(chain, reverse=True)))


class RotaryPairs(NamedTuple):
    """Part of each head, whose features the model takes in pairs."""

    head: int
    start: int
    number: int
    are_adjacent: bool
    """Whether a pair is two neighbours, or else one feature from each half of the part."""

    def order(self) -> tuple[int, ...]:
        """For each feature of a head, its place in a source that pairs them in the other way."""
        places = np.arange(self.head)
        part = slice(self.start, self.start + 2 * self.number)
        places[part] = places[part].reshape((2, -1) if self.are_adjacent else (-1, 2)).T.ravel()
        return tuple(places.tolist())


def rotary_pairs(graph: UnrolledGraph, weight: ModelWeight) -> list[RotaryPairs]:
    """The pairs that the model's slices show in only part of a head. Those of a whole head are a plain layout."""
    runs = {tuple(run) for run in _runs(graph, weight)}
    features = size_of(weight.product.outputs) if weight.product else weight.size
    # One key for all heads may lie at the end of a longer vector, as in latent attention.
    heads = [size for size in (weight.head, features) if size and features % size == 0]
    found = []
    for run in sorted(runs):
        start, count = run[0], len(run)
        stop = start + 2 * count
        is_evens = _is_every_other(run, runs)
        head = next((size for size in heads if stop <= size), 0)
        if (is_evens or _is_first_half(run, runs)) and start >= 0 and 2 * count < head:
            found.append(RotaryPairs(head, start, count, are_adjacent=is_evens))
    return found


def _is_every_other(run: tuple[int, ...], runs: Set[tuple[int, ...]]) -> bool:
    """Whether a run has the first feature of each pair of neighbours. The second ones are another run."""
    start, stop = run[0], run[0] + 2 * len(run)
    return run == tuple(range(start, stop, 2)) and tuple(range(start - 1, stop - 1, 2)) not in runs


def _is_first_half(run: tuple[int, ...], runs: Set[tuple[int, ...]]) -> bool:
    """Whether a run is a stretch of features, and the model also takes the stretch that follows it."""
    start, middle, stop = run[0], run[0] + len(run), run[0] + 2 * len(run)
    has_second_half = tuple(range(middle, stop)) in runs or (start, middle) in runs
    return run == tuple(range(start, middle)) and has_second_half


def _runs(graph: UnrolledGraph, weight: ModelWeight) -> Iterator[Sequence[int]]:
    """The weight's features as they lie along each axis of the activations near its first uses."""
    for node, value in weight.uses[:_MOST_USES]:
        if weight.product is None:
            yield from runs_after_elementwise(graph, node, value, weight.box)
        else:
            yield from runs_after_product(graph, node, value)
