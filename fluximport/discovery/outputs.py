"""The last goal of the search: the model's outputs, paired with PyTorch's just as the checker will pair them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.parity.containers import as_plain, entries_in, leaves_in
from fluximport.parity.recording import Array, TorchRun
from fluximport.targets.leaves import is_scalar
from fluximport.verification.limits import is_inexact, relative_error
from fluximport.verification.outputs import Pair, Unpaired, pair_outputs
from fluximport.verification.picked import Picker, pick, picked_pairs


class Outputs:
    """`structure` is what the model returns, in plain containers, with the number of a result for each array.

    Attributes:
        values: The graph's outputs that will be compared. That is all of them, unless `picker` leaves some out.
    """

    def __init__(
        self, graph: UnrolledGraph, structure: Any, dtypes: Sequence[Any], run: TorchRun, picker: Picker | None
    ) -> None:
        self._dtypes = dtypes
        self._graph, self._structure, self._picker = graph, structure, picker
        self.values = [graph.outputs[number] for _, number in leaves_in(structure)]
        self._readings: list[Any] = []
        """The outputs of PyTorch's that the shapes allow: the model's own, or else those of its backbones."""
        if picker is not None or self._pairs({}, run.output):
            self._readings = [run.output]
        else:
            self._readings = [output for output in run.backbones.values() if self._pairs({}, output)]
        if picker is not None:
            # If the picker's results do not pair, the checker will say why.
            with contextlib.suppress(Unpaired):
                places = pick(picker, self._in_containers({}), run.output).our_places
                self.values = [graph.outputs[number] for place, number in leaves_in(structure) if place in places]

    def error_of(self, arrays: Mapping[int, Array]) -> float:
        """How far these values of the outputs are from PyTorch's. It is infinite if they do not pair."""
        return min((_error(self._pairs(arrays, theirs)) for theirs in self._readings), default=math.inf)

    def _in_containers(self, arrays: Mapping[int, Array]) -> Any:
        """The model's output, with ones for the values that are not given."""

        def array_of(_: str, number: int) -> Array:
            value = self._graph.outputs[number]
            return arrays[value] if value in arrays else np.ones(self._graph.shapes[value], self._dtypes[number])

        return as_plain(self._structure, array_of, is_scalar, entries_in)

    def _pairs(self, arrays: Mapping[int, Array], theirs: Any) -> list[Pair]:
        ours = self._in_containers(arrays)
        try:
            if self._picker is not None:
                return picked_pairs(self._picker, ours, theirs)
            return pair_outputs(ours, theirs, lambda _: True) if ours is not None else []
        except Unpaired:
            return []  # The checker will say why.


def _error(pairs: list[Pair]) -> float:
    # An integer says nothing of how close a choice is, so it counts only where there is nothing else.
    smooth = [pair for pair in pairs if is_inexact(pair.output.array)]
    errors = [min(relative_error(view.ours, view.theirs) for view in pair.views) for pair in smooth or pairs]
    return max(errors, default=math.inf)
